"""A query's published goals: all that serving needs."""

from collections.abc import Iterable
from typing import Final

from msgspec import Struct, field

from models.goals.results import ResultTable, Usage
from models.keys import record_id
from models.records import Goal, GoalUpdate
from models.text.vectors import Vector, strongest, total, unit

_CENTRE_TERMS: Final = 30
_SHOWN_OFTEN: Final = 30


class GoalView(Struct, gc=False):
    app: str
    query: str
    version: int = 0
    time_ms: int = 0
    sessions: int = 0
    goals: list[Goal] = []
    centres: list[Vector] = []
    """Each goal's main terms, to place results that the query has not shown before."""
    unwanted: list[str] = []
    """Results that have been shown often and belong to no goal."""
    text_changes: int = 0
    """The result table's count when the goals were named."""
    usage: Usage = field(default_factory=Usage)

    def publish(self, goals: list[Goal], sessions: int, version: int, results: ResultTable) -> None:
        self.goals, self.sessions, self.version = goals, sessions, version
        known, vectors = results.by_id, results.vectors(self.query)
        self.centres = [centre_of(vectors[known[name].slot] for name in goal.results) for goal in goals]
        wanted = {name for goal in goals for name in goal.results}
        self.unwanted = [name for name, result in known.items() if name not in wanted and result.shown >= _SHOWN_OFTEN]

    def goal_with_most(self, results: list[str]) -> str | None:
        best, most = None, 0
        for goal in self.goals:
            if (held := sum(map(goal.results.__contains__, results))) > most:
                best, most = goal.id, held
        return best

    def update(self) -> GoalUpdate:
        update_id = record_id("goals", self.app, self.query, self.version)
        return GoalUpdate(update_id, self.app, self.time_ms, self.query, self.version, self.sessions, self.goals)


def centre_of(vectors: Iterable[Vector]) -> Vector:
    return strongest(unit(total(vectors)), _CENTRE_TERMS)
