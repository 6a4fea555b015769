"""What an overview shows of one app, kept ready so that no reader has to look through every query."""

from collections.abc import Callable
from typing import Final

from msgspec import Struct

from models.goals.history import ServedGoal
from models.options import DAY, HOUR, MINUTE
from models.records import DriftAlert
from models.session.census import Traffic

LINES: Final = 50
_MINUTES: Final = 120
_SESSIONS: Final = 10


class QueryLine(Struct, gc=False):
    query: str
    sessions: int
    goals: list[ServedGoal]
    recent: int
    """Its clicked sessions from `since` to `last`."""
    since: int
    last: int

    def sessions_a_day(self, clock_ms: int) -> float:
        return self.recent * DAY / (max(clock_ms, self.last) - self.since + MINUTE)

    def bad_share(self) -> float:
        return sum(goal.share for goal in self.goals if goal.problems)


class Board(Struct, array_like=True, gc=False):
    lines: dict[str, QueryLine] = {}
    """The busiest queries, and the busiest of those with a goal that is badly served."""
    alerts: list[DriftAlert] = []
    minutes: dict[int, tuple[int, int]] = {}
    """Searches and clicks."""
    sessions: dict[str, int] = {}
    """Some that have clicked, and when."""

    def add_traffic(self, traffic: Traffic) -> None:
        minute_ms = traffic.time_ms - traffic.time_ms % MINUTE
        searches, clicks = self.minutes.get(minute_ms, (0, 0))
        self.minutes[minute_ms] = searches + traffic.searches, clicks + traffic.clicks
        if len(self.minutes) > _MINUTES:
            del self.minutes[min(self.minutes)]
        if traffic.session:
            self.sessions[traffic.session] = traffic.time_ms

    def add_alert(self, alert: DriftAlert) -> None:
        self.alerts = [alert, *self.alerts[: LINES - 1]]

    def trim(self, clock_ms: int, retention_ms: int) -> None:
        oldest_ms = clock_ms - retention_ms
        lines = [line for line in self.lines.values() if line.last > oldest_ms]
        lines.sort(key=lambda line: -line.sessions_a_day(clock_ms))
        kept = lines[:LINES] + [line for line in lines[LINES:] if line.bad_share()][:LINES]
        self.lines = {line.query: line for line in kept}
        self.alerts = [alert for alert in self.alerts if alert.time > oldest_ms]
        latest = sorted(self.sessions.items(), key=lambda pair: -pair[1])[:_SESSIONS]
        self.sessions = {name: time_ms for name, time_ms in latest if time_ms > clock_ms - HOUR}

    def drop_queries(self, matches: Callable[[str], bool]) -> None:
        self.lines = {query: line for query, line in self.lines.items() if not matches(query)}
        self.alerts = [alert for alert in self.alerts if not matches(alert.query)]
