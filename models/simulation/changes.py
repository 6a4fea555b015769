"""Simulated searches of one query, during which something changes or nothing does."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Final, NamedTuple

from models.options import MINUTE, SECOND
from models.simulation.corpus import Topic
from models.simulation.traffic import JsonEvent
from models.simulation.users import Audience

SCENARIOS: Final = ("steady", "reshuffled", "shifted")
START_MS: Final = 1_767_225_600_000


class Schedule(NamedTuple):
    searches: int
    change_at: int
    gap_ms: int


SCHEDULES: Final = {"quiet": Schedule(1500, 1000, 10 * MINUTE), "busy": Schedule(5400, 3000, SECOND)}


def two_goals(topic: Topic) -> tuple[str, str] | None:
    """Those with most results, if each has two or more."""
    sizes = Counter(document.goal for document in topic.documents if document.goal).most_common(2)
    return (sizes[0][0], sizes[1][0]) if len(sizes) == 2 and sizes[1][1] >= 2 else None


def searches(
    topic: Topic, scenario: str, schedule: Schedule, audience: Audience, random: Random
) -> Iterator[JsonEvent]:
    """Two goals have 70% and 30% of the users, until `shifted` swaps them. No session sends an `end`."""
    goals = two_goals(topic) or ()
    topic = replace(topic, mix=dict(zip(goals, (0.7, 0.3), strict=True)))
    for number in range(schedule.searches):
        if number == schedule.change_at and scenario == "shifted":
            topic = replace(topic, mix=dict(zip(goals, (0.3, 0.7), strict=True)))
        if number == schedule.change_at and scenario == "reshuffled":
            topic = replace(topic, documents=tuple(random.sample(topic.documents, len(topic.documents))))
        _, shown, clicked = audience.search(topic, random)
        time_ms, common = START_MS + number * schedule.gap_ms, {"session": f"{topic.query} {number}"}
        results = [document.as_result() for document in shown]
        yield {**common, "type": "impression", "id": "i", "time": time_ms, "query": topic.query, "results": results}
        for position in clicked:
            time_ms += random.randint(3 * SECOND, 40 * SECOND)
            yield {**common, "type": "click", "impression": "i", "time": time_ms, "result": shown[position].url}
