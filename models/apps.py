"""What one partition of queries keeps of an app as a whole: its data quality, and a summary for the dashboard."""

from collections.abc import Callable, Mapping
from typing import Final

from msgspec import Struct, field

from models.drift.monitor import ShareChange
from models.drift.quality import Alarm, QualityMonitor
from models.events import NO_TIME
from models.failing import Failing, Outcomes, failing
from models.goals.history import ServedGoal
from models.goals.view import GoalView
from models.keys import record_id
from models.options import DAY, HOUR, MINUTE
from models.records import DriftAlert
from models.sessions.traffic import Traffic
from models.spans import Spans

LINES: Final = 50
# How many of the latest minutes, hours and days with any traffic are kept.
_MINUTES: Final = 120
_HOURS: Final = 7 * 24
_DAYS: Final = 400
_SESSIONS: Final = 10
_LONGEST_HOLD_MS: Final = 2 * MINUTE


class QueryLine(Struct, gc=False):
    query: str
    sessions: int
    goals: list[ServedGoal]
    recent: int
    """Its clicked sessions from `since` to `last`."""
    since: int
    last: int
    outcomes: Outcomes | None = None
    """They are given once enough people have searched for it."""

    def sessions_a_day(self, clock_ms: int) -> float:
        return self.recent * DAY / (max(clock_ms, self.last) - self.since + MINUTE)

    def bad_share(self) -> float:
        return sum(goal.share for goal in self.goals if goal.problems)


class AppSummary(Struct, array_like=True, gc=False):
    """What the overview shows of one app. It is kept ready, so that no reader has to look through every query."""

    lines: dict[str, QueryLine] = {}
    """The busiest queries, and those that lose the most searches or have a badly served goal."""
    alerts: list[DriftAlert] = []
    minutes: dict[int, tuple[int, int]] = {}
    """Searches and clicks."""
    sessions: dict[str, int] = {}
    """Some that have clicked, and when."""
    hours: dict[int, tuple[int, int]] = {}
    days: dict[int, tuple[int, int]] = {}

    def add_traffic(self, traffic: Traffic) -> None:
        for counts, step_ms, most in (
            (self.minutes, MINUTE, _MINUTES),
            (self.hours, HOUR, _HOURS),
            (self.days, DAY, _DAYS),
        ):
            start_ms = traffic.time_ms - traffic.time_ms % step_ms
            searches, clicks = counts.get(start_ms, (0, 0))
            counts[start_ms] = (
                searches + traffic.searches + traffic.other_searches,
                clicks + traffic.clicks + traffic.other_clicks,
            )
            if len(counts) > most:
                del counts[min(counts)]
        if traffic.session:
            self.sessions[traffic.session] = traffic.time_ms

    def add_alert(self, alert: DriftAlert) -> None:
        self.alerts = [alert, *self.alerts[: LINES - 1]]

    def trim(self, clock_ms: int, oldest_ms: int, lost: Mapping[str, int]) -> None:
        lines = [line for line in self.lines.values() if line.last > oldest_ms]
        lines.sort(key=lambda line: (-line.sessions, line.query))
        badly_served = [line for line in lines[LINES:] if line.query in lost or line.bad_share()]
        badly_served.sort(key=lambda line: (-lost.get(line.query, 0), -line.sessions_a_day(clock_ms)))
        kept = lines[:LINES] + badly_served[:LINES]
        self.lines = {line.query: line for line in kept}
        self.alerts = [alert for alert in self.alerts if alert.time > oldest_ms]
        latest = sorted(self.sessions.items(), key=lambda pair: -pair[1])[:_SESSIONS]
        self.sessions = {name: time_ms for name, time_ms in latest if time_ms > clock_ms - HOUR}

    def relabel(self, view: GoalView, goal_id: str) -> None:
        """An operator's label corrects the learned ones, so it holds for the goal's past alerts too."""
        labels = {goal.id: view.label_of(goal) for goal in view.goals if goal.id == goal_id}
        for alert in (alert for alert in self.alerts if alert.query == view.query):
            for goal in (*alert.before, *alert.after):
                goal.label = labels.get(goal.id, goal.label)

    def drop_queries(self, matches: Callable[[str], bool]) -> None:
        self.lines = {query: line for query, line in self.lines.items() if not matches(query)}
        self.alerts = [alert for alert in self.alerts if not matches(alert.query)]


