"""Counts each app's searches and clicks by period, whatever order they arrive in."""

from collections.abc import Iterator, Sequence
from typing import Final

from msgspec import Struct, field

from models.events import NEVER, Click, Event, Impression
from models.goals.quota import Quota
from models.options import MINUTE, SECOND
from models.session.session import SessionState
from models.session.timeline import Timeline

PERIOD_MS: Final = 10 * SECOND
_LATE_MS: Final = 5 * MINUTE
# No one session or client may look like an outage.
EVENTS_OF_A_KIND: Final = 10
_STRAYS_A_SESSION: Final = 3
_SESSIONS_A_CLIENT: Final = 3


class Traffic(Struct, array_like=True, gc=False):
    app: str
    time_ms: int
    searches: int = 0
    clicks: int = 0
    strays: int = 0
    """Those of the clicks that have joined no list."""
    late: int = 0
    session: str = ""
    """One that clicked."""


class Census(Struct, array_like=True, gc=False):
    periods: dict[int, dict[str, Traffic]] = {}
    from_ms: int = 0
    """Earlier periods have been reported."""
    due_ms: int = NEVER
    quota: Quota = field(default_factory=Quota)

    def admits(self, client: str, time_ms: int) -> bool:
        """Whether this client's new session is to be counted."""
        return not client or self.quota.take(client, _SESSIONS_A_CLIENT, 10 * MINUTE, time_ms)

    def count(self, session: SessionState, event: Event, clock_ms: int) -> None:
        kind = type(event)
        if kind is not Click and kind is not Impression:
            return
        if kind is Impression:
            self.period(session.app, event.time_ms).searches += 1
        elif event.time_ms < clock_ms - _LATE_MS:
            self.period(session.app, clock_ms).late += 1
        else:
            period = self.period(session.app, event.time_ms)
            period.clicks += 1
            period.session = session.id

    def recount_lists(self, app: str, before: list[Event], after: list[Event]) -> None:
        for events, sign in ((before, -1), (after, 1)):
            for event in events:
                if isinstance(event, Impression) and event.time_ms >= self.from_ms:
                    self.period(app, event.time_ms).searches += sign

    def recount_strays(self, app: str, before: Sequence[Click], after: Sequence[Click]) -> None:
        old, new = _first_times(before), _first_times(after)
        for time_ms in new:
            if time_ms in old:
                old.remove(time_ms)
            elif time_ms >= self.from_ms:
                self.period(app, time_ms).strays += 1
        for time_ms in old:
            if time_ms >= self.from_ms:
                self.period(app, time_ms).strays -= 1

    def leave_out(self, app: str, session: str) -> None:
        for period in self.periods.values():
            if app in period and period[app].session == session:
                period[app].session = ""

    def period(self, app: str, time_ms: int) -> Traffic:
        if (start_ms := time_ms - time_ms % PERIOD_MS) < self.from_ms:
            start_ms = self.from_ms
        try:
            return self.periods[start_ms][app]
        except KeyError:
            self.due_ms = min(self.due_ms, start_ms + 2 * PERIOD_MS)
            return self.periods.setdefault(start_ms, {}).setdefault(app, Traffic(app, start_ms))

    def finished(self, clock_ms: int) -> Iterator[Traffic]:
        """A period waits one more, for the lists of clicks that were stamped early."""
        self.from_ms = max(self.from_ms, clock_ms - clock_ms % PERIOD_MS - PERIOD_MS)
        for start_ms in sorted(start_ms for start_ms in self.periods if start_ms < self.from_ms):
            yield from self.periods.pop(start_ms).values()
        self.due_ms = min(self.periods, default=NEVER) + 2 * PERIOD_MS


def is_excessive(timeline: Timeline, event: Event) -> bool:
    """By the events' own times: in a backlog, a session may hold days of one kind and none of the other."""
    kind, since_ms = type(event), event.time_ms - _LATE_MS
    return sum(type(e) is kind and since_ms < e.time_ms <= event.time_ms for e in timeline.events()) > EVENTS_OF_A_KIND


def _first_times(clicks: Sequence[Click]) -> list[int]:
    return sorted([click.time_ms for click in clicks])[:_STRAYS_A_SESSION] if clicks else []
