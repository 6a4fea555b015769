"""The standard workload.

50 searches a second, of 10 results with text, in sessions of one to four searches a minute apart. Half go to the
known queries by Zipf's law, and half are never repeated.
"""

from dataclasses import replace
from itertools import accumulate
from random import Random

from models.simulation.corpus import DEMO_QUERIES
from models.simulation.traffic import AUDIENCES, START_MS
from streams.formats.labelled import read_labelled_queries


def lists(path):
    if path:
        return read_labelled_queries(path, 10)
    return copies([replace(t, documents=t.documents[:10]) for t in DEMO_QUERIES], 8)


def copies(topics, times):
    return [replace(topic, query=f"{topic.query} {'x' * n}") for n in range(times) for topic in topics]


def workload(topics, searches, a_second=50, hot=False):
    """In time order. If `hot`, one query has half of all searches."""
    random, events, made = Random(1), [], 0
    weights = list(accumulate(1 / rank for rank in range(1, len(topics) + 1)))
    results = {topic.query: [document.as_result() for document in topic.documents] for topic in topics}
    while made < searches:
        session, start_ms = f"s{made}", START_MS + made * 1000 // a_second
        for step in range(random.choice([1, 1, 2, 4])):
            made += 1
            one_off = random.random() < 0.5
            topic = topics[0] if hot and not one_off else random.choices(topics, cum_weights=weights)[0]
            query, shown = topic.query, results[topic.query]
            if one_off:
                query, shown = f"{query} {made}", [r | {"url": f"{r['url']}?v={random.randrange(100)}"} for r in shown]
            common, time_ms = {"session": session}, start_ms + step * 60_000
            events.append(
                {"type": "impression", "id": f"i{made}", **common, "time": time_ms, "query": query, "results": shown}
            )
            events += [
                {
                    "type": "click",
                    "impression": f"i{made}",
                    **common,
                    "time": time_ms + n * 10_000,
                    "result": shown[position]["url"],
                }
                for n, position in enumerate(AUDIENCES["skimmer"].search(topic, random)[2], 1)
            ]
    return sorted(events, key=lambda event: event["time"])
