"""Decides which of a query's changes are worth an alert."""

from collections.abc import Mapping
from typing import Final, NamedTuple

from msgspec import Struct

from models.options import HOUR
from models.records import DriftKind, GoalShare

ABSENT: Final = 0.04
UNNAMED: Final = "new"
"""Stands for a goal that early clicks show, and that no closed page has yet."""
_REMEMBERED_MS: Final = 30 * HOUR
_REMEMBERED_PAGES: Final = 1500
_REMEMBERED_MOVES: Final = 24
_UNFOLDING_MS: Final = HOUR
_FURTHER_STILL: Final = 0.3

Shares = dict[str, float]


class Change(NamedTuple):
    kind: DriftKind
    before: list[GoalShare]
    after: list[GoalShare]


class Move(Struct, array_like=True, gc=False):
    time_ms: int
    page: int
    goal: str
    rose: bool
    share: float


class News(Struct, array_like=True, gc=False):
    """A move like a recent one is the same change going on, or seen again by closed pages, or a daily rhythm."""

    moves: list[Move] = []
    older_goals: list[str] = []
    """Those that there were when an unnamed one last moved."""

    def judge(self, before: Shares, after: Shares, labels: Mapping[str, str], time_ms: int, page: int) -> Change | None:
        """`page` counts the query's clicked pages."""
        recent = [m for m in self.moves if time_ms - m.time_ms < _REMEMBERED_MS or page - m.page < _REMEMBERED_PAGES]
        gains = {name: after[name] - before[name] for name in after}
        extremes = min(gains, key=gains.__getitem__), max(gains, key=gains.__getitem__)
        if UNNAMED in extremes:
            self.older_goals = list(labels)
        elif extremes[1] not in self.older_goals:
            for move in recent:
                move.goal = extremes[1] if move.goal == UNNAMED else move.goal
        moves = [
            Move(time_ms, page, name, gain > 0, after[name])
            for name, gain in gains.items()
            if name in extremes or abs(gain) > ABSENT
        ]
        self.moves = [*recent, *moves][-_REMEMBERED_MOVES:]
        repeats = [[old for old in recent if _is_like(move, old)] for move in moves if move.goal in extremes]
        # A change is caught as it starts, so the first estimate of where it leads is rough.
        if any(time_ms - old.time_ms < _UNFOLDING_MS for some in repeats for old in some):
            return None
        if all(any(_further(old, after[old.goal]) < _FURTHER_STILL for old in some) for some in repeats):
            return None
        named = [name for name in labels if name != UNNAMED or max(before[name], after[name]) > 3 * ABSENT]
        shares = ([GoalShare(n, labels[n], round(some[n], 3)) for n in named] for some in (before, after))
        return Change(_kind(before, after), *shares)

    def retract(self, since_ms: int) -> None:
        self.moves = [move for move in self.moves if move.time_ms < since_ms]


def _is_like(move: Move, earlier: Move) -> bool:
    return (move.goal, move.rose) == (earlier.goal, earlier.rose)


def _further(earlier: Move, share: float) -> float:
    return share - earlier.share if earlier.rose else earlier.share - share


def _kind(before: Shares, after: Shares) -> DriftKind:
    def appears(old: Shares, new: Shares) -> bool:
        return any(new[name] > 3 * ABSENT and old[name] < min(new[name] / 4, 1.5 * ABSENT) for name in new)

    return "new_goal" if appears(before, after) else "goal_gone" if appears(after, before) else "shift"
