"""How many of a query's sessions went to each goal over time, and how well the engine served each goal."""

from bisect import bisect_right, insort
from collections.abc import Callable
from itertools import pairwise
from typing import Final, Literal

from msgspec import Struct

from models.goals.results import ResultTable
from models.options import DAY, HOUR, MINUTE
from models.records import DriftKind, Goal

# These two bound the size of a history.
MAX_PERIODS: Final = 40
MAX_GOALS: Final = 8
# A period lasts until it has this many sessions, or for a day, so that its shares are not mere noise.
_MIN_PERIOD_SESSIONS: Final = 20
# A goal's service is judged on about this many of the query's latest sessions.
_RECENT_SESSIONS: Final = 200
_MAX_ALERTS: Final = 20
_MAX_FORMER_LABELS: Final = 40
# A goal is reported as badly served only if it has this share and this many sessions. Looser limits lengthen the report
# with goals that matter less.
_LARGE_SHARE: Final = 0.15
_MIN_JUDGED_SESSIONS: Final = 20
LOW_SATISFACTION: Final = 0.4
_FAR_DOWN: Final = 5.5


class Period(Struct, array_like=True, gc=False):
    start_ms: int
    end_ms: int
    sessions: int = 0
    goals: dict[str, tuple[int, int]] = {}
    """Sessions and satisfied sessions, by goal id."""

    def count(self, goal: str, sessions: int, satisfied: int) -> None:
        had, had_satisfied = self.goals.get(goal, (0, 0))
        self.goals[goal] = had + sessions, had_satisfied + satisfied

    def with_merges(self, merged_into: Callable[[str], str]) -> "Period":
        merged = Period(self.start_ms, self.end_ms, self.sessions)
        for goal, counts in self.goals.items():
            merged.count(merged_into(goal), *counts)
        return merged

    @property
    def middle_ms(self) -> int:
        return (self.start_ms + self.end_ms) // 2


class FormerLabel(Struct, array_like=True, gc=False):
    goal: str
    label: str
    until_ms: int


class History(Struct, array_like=True, gc=False):
    """Old periods are merged, so that a query's whole life fits in a fixed size."""

    periods: list[Period] = []
    alerts: list[tuple[int, DriftKind]] = []
    former_labels: list[FormerLabel] = []
    """Oldest first."""

    def add(self, time_ms: int, goal: str | None, satisfied: bool) -> None:
        if not self.periods or self._is_full(self.periods[-1], time_ms):
            self._make_room(time_ms)
            self.periods.append(Period(time_ms, time_ms))
        period = self.periods[-1]
        if time_ms < period.start_ms:
            period = self._earlier_period(time_ms)
        period.end_ms = max(period.end_ms, time_ms)
        period.sessions = period.sessions + 1
        if goal:
            period.count(goal, 1, satisfied)

    def mark(self, time_ms: int, kind: DriftKind) -> None:
        """Notes an alert, for charts to show."""
        self.alerts = [*self.alerts, (time_ms, kind)][-_MAX_ALERTS:]

    def keep_labels(self, labels: dict[str, str]) -> None:
        """These goals are about to retire, or to get other labels. The periods so far keep the ones given."""
        if not self.periods:
            return
        self.former_labels += [FormerLabel(goal, label, self.periods[-1].end_ms) for goal, label in labels.items()]
        # A label that came and went within one period describes none.
        used = {id(self._former(goal, period)) for period in self.periods for goal in period.goals}
        self.former_labels = [former for former in self.former_labels if id(former) in used][-_MAX_FORMER_LABELS:]

    def former_label(self, goal: str, period: Period) -> str | None:
        """The label that a goal had in a period, unless it still has it."""
        former = self._former(goal, period)
        return former.label if former else None

    def _former(self, goal: str, period: Period) -> FormerLabel | None:
        return next((one for one in self.former_labels if one.goal == goal and one.until_ms >= period.middle_ms), None)

    def recent(self) -> Period:
        """The latest periods as one."""
        whole = Period(0, self.periods[-1].end_ms if self.periods else 0)
        for period in reversed(self.periods):
            whole.start_ms = period.start_ms
            whole.sessions = whole.sessions + period.sessions
            for goal, counts in period.goals.items():
                whole.count(goal, *counts)
            if whole.sessions >= _RECENT_SESSIONS:
                break
        return whole

    def _earlier_period(self, time_ms: int) -> Period:
        """For a late impression. One from before the history, or from a long pause in it, starts a period."""
        index = bisect_right(self.periods, time_ms, key=lambda period: period.start_ms)
        before = self.periods[max(index - 1, 0)]
        if before.start_ms - MINUTE <= time_ms <= before.end_ms + HOUR:
            return before
        self._make_room(self.periods[-1].end_ms + 1)
        period = Period(time_ms, time_ms)
        insort(self.periods, period, key=lambda one: one.start_ms)
        return period

    @staticmethod
    def _is_full(period: Period, time_ms: int) -> bool:
        return time_ms - period.start_ms >= (MINUTE if period.sessions >= _MIN_PERIOD_SESSIONS else DAY)

    def _make_room(self, now_ms: int) -> None:
        """Merges the two neighbouring periods that are shortest for their age."""
        if len(self.periods) >= MAX_PERIODS:
            older, newer = min(
                pairwise(self.periods), key=lambda p: (p[1].end_ms - p[0].start_ms) / (now_ms - p[0].start_ms)
            )
            older.end_ms = newer.end_ms
            older.sessions = older.sessions + newer.sessions
            for goal, counts in newer.goals.items():
                older.count(goal, *counts)
            self.periods.remove(newer)
        for period in self.periods:
            if len(period.goals) > MAX_GOALS:
                period.goals = dict(sorted(period.goals.items(), key=lambda pair: -pair[1][0])[:MAX_GOALS])


Problem = Literal["unsatisfied", "far_down"]


class ServedGoal(Struct, gc=False):
    id: str
    label: str
    share: float
    satisfaction: float | None
    """The share of the goal's recent sessions that had a satisfied click."""
    first_rank: float | None
    """The mean rank of the goal's highest result."""
    problems: list[Problem]


def service_level(goal: Goal, recent: Period, results: ResultTable) -> ServedGoal:
    sessions, satisfied = recent.goals.get(goal.id, (0, 0))
    known = [results.by_id[name] for name in goal.results if name in results.by_id]
    often = max((result.shown for result in known), default=0) / 2
    rank = min((result.ranks / result.shown for result in known if result.shown > often), default=None)
    problems: list[Problem] = []
    if goal.share >= _LARGE_SHARE and sessions >= _MIN_JUDGED_SESSIONS:
        if satisfied < LOW_SATISFACTION * sessions:
            problems.append("unsatisfied")
        if rank and rank > _FAR_DOWN:
            problems.append("far_down")
    satisfaction = round(satisfied / sessions, 3) if sessions else None
    return ServedGoal(goal.id, goal.label, goal.share, satisfaction, rank and round(rank, 1), problems)
