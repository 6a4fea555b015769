"""Everything kept for one session id: its open events, its counters, and which of its impressions have closed."""

from collections.abc import Callable
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from models.events import COUNT_NAMES, NEVER, NO_TIME, Click, Conversion, Event, Impression, Revision
from models.impressions import ClosedImpression, PastImpression, RankerUse, SessionOutcome, Timing, Who
from models.keys import fingerprint, next_version, packed_size, record_id
from models.records import RerankSignal
from models.sessions.closed import ClosedTimelines
from models.sessions.counters import Counters
from models.sessions.rules import SessionRules
from models.sessions.timeline import Timeline
from models.sessions.window import DomainLookup, OpenImpression, SessionWindow
from models.tally import Occurrence, Tally

MAX_SESSION_BYTES: Final = 4_000_000
# A signal lists all of a session's counters, so one at every click would cost the square of the session's length.
# Each event therefore earns this many bytes of signals, which only a session with dozens of results can use up.
_SIGNAL_BYTES_AN_EVENT: Final = 4000
_FREE_RESULTS: Final = 8


class SessionHeader(Struct, array_like=True, gc=False):
    """What is stored of a session id beside its open events."""

    app: str
    id: str
    user: str = ""
    """The latest user that its events have named."""
    version: int = 0
    """Of `counters`."""
    counters: Counters | None = None
    closed_impressions: tuple[tuple[str, int], ...] = ()
    """The id and time of each impression that has been sent on."""
    closed_ms: int = NO_TIME
    """No event that has left its timeline is later than this."""
    forget_ms: int = 0
    encodings: dict[int, bytes] | None = None
    """Of its queries and clicked results, if there are encoders."""
    client: str = ""
    first_click_ms: int = NO_TIME
    """The time of the latest impression whose first click has been reported."""
    counts_as_traffic: bool = True
    earlier_users: tuple[str, ...] = ()
    """The other users that its events have named. Forgetting any of them erases the session."""
    revision: int = 0
    """Rises with every change. Versions are taken from it, so they do not depend on where batches end."""
    signal_credit: int = 0
    """How many bytes of signals it may still publish."""
    owes_signal: bool = False
    log: int | None = None
    """The id of the log, sent with `goalstream send --close`, that held its latest event."""
    counted_strays_ms: tuple[int, ...] = ()
    """The times of its clicks that the traffic counts hold as stray."""
    held_until_ms: int = NO_TIME
    """Nothing of it closes until the clock is here, because some of it came late."""
    timing: Timing = Timing.PUNCTUAL
    is_behind: bool = False
    closed_timeline: bytes = b""
    """An encoded `ClosedTimeline`, if the task had room for it."""

    def who(self) -> Who:
        return self.id, self.user, self.client

    def users(self) -> tuple[str, ...]:
        return *self.earlier_users, self.user

    def signal(self, clock_ms: int) -> RerankSignal:
        counters = self.counters or Counters()
        signal_id = record_id("signal", self.app, self.id, self.version)
        time_ms = clock_ms if clock_ms > 0 else 0
        return RerankSignal(
            signal_id, self.app, time_ms, self.id, self.version, counters.urls_as_sent(), counters.domains.copy()
        )


class StoredSession(Struct, array_like=True, gc=False):
    header: SessionHeader
    events: list[Event]


class Effects:
    """What sessions need from their task, and what they give out."""

    def __init__(
        self, tally: Tally, domain_of: DomainLookup, ranker_use: Callable[[ClosedImpression], RankerUse]
    ) -> None:
        self.tally = tally
        self.counts = tally.counts
        self.domain_of = domain_of
        self.ranker_use = ranker_use
        self.clock_ms = NO_TIME
        self.closed: list[ClosedImpression] = []
        self.outcomes: list[tuple[SessionOutcome, Who]] = []
        self.timelines = ClosedTimelines()

    def note(self, header: SessionHeader, name: str, event: Event) -> None:
        self.tally.note(header.app, name, Occurrence(None, header.id, event))

    def orphan(self, header: SessionHeader, cause: str, click: Click) -> None:
        self.counts["orphan_clicks"] += 1
        self.note(header, f"orphan_clicks.{cause}", click)

    def count_joins(self, header: SessionHeader, window: SessionWindow) -> None:
        """Counts what became of a closed window's events."""
        joined = len(window.clicks)
        for conversion, cause in window.conversions():
            joined += not cause
            if cause:
                self.note(header, f"orphan_conversions.{cause}", conversion)
        if joined > len(window.clicks):
            joined -= sum(click.is_implied for click in window.clicks)
        if joined:
            self.tally.count(header.app, "joined", joined)
        for event in window.repeats:
            self.tally.count(header.app, COUNT_NAMES[type(event)], -1)
            self.tally.count(header.app, "duplicates")
            self.note(header, "logged_twice", event)
        for dwell in window.unmatched_dwells():
            self.note(header, "notice.dwell_without_click", dwell)


