"""Decides which of a query's changes are worth an alert."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Final, NamedTuple

from msgspec import Struct, field

from models.drift.trackers import (
    ABSENT,
    UNNAMED,
    FirstClickState,
    FirstClickTracker,
    Shares,
    ShareTracker,
    TrackerState,
)
from models.goals.method import ClickPattern, GoalMethod
from models.goals.results import ResultTable
from models.goals.view import GoalView
from models.options import DAY, HOUR, MINUTE
from models.pages import FirstClick
from models.records import DriftKind, Goal, GoalShare

_REMEMBERED_MS: Final = 30 * HOUR
_REMEMBERED_PAGES: Final = 1500
_REMEMBERED_MOVES: Final = 24
_UNFOLDING_MS: Final = HOUR
_FURTHER_STILL: Final = 0.3


class ShareChange(NamedTuple):
    kind: DriftKind
    before: list[GoalShare]
    after: list[GoalShare]


class Move(Struct, array_like=True, gc=False):
    time_ms: int
    page: int
    goal: str
    rose: bool
    share: float


class AlertSuppressor(Struct, array_like=True, gc=False):
    """A move like a recent one is the same change going on, or seen again by closed pages, or a daily rhythm."""

    moves: list[Move] = []
    older_goals: list[str] = []
    """Those that there were when an unnamed one last moved."""

    def judge(
        self, before: Shares, after: Shares, labels: Mapping[str, str], time_ms: int, page: int
    ) -> ShareChange | None:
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
        return ShareChange(_kind(before, after), *shares)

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


class ImpressionRate(Struct, array_like=True, gc=False):
    """Clicked pages over about the last day."""

    first_ms: int = 0
    last_ms: int = 0
    pages: float = 0.0

    def add(self, time_ms: int) -> None:
        if not self.pages:
            self.first_ms = self.last_ms = time_ms
        if time_ms > self.last_ms:
            self.pages *= math.exp((self.last_ms - time_ms) / DAY)
            self.last_ms = time_ms
        self.pages += 1

    def per_day(self) -> float:
        return self.pages / -math.expm1(-max(self.last_ms - self.first_ms, MINUTE) / DAY)


_DISORDER_MS: Final = 10 * MINUTE


class MonitorState(Struct, array_like=True, gc=False):
    closed: TrackerState = field(default_factory=TrackerState)
    early: FirstClickState | None = None
    news: AlertSuppressor = field(default_factory=AlertSuppressor)
    pages: int = 0
    outage_ms: int = 0
    """The start of the latest outage that it has allowed for."""


class DriftMonitor:
    def __init__(
        self,
        state: MonitorState,
        method: GoalMethod,
        view: GoalView,
        results: ResultTable,
        run_length: Callable[[], float],
    ) -> None:
        self._state = state
        self._method = method
        self._view = view
        self._results = results
        self._run_length = run_length
        self._closed = ShareTracker(state.closed, method, method.pages, _DISORDER_MS)
        self._early = FirstClickTracker(state.early, method, results) if state.early else None
        self.changes: list[ShareChange] = []
        """Those that have yet to be announced."""

    def snapshot(self) -> MonitorState:
        self._state.early = self._early.snapshot() if self._early else None
        return self._state

    def follow(self, goals: Sequence[Goal]) -> None:
        self._closed.follow(goals, self._results)
        if self._early:
            self._early.follow(goals)

    def update(self, page: ClickPattern, closed_ms: int, is_repeat: bool) -> None:
        self._state.pages += 1
        if moved := self._closed.see(page, closed_ms, self._run_length(), is_repeat):
            self._judge(*moved, closed_ms)

    def update_first_click(self, click: FirstClick) -> None:
        if self._early is None:
            self._early = FirstClickTracker(FirstClickState(), self._method, self._results)
            self._early.follow(self._view.goals)
        if moved := self._early.see(click, self._run_length()):
            self._judge(*moved, click.time_ms)

    def allow_for_outage(self, since_ms: int) -> None:
        """Some unsound pages came before the outage was noticed."""
        if since_ms > self._state.outage_ms:
            self._state.outage_ms = since_ms
            self._state.news.retract(since_ms)
            self._closed.discard_evidence()
            if self._early:
                self._early.discard_evidence()

    def _judge(self, before: Shares, after: Shares, time_ms: int) -> None:
        labels = {goal.id: self._view.label_of(goal) for goal in self._view.goals}
        if self._early and UNNAMED in after:
            labels[UNNAMED] = self._early.unnamed_label()
        if change := self._state.news.judge(before, after, labels, time_ms, self._state.pages):
            self.changes.append(change)
