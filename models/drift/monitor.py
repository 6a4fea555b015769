"""Monitors one query for drift, and decides which of its changes deserve an alert."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby, takewhile
from typing import Final, NamedTuple

from msgspec import Struct, field

from models.drift.detector import MIN_CHANGE, distance
from models.drift.rhythm import AppRhythm, Rhythm, Shares
from models.drift.trackers import (
    ABSENT,
    COMMON,
    UNNAMED,
    Detection,
    FirstClickState,
    FirstClickTracker,
    ShareTracker,
    TrackerState,
)
from models.goals.method import ClickPattern, GoalMethod
from models.goals.results import ResultTable
from models.goals.view import GoalView
from models.impressions import FirstClick
from models.options import DAY, HOUR, MINUTE
from models.records import DriftKind, Goal, GoalShare

# A move is remembered for a little over a day, so that a long slide alerts once. A quiet query remembers it for a
# number of impressions instead.
_REMEMBERED_MS: Final = 30 * HOUR
_REMEMBERED_IMPRESSIONS: Final = 1500
_REMEMBERED_MOVES: Final = 24
# A change is caught as it starts, and often again as it goes on. Within this time, that is one change.
_SAME_CHANGE_MS: Final = HOUR
# A move like a remembered one alerts only if it takes the share this much further.
_MIN_FURTHER_SHARE: Final = 0.3
# A share can fall back without that being detected. After this time, the detector's baseline shows whether it has.
_SETTLED_MS: Final = 6 * HOUR
# Shares that have gone the same way this often in that time, with no rhythm to explain it, are flapping.
_FLAPS: Final = 2
# Most queries never have enough impressions to alert, and so need no rhythm.
_IMPRESSIONS_FOR_RHYTHM: Final = 100
# Queries that move together start within this many hours of each other.
_TOGETHER_HOURS: Final = 2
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
    is_usual: bool = False
    """The query's rhythm explains it."""
    share_before: float | None = None


class AlertSuppressor(Struct, array_like=True, gc=False):
    """Suppresses a change that is like a recent one.

    Such a change is the same one going on, or seen by both trackers, or one of many to and fro.
    """

    moves: list[Move] = []
    older_goals: list[str] = []
    """The goals that existed when the unnamed goal last moved. A goal that comes later may be that one."""

    def admit(self, before: Shares, after: Shares, time_ms: int, impression: int, is_usual: bool = False) -> bool:
        """Remembers a change, and says whether it is a new one. `impression` is the query's count of clicked ones."""
        recent = [
            m
            for m in self.moves
            if time_ms - m.time_ms < _REMEMBERED_MS or impression - m.impression < _REMEMBERED_IMPRESSIONS
        ]
        gains = {name: after[name] - before[name] for name in after}
        extremes = min(gains, key=gains.__getitem__), max(gains, key=gains.__getitem__)
        if UNNAMED in extremes:
            self.older_goals = list(after)
        elif extremes[1] not in self.older_goals:
            for move in recent:
                move.goal = extremes[1] if move.goal == UNNAMED else move.goal
        moves = [
            Move(time_ms, impression, name, gain > 0, after[name], is_usual, before[name])
            for name, gain in gains.items()
            if name in extremes or abs(gain) > ABSENT
        ]
        self.moves = [*recent, *moves][-_REMEMBERED_MOVES:]
        main = [move for move in moves if move.goal in extremes]
        if any(_is_like(move, old) and time_ms - old.time_ms < _SAME_CHANGE_MS for move in main for old in recent):
            return False
        return not all(_goes_on(move, recent) or (not is_usual and _is_flapping(move, recent)) for move in main)

    def retract(self, since_ms: int) -> None:
        """Forgets the moves that an outage may have caused."""
        self.moves = [move for move in self.moves if move.time_ms < since_ms]


def _is_like(move: Move, earlier: Move) -> bool:
    return (move.goal, move.rose) == (earlier.goal, earlier.rose)


def _further(earlier: Move, share: float) -> float:
    return share - earlier.share if earlier.rose else earlier.share - share


def _goes_on(move: Move, recent: list[Move]) -> bool:
    """Whether it adds little to a move that has not been undone since."""
    of_goal = (old for old in reversed(recent) if old.goal == move.goal)
    standing = takewhile(lambda old: old.rose == move.rose, of_goal)
    return any(_further(old, move.share) < _MIN_FURTHER_SHARE and not _has_fallen_back(old, move) for old in standing)


