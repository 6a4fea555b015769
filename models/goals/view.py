"""A query's published goals: all that serving needs."""

from collections.abc import Iterable
from typing import Final

from msgspec import Struct, field
from msgspec.structs import replace

from models.goals.results import SHOWN_OFTEN, ResultTable, Usage
from models.keys import record_id
from models.records import Goal, GoalUpdate
from models.text.vectors import Vector, strongest, total, unit

SATISFIED_LOG_ODDS: Final = 2.5
UNSATISFIED_LOG_ODDS: Final = 0.7
_CENTRE_TERMS: Final = 30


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
    renamed: dict[str, str] = {}
    """Operators' labels, by goal id."""
    hidden: list[str] = []

    def edit(self, goal_id: str, label: str | None, hidden: bool | None) -> None:
        """An empty label gives the goal its own back."""
        living = {goal.id for goal in self.goals}
        renamed = self.renamed if label is None else {**self.renamed, goal_id: label}
        self.renamed = {name: text for name, text in renamed.items() if text and name in living}
        self.hidden = [
            name
            for name in sorted(living)
            if (hidden if name == goal_id and hidden is not None else name in self.hidden)
        ]
        self.version += 1

    def label_of(self, goal: Goal) -> str:
        return self.renamed.get(goal.id, goal.label)

    def as_edited(self) -> "GoalView":
        """What users see. Learning goes on with the goals as they were found."""
        if not (self.renamed or self.hidden):
            return self
        kept = [n for n, goal in enumerate(self.goals) if goal.id not in self.hidden]
        return replace(
            self,
            goals=[replace(self.goals[n], label=self.label_of(self.goals[n])) for n in kept],
            centres=[self.centres[n] for n in kept],
            unwanted=[*self.unwanted, *(name for g in self.goals if g.id in self.hidden for name in g.results)],
            renamed={},
        )

    def publish(self, goals: list[Goal], sessions: int, version: int, results: ResultTable) -> None:
        self.goals, self.sessions, self.version = goals, sessions, version
        known, vectors = results.by_id, results.vectors(self.query)
        self.centres = [centre_of(vectors[known[name].slot] for name in goal.results) for goal in goals]
        wanted = {name for goal in goals for name in goal.results}
        self.unwanted = [name for name, result in known.items() if name not in wanted and result.shown >= SHOWN_OFTEN]

    def goal_with_most(self, results: list[str]) -> str | None:
        best, most, left = None, 0, len(results)
        for goal in self.goals:
            if (held := sum(map(goal.results.__contains__, results))) > most:
                best, most = goal.id, held
            if (left := left - held) <= most:
                break
        return best

    def update(self) -> GoalUpdate:
        update_id = record_id("goals", self.app, self.query, self.version)
        return GoalUpdate(
            update_id, self.app, self.time_ms, self.query, self.version, self.sessions, self.as_edited().goals
        )


def centre_of(vectors: Iterable[Vector]) -> Vector:
    return strongest(unit(total(vectors)), _CENTRE_TERMS)
