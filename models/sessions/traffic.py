"""What drift monitoring must hear of long before impressions close: traffic counts, and busy queries' first clicks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Final

from msgspec import Struct, field

from models.events import NEVER, Click, Event, Impression
from models.impressions import FirstClick, Timing, has_clicked_for
from models.options import MINUTE, SECOND
from models.quota import Quota
from models.sessions.key_state import SessionKeyState
from models.sessions.window import HISTORY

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
    late_joined: int = 0
    """Those of the late clicks whose impression had waited for them."""
    late_searches: int = 0
    late_clicks: int = 0
    """These two count sessions that came late as a whole, which say nothing of the live feeds' health."""
    adopted: int = 0
    """Clicks that an earlier period counted as stray, and whose impressions have come since."""
    refilled: tuple[int, int] | None = None
    """A span of event time whose clicks had stalled, and have come after all."""


class TrafficCounter(Struct, array_like=True, gc=False):
    """Counts each app's searches and clicks by period, whatever order they arrive in."""

    periods: dict[int, dict[str, Traffic]] = {}
    from_ms: int = 0
    """Earlier periods have been reported."""
    due_ms: int = NEVER
    quota: Quota = field(default_factory=Quota)

    def admits(self, client: str, time_ms: int) -> bool:
        """Whether this client's new session is to be counted."""
        return not client or self.quota.take(client, _SESSIONS_A_CLIENT, _ANOTHER_SESSION_MS, time_ms)

    def count(self, session: SessionKeyState, event: Event, clock_ms: int) -> None:
        kind = type(event)
        if kind is not Click and kind is not Impression:
            return
        header = session.header
        if session.timeline.length > _EVENTS_A_SESSION:
            name = f"{kind.__name__} {header.id}"
            if not self.quota.take(name, _EVENTS_A_SESSION, _ANOTHER_EVENT_MS, event.time_ms):
                return
        if header.timing is Timing.LATE:
            period = self._period(header.app, clock_ms)
            period.late_searches += kind is Impression
            period.late_clicks += kind is Click
        elif kind is Impression:
            self._period(header.app, event.time_ms).searches += 1
        elif type(event) is Click and event.time_ms < clock_ms - _LATE_MS:
            period = self._period(header.app, clock_ms)
            period.late += 1
            period.late_joined += session.expects(event)
        else:
            period = self._period(header.app, event.time_ms)
            period.clicks += 1
            period.session = header.id

    def recount_searches(self, app: str, removed: Iterable[Impression], added: Iterable[Impression]) -> None:
        for impressions, sign in ((removed, -1), (added, 1)):
            for shown in impressions:
                if shown.time_ms >= self.from_ms:
                    self._period(app, shown.time_ms).searches += sign

    def recount_strays(self, session: SessionKeyState, strays: Iterable[Click], clock_ms: int) -> None:
        """Replaces the stray clicks that are counted for a session. One stops being stray when its impression comes."""
        header = session.header
        times_ms = tuple(sorted(click.time_ms for click in strays)[:_STRAYS_A_SESSION])
        for some, sign in ((header.counted_strays_ms, -1), (times_ms, 1)):
            for time_ms in some:
                if time_ms >= self.from_ms:
                    self._period(header.app, time_ms).strays += sign
        # A click that was reported as stray has found its impression, unless its session has closed on it.
        if adopted := sum(
            header.closed_ms < at_ms < self.from_ms for at_ms in header.counted_strays_ms if at_ms not in times_ms
        ):
            self._period(header.app, clock_ms).adopted += adopted
        header.counted_strays_ms = times_ms

    def leave_out(self, session: SessionKeyState, clock_ms: int) -> None:
        """The session has been erased."""
        self.recount_strays(session, (), clock_ms)
        for period in self.periods.values():
            if (traffic := period.get(session.header.app)) and traffic.session == session.header.id:
                traffic.session = ""

    def finished(self, clock_ms: int) -> Iterator[Traffic]:
        """A period waits one more, for the impressions of clicks that were stamped early."""
        self.from_ms = max(self.from_ms, clock_ms - clock_ms % PERIOD_MS - PERIOD_MS)
        for start_ms in sorted(start_ms for start_ms in self.periods if start_ms < self.from_ms):
            yield from self.periods.pop(start_ms).values()
        self.due_ms = min(self.periods, default=NEVER) + 2 * PERIOD_MS

    def unfinished(self) -> Iterator[Traffic]:
        """The input has ended, so no clock will come to finish these periods."""
        for start_ms in sorted(self.periods):
            yield from self.periods.pop(start_ms).values()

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

    def sample(self, session: SessionKeyState, clock_ms: int) -> FirstClick | None:
        """The first click on the session's latest impression, if it is worth reporting."""
        *earlier, latest = session.timeline.windows[-1].impressions[-HISTORY - 1 :]
        shown = latest.impression
        first = latest.clicks[0]
        # In a backlog, clicks that run far ahead of the clock come in no useful order.
        if first.click.time_ms >= clock_ms + 2 * MINUTE or shown.offset or shown.sorted_or_filtered:
            return None
        if (earlier and has_clicked_for(shown.query, earlier)) or not self._takes(session.header.app, shown, clock_ms):
            return None
        time_ms = min(first.click.time_ms, clock_ms + MINUTE)
        return FirstClick(session.header.who(), time_ms, shown.results[:_REPORTED_RESULTS], first.position)

    def _takes(self, app: str, shown: Impression, clock_ms: int) -> bool:
        if clock_ms >= self._until_ms or len(self._now) > _MAX_QUERIES:
            self._before = self._now if clock_ms < self._until_ms + self._span_ms else Counter()
            self._now = Counter()
            self._until_ms = clock_ms + self._span_ms
        name = app, shown.query
        count = self._now[name] = self._now.get(name, 0) + 1
        return count <= _SAMPLED_CLICKS and (count > _BUSY_CLICKS or self._before.get(name, 0) >= _BUSY_CLICKS)