_TROUBLES: Final = {
    "clicks_vanished": "Clicks fell from {usual:.2f} to {now:.2f} a search.",
    "clicks_orphaned": "{now:.0%} of clicks match no impression; {usual:.0%} is usual.",
    "clicks_late": "{now:.0%} of clicks come late; {usual:.0%} is usual.",
}


class AppState(Struct, tag=3, array_like=True, gc=False):
    app: str
    quality: QualityMonitor = field(default_factory=QualityMonitor)
    summary: AppSummary = field(default_factory=AppSummary)
    frozen: bool = False
    seen_ms: int = NO_TIME
    """The latest event of any closed impression, leaving out those that a wrong clock stamped."""
    imported_ms: int = NO_TIME
    """Impressions shown from `imported_from_ms` up to this time were learned elsewhere."""
    active: Spans = field(default_factory=Spans)
    """When it has had traffic. Only that time fades or expires what it has taught."""
    clicked_ms: int = NO_TIME
    """The latest time at which a clicked impression was due to close."""
    swept_ms: int = NO_TIME
    """The queries that were last used by this time have been deleted."""
    imported_from_ms: int = 0
    outcomes: Outcomes = field(default_factory=Outcomes)

    def is_imported(self, time_ms: int) -> bool:
        """Whether an import has covered the events of this time."""
        return self.imported_from_ms <= time_ms <= self.imported_ms

    def failing(self, of_app: Outcomes, time_ms: int) -> list[Failing]:
        """Those of this partition's queries that are losing people at this time."""
        return [
            found
            for line in self.summary.lines.values()
            if line.outcomes
            and (found := failing(line.query, line.outcomes.at(time_ms, self.active), line.goals, of_app))
        ]


def quality_alert(app: str, alarm: Alarm, clock_ms: int) -> DriftAlert:
    trouble = alarm.outage.trouble
    detail = _TROUBLES[trouble].format(usual=alarm.usual, now=alarm.now) + " Drift alerts are silenced meanwhile."
    alert_id = record_id("quality", app, alarm.outage.from_ms)
    return DriftAlert(alert_id, app, clock_ms, "", "data_quality", [], [], trouble, detail)


class HeldAlerts(Struct, array_like=True, gc=False):
    """Holds each drift alert back until the traffic behind it is known to be sound."""

    held: list[tuple[int, DriftAlert]] = []
    """Each with the time of the latest click behind it."""

    def add(self, view: GoalView, change: ShareChange, clicked_ms: int, clock_ms: int) -> None:
        alert_id = record_id("drift", view.app, view.query, clicked_ms)
        self.held.append((clicked_ms, DriftAlert(alert_id, view.app, max(clicked_ms, clock_ms), view.query, *change)))

    def release(self, app_of: Callable[[str], AppState], clock_ms: int, everything: bool = False) -> list[DriftAlert]:
        """The alerts that may be published now. Those that an outage explains are dropped."""
        released = []
        waiting = []
        for clicked_ms, alert in self.held:
            quality = app_of(alert.app).quality
            if quality.in_outage(clicked_ms):
                continue
            if everything or quality.healthy_until_ms >= clicked_ms or clock_ms >= clicked_ms + _LONGEST_HOLD_MS:
                alert.time = max(alert.time, clock_ms)
                released.append(alert)
            else:
                waiting.append((clicked_ms, alert))
        self.held = waiting
        return released
