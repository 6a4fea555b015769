"""Monitors one query for drift, and decides which of its changes deserve an alert."""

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
from models.impressions import FirstClick
from models.options import DAY, HOUR, MINUTE
from models.records import DriftKind, Goal, GoalShare

# A move is remembered for a little over a day, so that a daily rhythm alerts only on its first day. A quiet query
# remembers it for a number of impressions instead.
_REMEMBERED_MS: Final = 30 * HOUR
_REMEMBERED_IMPRESSIONS: Final = 1500
_REMEMBERED_MOVES: Final = 24
# A change is caught as it starts, and often again as it goes on. Within this time, that is one change.
_SAME_CHANGE_MS: Final = HOUR
# A move like a remembered one alerts only if it takes the share this much further.
_MIN_FURTHER_SHARE: Final = 0.3
# An impression that closed this far behind the newest comes from a backlog.
_DISORDER_MS: Final = 10 * MINUTE


class ShareChange(NamedTuple):
    kind: DriftKind
    before: list[GoalShare]
    after: list[GoalShare]


class Move(Struct, array_like=True, gc=False):
    """One goal's rise or fall in a detected change."""

    time_ms: int
    impression: int
    goal: str
    rose: bool
    share: float


class AlertSuppressor(Struct, array_like=True, gc=False):
    """Suppresses a change that is like a recent one.

    Such a change is the same one going on, or seen by both trackers, or a daily rhythm.
    """

    moves: list[Move] = []
    older_goals: list[str] = []
    """The goals that existed when the unnamed goal last moved. A goal that comes later may be that one."""

    def admit(
        self, before: Shares, after: Shares, labels: Mapping[str, str], time_ms: int, impression: int
    ) -> ShareChange | None:
        """Returns the change unless it is suppressed. `impression` is the query's count of clicked impressions."""
        recent = [
            m
            for m in self.moves
            if time_ms - m.time_ms < _REMEMBERED_MS or impression - m.impression < _REMEMBERED_IMPRESSIONS
        ]
        gains = {name: after[name] - before[name] for name in after}
        extremes = min(gains, key=gains.__getitem__), max(gains, key=gains.__getitem__)
        if UNNAMED in extremes:
            self.older_goals = list(labels)
        elif extremes[1] not in self.older_goals:
            for move in recent:
                move.goal = extremes[1] if move.goal == UNNAMED else move.goal
        moves = [
            Move(time_ms, impression, name, gain > 0, after[name])
            for name, gain in gains.items()
            if name in extremes or abs(gain) > ABSENT
        ]
        self.moves = [*recent, *moves][-_REMEMBERED_MOVES:]
        repeats = [[old for old in recent if _is_like(move, old)] for move in moves if move.goal in extremes]
        if any(time_ms - old.time_ms < _SAME_CHANGE_MS for some in repeats for old in some):
            return None
        if all(any(_further(old, after[old.goal]) < _MIN_FURTHER_SHARE for old in some) for some in repeats):
            return None
        named = [name for name in labels if name != UNNAMED or max(before[name], after[name]) > 3 * ABSENT]
        shares = ([GoalShare(n, labels[n], round(some[n], 3)) for n in named] for some in (before, after))
        return ShareChange(_kind(before, after), *shares)

    def retract(self, since_ms: int) -> None:
        """Forgets the moves that an outage may have caused."""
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
    """Clicked impressions over about the last day. The more there are, the surer a drift alert must be."""

    first_ms: int = 0
    last_ms: int = 0
    impressions: float = 0.0

    def add(self, time_ms: int) -> None:
        if not self.impressions:
            self.first_ms = self.last_ms = time_ms
        if time_ms > self.last_ms:
            self.impressions *= math.exp((self.last_ms - time_ms) / DAY)
            self.last_ms = time_ms
        self.impressions += 1

    def per_day(self) -> float:
        return self.impressions / -math.expm1(-max(self.last_ms - self.first_ms, MINUTE) / DAY)


class MonitorState(Struct, array_like=True, gc=False):
    closed: TrackerState = field(default_factory=TrackerState)
    first_clicks: FirstClickState | None = None
    suppressor: AlertSuppressor = field(default_factory=AlertSuppressor)
    impressions: int = 0
    outage_ms: int = 0
    """The start of the latest outage that the monitor has allowed for."""


class DriftMonitor:
    """Runs a query's two trackers, and gathers in `changes` what is yet to be announced.

    `run_length` gives the average run length: the clicked impressions that should pass between false alerts.
    """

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
        self._closed = ShareTracker(state.closed, method, method.patterns, _DISORDER_MS)
        self._first_clicks = FirstClickTracker(state.first_clicks, method, results) if state.first_clicks else None
        self.changes: list[ShareChange] = []

    def snapshot(self) -> MonitorState:
        self._state.first_clicks = self._first_clicks.snapshot() if self._first_clicks else None
        return self._state

    def follow(self, goals: Sequence[Goal]) -> None:
        self._closed.follow(goals, self._results)
        if self._first_clicks:
            self._first_clicks.follow(goals)

    def update(self, pattern: ClickPattern, closed_ms: int, is_repeat: bool) -> None:
        self._state.impressions += 1
        if moved := self._closed.update(pattern, closed_ms, self._run_length(), is_repeat):
            self._report(*moved, closed_ms)

    def update_first_click(self, click: FirstClick) -> None:
        if self._first_clicks is None:
            self._first_clicks = FirstClickTracker(FirstClickState(), self._method, self._results)
            self._first_clicks.follow(self._view.goals)
        if moved := self._first_clicks.update(click, self._run_length()):
            self._report(*moved, click.time_ms)

    def allow_for_outage(self, since_ms: int) -> None:
        """Discards recent evidence, since some of the outage's impressions came before it was noticed."""
        if since_ms > self._state.outage_ms:
            self._state.outage_ms = since_ms
            self._state.suppressor.retract(since_ms)
            self._closed.discard_evidence()
            if self._first_clicks:
                self._first_clicks.discard_evidence()

    def _report(self, before: Shares, after: Shares, time_ms: int) -> None:
        labels = {goal.id: self._view.label_of(goal) for goal in self._view.goals}
        if self._first_clicks and UNNAMED in after:
            labels[UNNAMED] = self._first_clicks.unnamed_label()
        if change := self._state.suppressor.admit(before, after, labels, time_ms, self._state.impressions):
            self.changes.append(change)
