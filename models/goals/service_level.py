"""How well the engine serves each of a query's goals."""

from typing import Final, Literal

from msgspec import Struct

from models.drift.history import Period
from models.goals.results import ResultTable
from models.records import Goal

_LARGE_SHARE: Final = 0.15
_LEAST_SESSIONS: Final = 20
_LOW_SATISFACTION: Final = 0.4
_FAR_DOWN: Final = 5.5

Problem = Literal["unsatisfied", "far_down"]


class ServedGoal(Struct, gc=False):
    id: str
    label: str
    share: float
    satisfaction: float | None
    """The part of its recent sessions that had a satisfied click."""
    first_rank: float | None
    """Where its highest result is shown, on average."""
    problems: list[Problem]


def served(goal: Goal, recent: Period, results: ResultTable) -> ServedGoal:
    sessions, satisfied = recent.goals.get(goal.id, (0, 0))
    known = [results.by_id[name] for name in goal.results if name in results.by_id]
    often = max((result.shown for result in known), default=0) / 2
    rank = min((result.ranks / result.shown for result in known if result.shown > often), default=None)
    problems: list[Problem] = []
    if goal.share >= _LARGE_SHARE and sessions >= _LEAST_SESSIONS:
        if satisfied < _LOW_SATISFACTION * sessions:
            problems.append("unsatisfied")
        if rank and rank > _FAR_DOWN:
            problems.append("far_down")
    satisfaction = round(satisfied / sessions, 3) if sessions else None
    return ServedGoal(goal.id, goal.label, goal.share, satisfaction, rank and round(rank, 1), problems)