class SessionKeyState:
    """Impressions come out when the clock passes their closing time. Counters do not wait for the clock."""

    __slots__ = ("header", "id_hash", "rules", "timeline")

    def __init__(self, rules: SessionRules, header: SessionHeader, events: list[Event] | None = None) -> None:
        self.rules = rules
        self.header = header
        self.id_hash = fingerprint(header.id)
        self.timeline = Timeline(rules, events or ())
        header.revision = header.revision or header.version
        if events:
            self._mark_closed()

    def snapshot(self) -> StoredSession:
        return StoredSession(self.header, self.timeline.events())

    def is_open(self) -> bool:
        return self.timeline.length > 0

    def is_full(self) -> bool:
        return self.timeline.length >= self.rules.max_session_events or self.timeline.size >= MAX_SESSION_BYTES

    def name_user(self, user: str, is_latest: bool) -> None:
        """Notes a user other than the current one. UBI's `client_id` must not displace the `user_id` of a click."""
        header = self.header
        other = user
        if is_latest or not header.user:
            other = header.user
            header.user = user
        if other and other not in header.earlier_users:
            header.earlier_users = (*header.earlier_users[-self.rules.max_session_events :], other)

    def absorb_repeat(self, event: Event) -> bool:
        """Returns whether this event is open here already. A click sent again may add the dwell that it lacked."""
        held = self.timeline.find(event)
        if type(held) is Click and type(event) is Click and _dwell(event) > _dwell(held):
            held.dwell_ms = event.dwell_ms
            self._note_change()
        return held is not None

    def expects(self, click: Click) -> bool:
        """Whether the click's impression is still open to it."""
        window = self.timeline.current()
        opened = window.find(click.impression) if window else None
        if opened is None or opened.is_closed:
            return False
        return click.time_ms > opened.impression.time_ms - self.rules.session_timeout_ms

    def add(self, event: Event, effects: Effects) -> None:
        if self.header.closed_impressions and type(event) is Click and self._has_missed_its_impression(event):
            effects.orphan(self.header, "impression_closed", event)
            self._note_closed(event.time_ms, effects.clock_ms)
            return
        self.timeline.add(event)
        self._note_change()

    def revise(
        self, revision: Revision, is_new: Callable[[Impression], bool]
    ) -> tuple[list[Impression], list[Impression]]:
        """Swaps the open impressions of one id for the revision's. Returns those taken out, and those put in.

        `is_new` is asked of each impression that is not open here, which may have been taken and closed before.
        """
        closed = self.header.closed_impressions
        held = self.timeline.impressions_with_id(revision.id)
        old = [shown for shown in held if (shown.id, shown.time_ms) not in closed]
        open_ms = {shown.time_ms for shown in old}
        new = {
            shown.time_ms: replace(shown, domains=list(shown.domains))
            for shown in revision.impressions
            if (shown.id, shown.time_ms) not in closed and (shown.time_ms in open_ms or is_new(shown))
        }
        for shown in old:
            self.timeline.remove(shown)
        for shown in new.values():
            self.timeline.add(shown)
        self._note_change()
        return old, list(new.values())

    def lay_out(self) -> None:
        """Must follow events that came out of order, before any method below is called."""
        if self.timeline.is_stale:
            self.timeline.lay_out()
            self._mark_closed()

    def due_ms(self) -> int:
        """When something next closes or, with nothing open, when the session can be forgotten."""
        timeline = self.timeline
        due_ms = timeline.windows[0].next_closing_ms() if timeline.windows else NEVER
        if timeline.waiting:
            due_ms = min(due_ms, timeline.waiting[0].time_ms + self.rules.session_timeout_ms)
        return self.header.forget_ms if due_ms == NEVER else due_ms

    def close_due(self, time_ms: int, effects: Effects) -> None:
        """Closes what a clock at this time has passed."""
        windows = self.timeline.windows
        while windows and windows[0].closes_ms <= time_ms:
            self._close_first_window(effects)
        for opened in windows[0].due_impressions(time_ms) if windows else ():
            self._close_impression(windows[0], opened, effects)
        if self.timeline.waiting:
            self._give_up_waiting(time_ms - self.rules.session_timeout_ms, effects)

    def close_through(self, time_ms: int, effects: Effects) -> None:
        """The log ends at this time: closes every window that has no later event."""
        windows = self.timeline.windows
        while windows and (
            self.timeline.latest_ms <= time_ms or all(event.time_ms <= time_ms for event in windows[0].events)
        ):
            self._close_first_window(effects)
        if self.timeline.waiting:
            self._give_up_waiting(time_ms, effects)

    def count_as_erased(self, tally: Tally) -> None:
        """Its open events are about to go without closing, and the funnel must not wait for them."""
        closed = set(self.header.closed_impressions)
        for event in self.timeline.events():
            if isinstance(event, Click | Conversion):
                tally.count(self.header.app, "erased_clicks")
            elif type(event) is Impression and (event.id, event.time_ms) not in closed:
                tally.count(self.header.app, "unused_pages.erased")

    def take_first_click(self) -> Impression | None:
        """The latest impression, the first time that it is seen to have a click."""
        windows = self.timeline.windows
        if not (windows and windows[-1].impressions):
            return None
        latest = windows[-1].impressions[-1]
        if not latest.clicks or latest.impression.time_ms <= self.header.first_click_ms:
            return None
        self.header.first_click_ms = latest.impression.time_ms
        return latest.impression

    def update_counters(self, domain_of: DomainLookup) -> None:
        """Brings the stored table up to date with the events."""
        if window := self.timeline.current():
            if window.clicks and (look_up := domain_of(self.header.app)):
                window.find_domains(look_up)
            counters, has_grown = window.counters()
            if has_grown or counters is not self.header.counters:
                self._keep_counters(window, counters, has_grown)

    def take_signal(self, clock_ms: int) -> RerankSignal | None:
        """The latest state, if it is unpublished. A session without credit waits for more events, or for its end."""
        header = self.header
        if not header.owes_signal or (header.signal_credit < 0 and self.is_open()):
            return None
        header.owes_signal = False
        signal = header.signal(clock_ms)
        if len(signal.urls) > _FREE_RESULTS:
            header.signal_credit -= packed_size(header.counters)
        return signal

    def for_request(self, time_ms: int) -> tuple[list[PastImpression], Counters]:
        """The history and counters that a search at this time would find. Both are empty if it would start afresh."""
        window = self.timeline.current()
        time_ms = max(time_ms, self.timeline.latest_ms + 1)
        if window is None or time_ms >= window.closes_ms:
            return [], Counters()
        counters = self.header.counters
        if counters is None or counters.started_ms != window.impressions[0].impression.time_ms:
            counters = Counters()
        return window.history(time_ms, len(window.impressions)), window.with_running_click(counters, time_ms)

    def as_requested(self, shown: Impression, domain_of: DomainLookup) -> ClosedImpression:
        """An open impression with no clicks, and with the context that a request for it would have found."""
        search = ClosedImpression(self.header.app, self.header.id, self.header.user, shown, [])
        window = next(one for one in self.timeline.windows if shown.time_ms < one.closes_ms)
        earlier = sum(opened.impression.time_ms < shown.time_ms for opened in window.impressions)
        self._add_context(search, window, earlier, domain_of)
        return search

    def _note_change(self) -> None:
        header = self.header
        header.revision = next_version(header.revision, self.timeline.latest_ms)
        header.signal_credit += _SIGNAL_BYTES_AN_EVENT

    def _keep_counters(self, window: SessionWindow, counters: Counters, has_grown: bool) -> None:
        header = self.header
        kept = header.counters
        if counters is not kept:
            if kept and window.closes_ms <= kept.started_ms:
                return  # An earlier use of the id has come late, and must not replace the later one's counters.
            if not counters.urls and window.impressions[0].impression.provisional:
                return  # The impression may yet be taken back, so it is not worth a signal of its own.
            header.counters = counters
            has_grown = counters != kept
        if has_grown:
            header.version = header.revision = max(header.revision, header.version + 1)
            header.owes_signal = True

    def _mark_closed(self) -> None:
        if self.header.closed_impressions:
            closed = set(self.header.closed_impressions)
            for window in self.timeline.windows:
                for opened in window.impressions:
                    opened.is_closed = (opened.impression.id, opened.impression.time_ms) in closed

    def _close_first_window(self, effects: Effects) -> None:
        header = self.header
        window = self.timeline.pop_window()
        for opened in window.impressions:
            if not opened.is_closed:
                self._close_impression(window, opened, effects)
        for cause, click in window.orphans:
            effects.orphan(header, cause, click)
        effects.count_joins(header, window)
        if window.impressions:
            effects.counts["sessions"] += 1
            self._note_change()
            if look_up := effects.domain_of(header.app):
                window.find_domains(look_up, again=True)
            self._keep_counters(window, *window.counters(is_final=True))
            effects.timelines.keep(header, window.events)
        arms, late_conversions = window.outcome()
        if arms:
            time_ms = window.events[0].time_ms
            outcome = SessionOutcome(header.app, header.id, header.user, time_ms, arms, late_conversions)
            effects.outcomes.append((outcome, header.who()))
        self._note_closed(window.closes_ms, effects.clock_ms)
        if not self.timeline.windows:
            header.encodings = None
            header.timing = Timing.PUNCTUAL
            header.is_behind = False

    def _close_impression(self, window: SessionWindow, opened: OpenImpression, effects: Effects) -> None:
        header = self.header
        shown = opened.impression
        opened.is_closed = True
        header.closed_impressions += ((shown.id, shown.time_ms),)
        if not opened.clicks and opened.is_typing(self.rules.typing_pause_ms):
            effects.note(header, "typing_impressions", shown)
            return
        closed = ClosedImpression(header.app, header.id, header.user, shown, [])
        closed.client = header.client
        closed.timing = header.timing
        closed.is_behind = header.is_behind
        effects.closed.append(closed)
        if not opened.clicks:
            return
        closed.clicks = window.final_clicks(opened)
        closed.ranker_use = effects.ranker_use(closed)
        # Only the ranker needs the session's whole context, and it learns from few impressions.
        if closed.ranker_use is RankerUse.EXAMPLE:
            closed.is_followed = opened.next is not None
            self._add_context(closed, window, opened.number, effects.domain_of)
        elif opened.number:
            closed.history = window.click_history(shown.time_ms, opened.number)

    def _add_context(
        self, closed: ClosedImpression, window: SessionWindow, earlier: int, domain_of: DomainLookup
    ) -> None:
        time_ms = closed.impression.time_ms
        if look_up := domain_of(self.header.app):
            window.find_domains(look_up)
        closed.history = window.history(time_ms, earlier)
        closed.counters = window.counters_before(time_ms)
        closed.encodings = self.header.encodings

    def _has_missed_its_impression(self, click: Click) -> bool:
        """Only the first window can hold impressions that have been sent on."""
        windows = self.timeline.windows
        if not windows or click.time_ms >= windows[0].closes_ms:
            return False
        opened = windows[0].find(click.impression, click.result)
        if opened is None or not opened.is_closed:
            return False
        # A later impression under the same id may be waiting to be placed.
        namesakes = self.timeline.impressions_with_id(click.impression) if self.timeline.is_stale else ()
        return not (namesakes and namesakes[-1].time_ms > opened.impression.time_ms)

    def _give_up_waiting(self, through_ms: int, effects: Effects) -> None:
        timeline = self.timeline
        if timeline.waiting[0].time_ms > through_ms:
            return
        closed_ids = {impression_id for impression_id, _ in self.header.closed_impressions}
        while timeline.waiting and timeline.waiting[0].time_ms <= through_ms:
            click = timeline.pop_waiting()
            cause = "impression_closed" if click.impression in closed_ids else "impression_unknown"
            effects.orphan(self.header, cause, click)
            self._note_closed(click.time_ms, effects.clock_ms)

    def _note_closed(self, time_ms: int, clock_ms: int) -> None:
        header = self.header
        header.closed_ms = max(header.closed_ms, time_ms)
        # A session that was held stays for as long after its closing as any other.
        closed_ms = max(time_ms, min(header.held_until_ms, clock_ms))
        header.forget_ms = max(header.forget_ms, closed_ms + self.rules.keep_closed_ms)
        # An id in endless use must not grow without bound. No more impressions than this can be open at once.
        if len(header.closed_impressions) > self.rules.max_session_events:
            header.closed_impressions = header.closed_impressions[-self.rules.max_session_events :]


def _dwell(click: Click) -> int:
    return -1 if click.dwell_ms is None else click.dwell_ms
