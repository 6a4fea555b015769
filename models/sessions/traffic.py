"""What drift monitoring must hear of long before impressions close: traffic counts, and busy queries' first clicks."""

from collections import Counter
from typing import Final

from msgspec import Struct, field

from models.events import NEVER, Click, Event, Impression
from models.impressions import FirstClick
from models.options import MINUTE, SECOND
from models.quota import Quota
from models.sessions.session import Session
from models.sessions.window import HISTORY, Window

PERIOD_MS: Final = 10 * SECOND
_LATE_MS: Final = 5 * MINUTE
# These limits keep any one session or client from looking like an outage. They are chosen, not tuned.
_EVENTS_A_SESSION: Final = 10
_ANOTHER_EVENT_MS: Final = 30 * SECOND
_STRAYS_A_SESSION: Final = 3
_SESSIONS_A_CLIENT: Final = 3
_ANOTHER_SESSION_MS: Final = 10 * MINUTE

# A quiet query gains nothing from an early report, and a very busy one needs only a sample of its first clicks.
_SAMPLING_SPAN_MS: Final = 10 * SECOND
_BUSY_CLICKS: Final = 3
_SAMPLED_CLICKS: Final = 12
_MAX_QUERIES: Final = 100_000
_REPORTED_RESULTS: Final = 30


class Traffic(Struct, array_like=True, gc=False):
    """One app's counts in one period."""

    app: str
    time_ms: int
    searches: int = 0
    clicks: int = 0
    strays: int = 0
    """Those of the clicks that have joined no impression."""
    late: int = 0
    """Clicks that came long after their searches."""
    session: str = ""
    """One of the sessions that clicked."""
    other_searches: int = 0
    other_clicks: int = 0
    """These two count what says nothing of the live feeds' health: sessions that came late, and very busy senders."""


class TrafficCounter(Struct, array_like=True, gc=False):
    """Counts each app's searches and clicks by period, whatever order they arrive in."""

    periods: dict[int, dict[str, Traffic]] = {}
    from_ms: int = 0
    """Earlier periods have been reported."""
    due_ms: int = NEVER
    """When the first period is reported. It waits one more, for the impressions of clicks that were stamped early."""
    quota: Quota = field(default_factory=Quota)

    def admits(self, client: str, time_ms: int) -> bool:
        """Whether this client's new session is to be counted."""
        return not client or self.quota.take(client, _SESSIONS_A_CLIENT, _ANOTHER_SESSION_MS, time_ms)

    def count(self, session: Session, event: Click | Impression, clock_ms: int) -> None:
        is_click = type(event) is Click
        is_counted = session.counts_as_traffic
        if is_counted and len(session.events) > _EVENTS_A_SESSION:
            name = f"{is_click} {session.id}"
            is_counted = self.quota.take(name, _EVENTS_A_SESSION, _ANOTHER_EVENT_MS, event.time_ms)
        if session.is_late or not is_counted:
            period = self._period(session.app, clock_ms if session.is_late else event.time_ms)
            period.other_searches += not is_click
            period.other_clicks += is_click
        elif not is_click:
            self._period(session.app, event.time_ms).searches += 1
        elif event.time_ms < clock_ms - _LATE_MS:
            self._period(session.app, clock_ms).late += 1
        else:
            period = self._period(session.app, event.time_ms)
            period.clicks += 1
            period.session = session.id

    def withdraw(self, session: Session, shown: Impression) -> None:
        if traffic := self._unreported(session.app, shown.time_ms):
            traffic.searches -= session.counts_as_traffic
            traffic.other_searches -= not session.counts_as_traffic

    def recount_strays(self, session: Session, windows: list[Window]) -> None:
        """Replaces the stray clicks that are counted for a session. One stops being stray when its impression comes."""
        strays = [one for window in windows for one in (*window.strays, *window.unshown) if type(one) is Click]
        times_ms = tuple(sorted(click.time_ms for click in strays)[:_STRAYS_A_SESSION])
        for some, sign in ((session.strays_ms, -1), (times_ms, 1)):
            for time_ms in some:
                if traffic := self._unreported(session.app, time_ms):
                    traffic.strays += sign
        session.strays_ms = times_ms

    def leave_out(self, session: Session) -> None:
        """The session has been erased."""
        self.recount_strays(session, [])
        for period in self.periods.values():
            if (traffic := period.get(session.app)) and traffic.session == session.id:
                traffic.session = ""

    def take_first(self) -> list[Traffic]:
        """The counts of the first period."""
        start_ms = self.due_ms - 2 * PERIOD_MS
        reports = list(self.periods.pop(start_ms).values())
        self.due_ms = min(self.periods) + 2 * PERIOD_MS if self.periods else NEVER
        return reports

    def note_clock(self, clock_ms: int) -> None:
        self.from_ms = max(self.from_ms, clock_ms - clock_ms % PERIOD_MS - PERIOD_MS)

    def _unreported(self, app: str, time_ms: int) -> Traffic | None:
        return self.periods.get(time_ms - time_ms % PERIOD_MS, {}).get(app)

    def _period(self, app: str, time_ms: int) -> Traffic:
        if (start_ms := time_ms - time_ms % PERIOD_MS) < self.from_ms:
            start_ms = self.from_ms
        try:
            return self.periods[start_ms][app]
        except KeyError:
            self.due_ms = min(self.due_ms, start_ms + 2 * PERIOD_MS)
            return self.periods.setdefault(start_ms, {}).setdefault(app, Traffic(app, start_ms))


class FirstClickSampler:
    """Picks the first clicks that are reported at once, ahead of their impressions."""

    def __init__(self, partitions: int) -> None:
        self._span_ms = _SAMPLING_SPAN_MS * partitions
        self._until_ms = 0
        self._now = Counter[tuple[str, str]]()
        self._before = Counter[tuple[str, str]]()

    def sample(self, session: Session, event: Event, clock_ms: int) -> tuple[str, FirstClick] | None:
        """The query and the report, if this event has made the session end in a list and its first click."""
        events = session.events
        if len(events) < 2 or type(shown := events[-2]) is not Impression or type(click := events[-1]) is not Click:
            return None
        if not (click.impression == shown.id and (event is click or event is shown)):
            return None
        # In a backlog, clicks that run far ahead of the clock come in no useful order.
        if click.time_ms >= clock_ms + 2 * MINUTE or shown.offset or shown.sorted_or_filtered:
            return None
        if not self._takes(session.app, shown, clock_ms) or click.result not in shown.results:
            return None
        # One person's searches for a query all have the same goal, so only the first is reported.
        if any(type(one) is Impression and one.query == shown.query for one in events[-4 * HISTORY : -2]):
            return None
        who = session.id, session.user_before(), session.client
        time_ms = min(click.time_ms, clock_ms + MINUTE)
        return shown.query, FirstClick(
            who, time_ms, shown.results[:_REPORTED_RESULTS], shown.results.index(click.result)
        )

    def _takes(self, app: str, shown: Impression, clock_ms: int) -> bool:
        if clock_ms >= self._until_ms or len(self._now) > _MAX_QUERIES:
            self._before = self._now if clock_ms < self._until_ms + self._span_ms else Counter()
            self._now = Counter()
            self._until_ms = clock_ms + self._span_ms
        name = app, shown.query
        count = self._now[name] = self._now.get(name, 0) + 1
        return count <= _SAMPLED_CLICKS and (count > _BUSY_CLICKS or self._before.get(name, 0) >= _BUSY_CLICKS)