def _has_fallen_back(old: Move, move: Move) -> bool:
    if old.share_before is None or move.share_before is None or move.time_ms - old.time_ms < _SETTLED_MS:
        return False
    return abs(move.share_before - old.share_before) < abs(old.share - old.share_before) / 3


def _is_flapping(move: Move, recent: list[Move]) -> bool:
    lately = [old for old in recent if old.goal == move.goal and move.time_ms - old.time_ms < _REMEMBERED_MS]
    runs = [list(run) for rose, run in groupby(lately, lambda old: old.rose) if rose == move.rose]
    unexplained = [run for run in runs if not run[0].is_usual]
    return len(unexplained) >= _FLAPS and _further(unexplained[-1][-1], move.share) < _MIN_FURTHER_SHARE


def kind_of(before: Shares, after: Shares) -> DriftKind:
    """A goal names the change only if it has come from, or gone to, next to nobody, and is at least half of it."""
    least = max(_apart(before, after) / 2, COMMON)

    def has_risen_from_nothing(old: Shares, new: Shares, nothing: float) -> bool:
        return any(old[name] < nothing and new[name] >= max(4 * old[name], old[name] + least) for name in new)

    if has_risen_from_nothing(before, after, 1.5 * ABSENT):
        return "new_goal"
    # The later shares rest on fewer impressions, so they must be nearer to nothing.
    return "goal_gone" if has_risen_from_nothing(after, before, ABSENT) else "shift"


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


class Deferred(Struct, array_like=True, gc=False):
    """A change that came when the app's other queries usually move. It alerts after all if it lasts a whole period."""

    due_hour: int
    before: Shares


class _Finding(NamedTuple):
    before: Shares
    after: Shares
    start_hour: int | None = None
    """Of a change that may yet prove to be part of the app's rhythm."""
    period: int | None = None
    """Of the query's own rhythm, if that explains it."""


class MonitorState(Struct, array_like=True, gc=False):
    closed: TrackerState = field(default_factory=TrackerState)
    first_clicks: FirstClickState | None = None
    suppressor: AlertSuppressor = field(default_factory=AlertSuppressor)
    impressions: int = 0
    outage_ms: int = 0
    """The start of the latest outage that the monitor has allowed for."""
    rhythm: Rhythm = field(default_factory=Rhythm)
    deferred: Deferred | None = None


