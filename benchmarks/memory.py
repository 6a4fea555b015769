"""Redis's memory for each thing that is stored, and in all."""

from random import Random
from statistics import mean

from benchmarks.bench import publish, wait_until_done
from models.keys import name_key
from models.simulation.traffic import START_MS

_SESSIONS = 10_000
_LARGEST_SEARCHES = 8000
_EXPIRY_BYTES = 40
"""Redis's entry for a key's expiry, which MEMORY USAGE leaves out."""


def measure(bench):
    with bench.deployment() as cluster:

        def usage(pattern):
            keys = cluster.redis.keys(pattern)
            return [cluster.redis.memory_usage(key, samples=0) + _EXPIRY_BYTES for key in keys]

        cluster.start_worker("--idle-after", "2s")
        used_before = cluster.redis.info("memory")["used_memory"]
        publish(cluster, events := _one_off_sessions(bench.topics), close=False)
        cluster.wait_for(impressions=2 * _SESSIONS, clicks=4 * _SESSIONS)
        found = {"bytes_an_open_session": sum(usage("*sessions*residents")) // _SESSIONS}
        later = _largest_query(bench.topics, events[-1]["time"] + 3 * 3_600_000)
        publish(cluster, later)
        wait_until_done(cluster, events + later)
        sizes, left = (
            sorted(usage("*:q:*")),
            [cluster.redis.hvals(key) for key in cluster.redis.keys("*sessions*residents")],
        )
        return found | {
            "sessions_left_once_expired": sum(b"early" in value for values in left for value in values),
            "bytes_a_closed_search": sum(usage("*sessions*:[yz]:*")) // (2 * _SESSIONS + _LARGEST_SEARCHES),
            "bytes_a_text": round(mean(usage("*:t:*"))),
            "bytes_a_user": round(mean(usage("*:u:*"))),
            "megabytes_in_those_keys": sum(sum(usage(f"*:{kind}:*")) for kind in "yzqtu") // 10**6,
            "megabytes_by_redis": (cluster.redis.info("memory")["used_memory"] - used_before) // 10**6,
            "bytes_a_query_seen_once": sizes[-2],
            "bytes_of_the_largest_query": sum(usage(f"*:{name_key('default', 'largest')}")),
        }


def _one_off_sessions(topics):
    """Each has a user, two searches and four clicks. Each search has one snippet that no other has."""
    random, events = Random(1), []
    for number in range(_SESSIONS):
        for step in range(2):
            results, name = [d.as_result() for d in random.choice(topics).documents], f"{random.getrandbits(64):x}"
            results[0]["snippet"] += name
            common = {"session": f"early-{number:010}", "user": f"user-{number}"}
            time_ms = START_MS + number * 20 + step * 60_000
            events.append(
                {"type": "impression", "id": name, **common, "time": time_ms, "query": name, "results": results}
            )
            for n, result in enumerate(random.sample(results, 2), 1):
                events.append(
                    {
                        "type": "click",
                        "impression": name,
                        **common,
                        "time": time_ms + n * 10_000,
                        "result": result["url"],
                    }
                )
    return sorted(events, key=lambda event: event["time"])


def _largest_query(topics, start_ms):
    """Two searches a second, ten goals, long URLs, and 30 of 80 results in a new order every time."""
    random, events = Random(1), []
    pool = [d.as_result() | {"url": f"{d.url}/{random.getrandbits(400):x}"} for t in topics for d in t.documents][:80]
    for number in range(_LARGEST_SEARCHES):
        shown, goal = sorted(range(80), key=lambda n: n + random.gauss(0, 15))[:30], random.randrange(10)
        common = {"session": f"late{number}", "time": start_ms + number * 500}
        events.append(
            {"type": "impression", "id": "i", **common, "query": "largest", "results": [pool[n] for n in shown]}
        )
        clicked = [n for n in shown if random.random() < (0.7 if n % 10 == goal else 0.01)]
        events += [
            {"type": "click", "impression": "i", **common, "time": common["time"] + 1 + k, "result": pool[n]["url"]}
            for k, n in enumerate(clicked)
        ]
    return events
