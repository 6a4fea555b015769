"""All that is stored for a session id: its events, and what has been published of them."""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import Final

from msgspec import Struct

from models.events import NEVER, NO_TIME, Click, Event, Impression, Revision, identity
from models.impressions import ArmTotals, PastImpression, Visit
from models.keys import packed_size, record_id
from models.records import RerankSignal
from models.sessions.counters import Counters
from models.sessions.rules import SessionRules
from models.sessions.window import Window, assemble, current

MAX_SESSION_BYTES: Final = 4_000_000
# A signal lists all of a session's counters, so one at every click would cost the square of the session's length.
# Each event therefore earns this many bytes of signals, which only a session with dozens of results can use up.
_SIGNAL_BYTES_AN_EVENT: Final = 4000
_FREE_RESULTS: Final = 8
_TIME: Final = attrgetter("time_ms")

SessionName = tuple[str, str]
"""An app and a session id."""
Moment = tuple[int, int, int]
"""When something closes: by the clock, and by its own events, which is earlier if it came late. Last is its start."""
NO_MOMENT: Final = NO_TIME, NO_TIME, NO_TIME


class PublishedList(Struct, array_like=True, gc=False):
    fate: str
    """The name under which the funnel has counted it. That is "" if the queries stage does the counting."""
    version: int = 0
    """Of its feedback session."""
    verdicts: list[tuple[int, int]] | None = []
    """Each clicked position, with 1 if it satisfied and 2 if it converted. None if the list has been revised since."""
    revision: int = 0
    """The session's, if all of its events had been taken into account. While that lasts, nothing can differ."""


class PublishedWindow(Struct, array_like=True, gc=False):
    counts: dict[str, int] = {}
    """What it has added to the tally."""
    reactions: int = 0
    """How many clicks and conversions those counts account for."""
    user: str = ""
    arms: dict[str, ArmTotals] = {}
    """What it has added to the holdout's sums, under that user."""
    visit: Visit | None = None


