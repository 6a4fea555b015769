"""Simulated sessions, as the events that a search site would send."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from models.options import SECOND
from models.simulation.corpus import Topic
from models.simulation.users import Audience

JsonEvent = dict[str, Any]
_USUAL = Audience()


def simulate(
    topics: Sequence[Topic],
    sessions: int,
    start_ms: int,
    *,
    gap_ms: int = 5 * SECOND,
    seed: int = 1,
    audience: Audience = _USUAL,
    one_off_share: float = 0.0,
) -> list[JsonEvent]:
    """Events in time order. Sessions start `gap_ms` apart, and `one_off_share` of queries are never repeated."""
    random, events = Random(seed), list[JsonEvent]()
    for number in range(sessions):
        name, time_ms = f"s{seed}-{number}", start_ms + number * gap_ms
        events += _session(name, time_ms, topics, audience, one_off_share, random)
    return sorted(events, key=lambda event: event["time"])


def _session(
    name: str, time_ms: int, topics: Sequence[Topic], audience: Audience, one_off_share: float, random: Random
) -> Iterator[JsonEvent]:
    def event(kind: str, **fields: object) -> JsonEvent:
        return {"type": kind, "session": name, "time": time_ms, **fields}

    for number in range(random.choice((1, 1, 2, 3))):
        topic, impression = random.choice(topics), f"{name}-{number}"
        goal, shown, clicked = audience.search(topic, random)
        query = f"{topic.query} {impression}" if random.random() < one_off_share else topic.query
        yield event("impression", id=impression, query=query, results=[d.as_result() for d in shown])
        time_ms += random.randint(2 * SECOND, 12 * SECOND)
        for document in (shown[position] for position in clicked):
            yield event("click", impression=impression, result=document.url)
            pleased = document.goal == goal and random.random() < 0.8
            time_ms += random.randint(35 * SECOND, 120 * SECOND) if pleased else random.randint(3 * SECOND, 20 * SECOND)
    if random.random() < 0.3:
        yield event("end")