class DriftMonitor:
    """Runs a query's two trackers, and gathers what they find until `take_changes` is called.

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
        self.findings: list[_Finding] = []

    def snapshot(self) -> MonitorState:
        self._state.first_clicks = self._first_clicks.snapshot() if self._first_clicks else None
        return self._state

    def follow(self, goals: Sequence[Goal]) -> None:
        old = self._state.closed.goals
        self._closed.follow(goals, self._results)
        users = self._state.rhythm.users
        if users.goals and goals:
            users.regroup(old, self._state.closed.goals, self._closed.expected_shares())
        if self._first_clicks:
            self._first_clicks.follow(goals)

    def update(self, pattern: ClickPattern, closed_ms: int, is_repeat: bool) -> None:
        self._state.impressions += 1
        if not self._closed.admits(closed_ms, is_repeat):
            return
        if self._state.impressions > _IMPRESSIONS_FOR_RHYTHM:
            users = self._state.rhythm.users
            if closed_ms // HOUR > users.hour or not users.goals:
                self._begin_hour(closed_ms)
            self._closed.count(pattern, users)
        if found := self._closed.update(pattern, self._run_length()):
            self._judge(found, closed_ms, is_early=False)

    def update_first_click(self, click: FirstClick) -> None:
        if self._first_clicks is None:
            self._first_clicks = FirstClickTracker(FirstClickState(), self._method, self._results)
            self._first_clicks.follow(self._view.goals)
        if found := self._first_clicks.update(click, self._run_length()):
            self._judge(found, click.time_ms, is_early=True)

    def take_changes(self, app: AppRhythm) -> list[ShareChange]:
        """The findings that deserve an alert. The app's rhythm learns from those that are usual."""
        changes = []
        for before, after, start_hour, period in self.findings:
            if start_hour is not None and period:
                app.add(period, start_hour)
            elif start_hour is None or not self._defer(before, start_hour, app):
                self._state.rhythm.alert_hour = self._state.rhythm.users.hour
                changes.append(self._described(before, after))
        self.findings.clear()
        return changes

    def allow_for_outage(self, since_ms: int) -> None:
        """Discards recent evidence, since some of the outage's impressions came before it was noticed."""
        if since_ms > self._state.outage_ms:
            self._state.outage_ms = since_ms
            self._state.suppressor.retract(since_ms)
            self._closed.discard_evidence()
            if self._first_clicks:
                self._first_clicks.discard_evidence()

    def _begin_hour(self, time_ms: int) -> None:
        """Also looks at the hours that have ended, for a change that has shown itself by lasting."""
        state = self._state
        rhythm = state.rhythm
        expected = self._closed.expected_shares()
        if not rhythm.users.goals:
            rhythm.users.regroup({}, state.closed.goals, expected)
        rhythm.users.begin(time_ms // HOUR, expected)
        moved = rhythm.departure() if rhythm.usual_hours else None
        if (deferred := state.deferred) and deferred.due_hour <= rhythm.users.hour:
            state.deferred = None
            if recent := rhythm.recent():
                moved = deferred.before, rhythm.named(recent[0])
        if moved and (merged := self._merged(*moved)) and self._run_length() < math.inf:
            state.suppressor.admit(*merged, time_ms, state.impressions)
            self.findings.append(_Finding(*merged))

    def _judge(self, found: Detection, time_ms: int, is_early: bool) -> None:
        """An early detection rests on first clicks, which the rhythm has not counted."""
        state = self._state
        rhythm = state.rhythm
        if not (merged := self._merged(found.before, found.after)):
            return
        start_hour = time_ms // HOUR
        period = None
        if rhythm.users.goals:
            start_hour = start_hour if is_early else rhythm.start_of(found.impressions)
            period = rhythm.period_of(found.before, found.after, found.impressions, start_hour)
        if not state.suppressor.admit(*merged, time_ms, state.impressions, is_usual=bool(period)):
            return
        deferred = state.deferred
        state.deferred = None
        if period or not (deferred and _apart(merged[1], deferred.before) < _apart(*merged) / 2):
            self.findings.append(_Finding(*merged, start_hour, period))

    def _defer(self, before: Shares, start_hour: int, app: AppRhythm) -> bool:
        """Holds a change back if the query cannot know its own rhythm yet, and the app's queries move at this time."""
        rhythm = self._state.rhythm
        # The longer a change took to detect, the less sure its start is.
        slack = _TOGETHER_HOURS + max(rhythm.users.hour - start_hour, 0) // 2
        for period in reversed(rhythm.unknown_periods(start_hour)):
            if app.moves_at(period, start_hour, slack):
                self._state.deferred = Deferred(start_hour + period - slack, before)
                return True
        return False

    def _merged(self, before: Shares, after: Shares) -> tuple[Shares, Shares] | None:
        """The shares of today's goals, with operators' merges made. None if that leaves too small a change."""
        names = {goal.id: self._view.merged_into(goal.id) for goal in self._view.goals} | {UNNAMED: UNNAMED}
        kept = [name for name in names if name in before or name in after]
        old, new = ({names[name]: 0.0 for name in kept} for _ in range(2))
        for name in kept:
            old[names[name]] += before.get(name, 0.0)
            new[names[name]] += after.get(name, 0.0)
        is_whole = len(old) == len(before) == len(after)
        # The evidence is for the whole change, so a small part of it may be chance.
        least = max(MIN_CHANGE, 2 / 3 * _apart(before, after))
        return (old, new) if is_whole or _apart(old, new) >= least else None

    def _described(self, before: Shares, after: Shares) -> ShareChange:
        labels = {goal.id: self._view.label_of(goal) for goal in self._view.goals if goal.id in after}
        if self._first_clicks and max(before.get(UNNAMED, 0), after.get(UNNAMED, 0)) > COMMON:
            labels[UNNAMED] = self._first_clicks.unnamed_label()
        shares = ([GoalShare(n, labels[n], round(some[n], 3)) for n in labels] for some in (before, after))
        return ShareChange(kind_of(before, after), *shares)


def _apart(shares: Shares, others: Shares) -> float:
    return distance(shares.values(), [others.get(name, 0.0) for name in shares])