class Session(Struct, tag=3, array_like=True, gc=False):
    app: str
    id: str
    events: list[Event] = []
    """In the order of their `identity`."""
    size: int = 0
    """Of the events, in bytes."""
    users: tuple[tuple[int, str], ...] = ()
    """Each user that its events have named, with the time from which they did. Forgetting any erases the session."""
    client: str = ""
    log: int | None = None
    """The id of the log, sent with `goalstream send --close`, that held its latest event."""
    has_all: bool = False
    """The archive has been asked for its earlier windows."""
    shed_ms: int = NO_TIME
    """Its events before this time have been given up, to make room."""

    due: Moment = NEVER, NEVER, NEVER
    """Its next closing or, with `NEVER` for its own time, when it moves to the archive."""
    closed: Moment = NO_MOMENT
    """The latest closing of one of its windows."""
    quiet_ms: int = NO_TIME
    """Nothing of it closes until the clock is here, because some of it came late."""
    lists: dict[tuple[str, int], PublishedList] = {}
    """By the id and time of the impression."""
    windows: dict[int, PublishedWindow] = {}
    """By their start."""
    credited: tuple[tuple[int, str], ...] = ()
    """The time and result of each conversion that learning has been told of."""

    counters: Counters | None = None
    version: int = 0
    """Of `counters`."""
    revision: int = 0
    """Rises with every change. Versions are taken from it, so they do not depend on where batches end."""
    owes_signal: bool = False
    signal_credit: int = 0
    """How many bytes of signals it may still publish."""
    encodings: dict[int, bytes] | None = None
    """Of its queries and clicked results, if there are encoders."""

    counts_as_traffic: bool = True
    is_late: bool = False
    """Its latest search came late, so its clicks say nothing of the health of the live feeds."""
    strays_ms: tuple[int, ...] = ()
    """The times of its clicks that the traffic counts hold as stray."""

    def latest_ms(self) -> int:
        return self.events[-1].time_ms if self.events else NO_TIME

    def is_full(self, rules: SessionRules) -> bool:
        return len(self.events) >= rules.max_session_events or self.size >= MAX_SESSION_BYTES

    def absorb_repeat(self, event: Event) -> bool:
        """Returns whether the session has this event already. A click sent again may add the dwell that it lacked."""
        events = self.events
        if not events or event.time_ms > events[-1].time_ms:
            return False
        place = self._place_of(event)
        if identity(held := events[min(place, len(events) - 1)]) != identity(event):
            return False
        if type(held) is Click and type(event) is Click and event.dwell_ms is not None:
            held.dwell_ms = max(event.dwell_ms, held.dwell_ms or 0)
            self.revision += 1
        return True

    def add(self, event: Event) -> None:
        events = self.events
        if events and event.time_ms <= events[-1].time_ms:
            events.insert(self._place_of(event), event)
        else:
            events.append(event)
        self.size += packed_size(event)
        self.signal_credit += _SIGNAL_BYTES_AN_EVENT
        self.revision = event.time_ms if event.time_ms > self.revision else self.revision + 1

    def _place_of(self, event: Event) -> int:
        """Times are far cheaper to compare than identities, and few events share one."""
        first = bisect_left(self.events, event.time_ms, key=_TIME)
        end = bisect_right(self.events, event.time_ms, first, key=_TIME)
        return bisect_left(self.events, identity(event), first, end, key=identity) if first < end else first

    def withdraw(self, revision: Revision) -> list[Impression]:
        """Takes out the lists that a revision replaces. One that has a feedback session is replaced, or else stays."""
        events = self.events
        span = slice(*(bisect_left(events, at_ms, key=_TIME) for at_ms in (revision.time_ms, revision.last_ms + 1)))
        replaced = {shown.time_ms for shown in revision.impressions}
        removed = []
        for shown in events[span]:
            if type(shown) is Impression and shown.id == revision.id:
                published = self.lists.get((shown.id, shown.time_ms))
                if shown.time_ms in replaced or not (published and published.version):
                    del events[self._place_of(shown)]
                    self.size -= packed_size(shown)
                    self.revision += 1
                    removed.append(shown)
                    if published and published.version:
                        published.verdicts = None
        return removed

    def reopen(self, until_ms: int) -> None:
        """An event may have changed what has closed, so all of that closes again, once the clock is at this time."""
        self.quiet_ms = max(self.quiet_ms, until_ms, self.closed[0] + 1)

    def note_closed(self, moment: Moment) -> None:
        """A window has closed, and its last counters may be published however large they are."""
        self.closed = moment
        self.revision += 1
        if self.signal_credit < 0:
            self.signal_credit = 0

    def name_user(self, user: str, time_ms: int) -> None:
        if self.user_before(time_ms + 1) != user:
            place = bisect_right(self.users, (time_ms, user))
            self.users = (*self.users[:place], (time_ms, user), *self.users[place:])

    def user_before(self, time_ms: int = NEVER) -> str:
        count = bisect_left(self.users, (time_ms, ""))
        return self.users[count - 1][1] if count else ""

    def absorb(self, earlier: "Session") -> "Session":
        """Adds what the archive had of the same id."""
        self.events = sorted(earlier.events + self.events, key=identity)
        self.size += earlier.size
        self.users = tuple(sorted(earlier.users + self.users))
        self.lists |= earlier.lists
        self.windows |= earlier.windows
        self.credited += earlier.credited
        self.closed = max(self.closed, earlier.closed)
        self.quiet_ms = max(self.quiet_ms, earlier.quiet_ms)
        self.shed_ms = max(self.shed_ms, earlier.shed_ms)
        self.revision = max(self.revision, earlier.revision) + 1
        if self.counters is None:
            self.counters = earlier.counters
            self.version = earlier.version
        return self

    def shed(self, before_ms: int) -> list[Event]:
        """Gives up the windows before this time, which must have closed. Returns their events."""
        count = bisect_left(self.events, before_ms, key=_TIME)
        gone = self.events[:count]
        del self.events[:count]
        self.users = self.users[max(bisect_left(self.users, (before_ms, "")) - 1, 0) :]
        self.size -= sum(map(packed_size, gone))
        self.lists = {name: one for name, one in self.lists.items() if name[1] >= before_ms}
        self.windows = {start_ms: one for start_ms, one in self.windows.items() if start_ms >= before_ms}
        self.credited = tuple(one for one in self.credited if one[0] >= before_ms)
        self.shed_ms = max(self.shed_ms, before_ms)
        return gone

    def update_counters(self, window: Window) -> None:
        """Takes the `current` window. If that has closed on a running click, the user never came back."""
        counters = window.counters(leaves_running_out=self.closed[0] < window.closes_ms)
        # A provisional impression may yet be taken back, so it is not worth a signal of its own.
        if counters != self.counters and (counters.urls or not window.searches[0].impression.provisional):
            self.counters = counters
            self.version = self.revision = self.revision + (self.revision == self.version)
            self.owes_signal = True

    def take_signal(self, clock_ms: int) -> RerankSignal | None:
        """The latest counters, if they are unpublished. Without credit, they wait for more events or for a closing."""
        if not self.owes_signal or self.signal_credit < 0:
            return None
        self.owes_signal = False
        signal = self.signal(clock_ms)
        if len(signal.urls) > _FREE_RESULTS:
            self.signal_credit -= packed_size(self.counters)
        return signal

    def signal(self, clock_ms: int) -> RerankSignal:
        counters = self.counters or Counters()
        signal_id = record_id("signal", self.app, self.id, self.version)
        urls = counters.urls_as_sent()
        return RerankSignal(signal_id, self.app, max(clock_ms, 0), self.id, self.version, urls, counters.domains)

    def for_request(self, rules: SessionRules, time_ms: int) -> tuple[list[PastImpression], Counters]:
        """The history and counters that a search at this time would find. Both are empty if it would start afresh."""
        window = current(assemble(self.events, rules))
        if window is None or (time_ms := max(time_ms, self.latest_ms() + 1)) >= window.closes_ms:
            return [], Counters()
        return window.history(time_ms, len(window.searches)), window.counters(time_ms, is_search=True)


def join(session: Session | None, earlier: Session | None) -> Session | None:
    """All that there is of an id, from its open session and the archive's."""
    return session.absorb(earlier) if session and earlier else session or earlier
