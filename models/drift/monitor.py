"""Monitors one query for drift, and decides which of its changes deserve an alert."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from msgspec import Struct, field

from models.drift.detector import MIN_CHANGE, distance
from models.drift.rhythm import Rhythm, Shares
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

# A change is remembered for a little over a day, so that a long slide alerts once. A quiet query remembers it for a
# number of impressions instead.
_REMEMBERED_MS: Final = 30 * HOUR
_REMEMBERED_IMPRESSIONS: Final = 1500
# A change is caught as it starts, and often again as it goes on. Within this time, that is one change.
_SAME_CHANGE_MS: Final = HOUR
# A change that goes the way of the last one alerts only if it takes the shares this much further.
_MIN_FURTHER_SHARE: Final = 0.3
# Most queries never have enough impressions to alert, and so need no rhythm.
_IMPRESSIONS_FOR_RHYTHM: Final = 100
# An impression that closed this far behind the newest comes from a backlog.
_DISORDER_MS: Final = 10 * MINUTE


class ShareChange(NamedTuple):
    kind: DriftKind
    before: list[GoalShare]
    after: list[GoalShare]


class Change(Struct, array_like=True, gc=False):
    """One that was detected, whether or not it alerted."""

    before: Shares
    after: Shares
    time_ms: int
    impression: int
    """The query's count of clicked impressions."""

    def continues(self, last: "Change") -> bool:
        """Whether it is the last change going on, or seen again by the other tracker."""
        since_ms = self.time_ms - last.time_ms
        if since_ms >= _REMEMBERED_MS and self.impression - last.impression >= _REMEMBERED_IMPRESSIONS:
            return False
        # A goal that only first clicks had shown has another id by now, so only the goals of both are compared.
        goals = sorted(self.after.keys() & last.after.keys())
        agreement = sum((self.after[n] - self.before[n]) * (last.after[n] - last.before[n]) for n in goals)
        further = max((abs(self.after[name] - last.after[name]) for name in goals), default=1)
        return agreement > 0 and (since_ms < _SAME_CHANGE_MS or further < _MIN_FURTHER_SHARE)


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


class MonitorState(Struct, array_like=True, gc=False):
    closed: TrackerState = field(default_factory=TrackerState)
    first_clicks: FirstClickState | None = None
    last: Change | None = None
    impressions: int = 0
    outage_ms: int = 0
    """The start of the latest outage that the monitor has allowed for."""
    rhythm: Rhythm = field(default_factory=Rhythm)


class DriftMonitor:
    """Runs a query's two trackers, and gathers the changes that are news until `take_changes` is called.

    A change is news unless it continues the last one, or the shares made it at this time of an earlier day or week.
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
        old = self._state.closed.goals
        self._closed.follow(goals, self._results)
        users = self._state.rhythm.users
        if users.goals and goals:
            users.regroup(old, self._state.closed.goals, self._closed.expected_shares())
        if self._first_clicks:
            self._first_clicks.follow(goals)

    def note(self, closed_ms: int, is_excluded: bool) -> None:
        """Must hear of every clicked impression that the goal method will have, as it comes."""
        self._state.impressions += 1
        self._closed.note(closed_ms, is_excluded)

    def update(self, tick: list[ClickPattern]) -> None:
        """Takes the impressions that have been noted since the last call, once the goal method has them."""
        if not (patterns := Counter(self._closed.testable(tick))):
            return
        closed_ms = self._state.closed.latest_ms
        if self._state.impressions > _IMPRESSIONS_FOR_RHYTHM:
            users = self._state.rhythm.users
            if closed_ms // HOUR > users.hour or not users.goals:
                self._begin_hour(closed_ms)
            self._closed.count(patterns, users)
        if found := self._closed.update(patterns, self._run_length()):
            self._judge(found, closed_ms, is_early=False)

    def update_first_click(self, click: FirstClick) -> None:
        if self._first_clicks is None:
            self._first_clicks = FirstClickTracker(FirstClickState(), self._method, self._results)
            self._first_clicks.follow(self._view.goals)
        if found := self._first_clicks.update(click, self._run_length()):
            self._judge(found, click.time_ms, is_early=True)

    def take_changes(self) -> list[ShareChange]:
        changes = self.changes
        self.changes = []
        return changes

    def allow_for_outage(self, since_ms: int, untested: int) -> None:
        """Discards recent evidence, since some of the outage's impressions came before it was noticed."""
        if since_ms > self._state.outage_ms:
            self._state.outage_ms = since_ms
            if self._state.last and self._state.last.time_ms >= since_ms:
                self._state.last = None
            self._closed.discard_evidence(untested)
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
        moved = rhythm.departure()
        if moved and (merged := self._merged(*moved)) and self._run_length() < math.inf:
            state.last = Change(*merged, time_ms, state.impressions)
            self._alert(*merged)

    def _judge(self, found: Detection, time_ms: int, is_early: bool) -> None:
        """An early detection rests on first clicks, which the rhythm has not counted."""
        state = self._state
        if not (merged := self._merged(found.before, found.after)):
            return
        last = state.last
        state.last = Change(*merged, time_ms, state.impressions)
        start_hour = time_ms // HOUR if is_early else None
        is_usual = state.rhythm.explains(found.before, found.after, start_hour, found.impressions)
        if not (is_usual or (last and state.last.continues(last))):
            self._alert(*merged)

    def _merged(self, before: Shares, after: Shares) -> tuple[Shares, Shares] | None:
        """The shares of today's goals, with operators' merges made. None if that leaves too small a change."""
        names = {goal.id: self._view.merged_into(goal.id) for goal in self._view.goals} | {UNNAMED: UNNAMED}
        kept = [name for name in names if name in before or name in after]
        old, new = ({names[name]: 0.0 for name in kept} for _ in range(2))
        for name in kept:
            old[names[name]] += before.get(name, 0.0)
            new[names[name]] += after.get(name, 0.0)
        # The evidence is for the whole change, so a small part of it may be chance.
        least = max(MIN_CHANGE, 2 / 3 * _apart(before, after))
        return (old, new) if _apart(old, new) >= least else None

    def _alert(self, before: Shares, after: Shares) -> None:
        self._state.rhythm.alert_hour = self._state.rhythm.users.hour
        labels = {goal.id: self._view.label_of(goal) for goal in self._view.goals if goal.id in after}
        if self._first_clicks and max(before.get(UNNAMED, 0), after.get(UNNAMED, 0)) > COMMON:
            labels[UNNAMED] = self._first_clicks.unnamed_label()
        shares = ([GoalShare(n, labels[n], round(some[n], 3)) for n in labels] for some in (before, after))
        self.changes.append(ShareChange(kind_of(before, after), *shares))


def _apart(shares: Shares, others: Shares) -> float:
    return distance(shares.values(), [others.get(name, 0.0) for name in shares])
