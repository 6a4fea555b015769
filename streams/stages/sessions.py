"""The sessions stage: joins clicks to impressions, keeps the counters, and sends pages on as they close."""

import heapq
from collections.abc import Iterable, Sequence
from typing import Any, Final

import msgspec

from models.events import NEVER, Click, Conversion, Dwell, End, Erased, Event, Impression, Revision
from models.pages import feedback_session
from models.session.census import EVENTS_OF_A_KIND, Census, is_excessive
from models.session.session import Effects, Session, SessionState, StoredSession
from streams.errors import BadRecordError
from streams.formats.validate import check_not_late, reject
from streams.stages.base import Stage, Start, pack
from streams.stages.erasure import ErasedSessions, Erasure
from streams.stages.messages import ClosedPage, Envelope, Hop, Inbox, Routed, ToQueries
from streams.stages.orders import Forget, Order
from streams.stages.pulse import Pulse
from streams.stages.signals import SignalWork
from streams.stages.texts import TextReader
from streams.stages.topology import session_key
from streams.stages.watermarks import Close, Mark, Watermark
from streams.stores.base import Changes

STORED_SESSION: Final = msgspec.msgpack.Decoder(StoredSession)
_COUNT_NAMES: Final = {
    Impression: "impressions",
    Click: "clicks",
    Dwell: "dwells",
    Conversion: "conversions",
    End: "ends",
}

_SESSIONS_A_STEP: Final = 500

_Name = tuple[str, str]


class _State(msgspec.Struct, array_like=True, gc=False):
    inbox: Inbox
    sent: int = 0
    census: Census = msgspec.field(default_factory=Census)
    erased: ErasedSessions = {}
    closing_ms: int | None = None
    """A log has ended at this time, and some of its sessions are still to be closed."""


class SessionsStage(Stage):
    """Boosts aside, its output depends only on the envelopes it has read, so a second reading repeats it."""

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        settings, topology, store = self._settings, self._topology, self._store
        self._rules = settings.session
        self._idle_after_ms = settings.clock.idle_after_ms
        self._state = start.decoded(_State) or _State(Inbox(Watermark()))
        self._watermark = self._state.inbox.watermark
        self._expect_sources(any(mark.joins for mark in self._watermark.marks.values()))
        self._texts = TextReader(store)
        self._work = SignalWork(store, topology, settings.ranking, self._texts)
        self._encodes = bool(settings.ranking.encoder)
        self._effects = Effects(self.counts, self._texts.domain_of)
        self._effects.clock_ms = self.clock_ms
        self._hop: Hop[ToQueries] = Hop(self._name, topology.queries)
        self._census = self._state.census
        self._pulse = Pulse(self._census, topology, self._hop, self._number)
        self._erasure = Erasure(self._orders, self._rules, self._state.erased, self._erase)
        self._sessions: dict[_Name, Session] = {}
        self._timers: list[tuple[int, _Name]] = []
        self._timer_ms: dict[_Name, int] = {}
        self._changed: set[_Name] = set()
        self._stored: set[_Name] = set()
        self._to_close: list[tuple[int, _Name]] = []
        for stored in map(STORED_SESSION.decode, store.residents(self._name)):
            name = stored.state.app, stored.state.id
            self._sessions[name] = session = Session(self._rules, stored.state, stored.events)
            self._stored.add(name)
            self._schedule(name, session)

    @property
    def clock_ms(self) -> int:
        return self._watermark.clock_ms

    @property
    def first_orphans(self) -> dict[str, Click]:
        """An example of each cause, since it was loaded."""
        return self._effects.first_orphans

    def session(self, app: str, session_id: str) -> Session | None:
        return self._sessions.get((app, session_id))

    def process(self, envelopes: Iterable[Envelope[Routed]]) -> None:
        watermark = self._watermark
        self._texts.refresh()
        for envelope in envelopes:
            while self.is_unfinished:
                self.go_on()
            if not self._awaits_join and (
                envelope.source.startswith("join/") or (envelope.mark and envelope.mark.joins)
            ):
                self._expect_sources(True)
            room_ms = watermark.room(envelope.source)
            for routed in self._state.inbox.fresh(envelope):
                # Moving the clock record by record makes the result the same for any size of slice.
                if (clock_ms := routed.clock_ms if routed.clock_ms < room_ms else room_ms) > watermark.clock_ms:
                    watermark.clock_ms = clock_ms
                    self._run_timers()
                try:
                    self._apply(routed)
                except Exception as error:
                    self._reject(reject(self._fault(error), routed.record(), routed.source, self.clock_ms, routed.app))
            if envelope.mark:
                close = watermark.update(envelope.source, envelope.mark, self._idle_after_ms)
                self._run_timers()
                if close:
                    self._state.closing_ms = close.through_ms
                    self.go_on()
        self._send_signals()

    @property
    def is_unfinished(self) -> bool:
        return self._state.closing_ms is not None

    def go_on(self) -> None:
        """Closes some more of what was open at the end of a log."""
        state, sessions = self._state, self._sessions
        assert state.closing_ms is not None
        if not self._to_close:
            self._to_close = sorted(((s.due_ms(), name) for name, s in sessions.items() if s.is_open()), reverse=True)
        for _ in range(min(len(self._to_close), _SESSIONS_A_STEP)):
            due_ms, name = self._to_close.pop()
            if session := sessions.get(name):
                session.close_through(state.closing_ms, self._effects)
                self._changed.add(name)
                self._send_pages(due_ms)
        if not self._to_close:
            state.closing_ms = None
        self._send_signals()

    def refresh(self) -> None:
        self._work.refresh()

    def take_changes(self) -> Changes:
        residents: dict[str, bytes | None] = {}
        for name in self._changed:
            if session := self._sessions.get(name):
                residents[session_key(*name)] = pack(session.snapshot())
                self._stored.add(name)
            else:
                residents[session_key(*name)] = None
                self._stored.discard(name)
        self._changed.clear()
        self._erasure.expire(self.clock_ms)
        return Changes(pack(self._state), self._status(), residents)

    def _take_envelopes(self, broadcast: bool) -> list[tuple[str, int, Envelope[Any]]]:
        closed = Close() if self.is_unfinished else self._watermark.closed
        return self._hop.take("queries", Mark(self.clock_ms, close=closed), broadcast)

    def _expect_sources(self, awaits_join: bool) -> None:
        """The join stage costs a little delay, so it is waited for only once there are records that need it."""
        self._awaits_join = awaits_join
        joins = self._topology.join_tasks() if awaits_join else []
        self._watermark.expect([str(source) for source in (*self._topology.route_tasks(), *joins)])

    def _obey(self, orders: Sequence[Order]) -> None:
        if any(isinstance(order, Forget) for order in orders):
            for name, session in list(self._sessions.items()):
                if self._erasure.sweep(session, self.clock_ms):
                    self._changed.add(name)

    def _erase(self, name: _Name) -> None:
        self._census.leave_out(*name)
        if session := self._sessions.get(name):
            self._census.recount_strays(name[0], session.timeline.strays(), [])
            self._timer_ms.pop(name, None)
            self._forget(name)

    def _open(self, routed: Routed, time_ms: int) -> Session:
        client = routed.source.client or ""
        state = SessionState(routed.app, routed.session, routed.user, client=client)
        state.in_census = self._census.admits(client or routed.user, time_ms)
        session = self._sessions[routed.app, routed.session] = Session(self._rules, state)
        return session

    def _apply(self, routed: Routed) -> None:
        event = routed.event
        if (self._orders.forgotten or self._state.erased or type(event) is Erased) and self._erasure.stops(routed):
            if type(event) is not Revision:
                self._skip("(forgotten)")
        elif type(event) is Revision:
            self._revise(routed, event)
        elif type(event) is not Erased:
            self._add(routed, event)

    def _revise(self, routed: Routed, revision: Revision) -> None:
        name, clock_ms = (routed.app, routed.session), self.clock_ms
        shown_ms = min((shown.time_ms for shown in revision.impressions), default=clock_ms)
        session = self._sessions.get(name) or self._open(routed, shown_ms)
        strays, before = session.timeline.strays(), session.timeline.events()
        session.revise(revision, self._effects)
        if session.state.in_census:
            self._census.recount_lists(routed.app, before, session.timeline.events())
            self._pulse.note(session, strays, clock_ms)
        self._changed.add(name)
        self._schedule(name, session)

    def _add(self, routed: Routed, event: Event) -> None:
        name, clock_ms, time_ms = (routed.app, routed.session), self._watermark.clock_ms, event.time_ms
        session, kind = self._sessions.get(name), type(event)
        in_order = session is None or time_ms > session.timeline.latest_ms
        if session and (not in_order or session.state.closed_events) and session.absorb_repeat(event, self._effects):
            self._duplicate(routed.source)
            self._changed.add(name)
            return
        if time_ms < clock_ms - self._rules.late_after_ms:
            if kind is Click:
                self._pulse.note_too_late(routed, clock_ms)
            check_not_late(time_ms, clock_ms, self._rules.late_after_ms)
        session = session or self._open(routed, time_ms)
        state, timeline, limit = session.state, session.timeline, self._rules.max_session_events
        if timeline.at_most >= limit and len(timeline) >= limit and kind is not End:
            raise BadRecordError(f"`session` has {len(timeline):,} events open, the limit", "too_large")
        self.counts[_COUNT_NAMES[kind]] += 1
        state.user, state.client = routed.user or state.user, routed.source.client or state.client
        strays = timeline.strays() if timeline.has_strayed else ()
        session.add(event, self._effects)
        if state.in_census:
            if timeline.at_most <= EVENTS_OF_A_KIND or not is_excessive(timeline, event):
                self._census.count(state, event, clock_ms)
            # A list in time order leaves no click stray, and has none yet.
            if strays or not (in_order and kind is Impression):
                self._pulse.note(session, strays, clock_ms)
        if self._encodes:
            self._work.encode(session)
        self._changed.add(name)
        # A joined click in time order can only put closing off.
        if not (in_order and kind is Click and not timeline.waiting):
            self._schedule(name, session)

    def _schedule(self, name: _Name, session: Session) -> None:
        """A timer that has become too early is left to ring: that is cheaper than moving it at every event."""
        due_ms = session.due_ms()
        if due_ms < self._timer_ms.get(name, NEVER):
            self._timer_ms[name] = due_ms
            heapq.heappush(self._timers, (due_ms, name))

    def _run_timers(self) -> None:
        timers = self._timers
        clock_ms = self._effects.clock_ms = self._watermark.clock_ms
        if self._census.due_ms <= clock_ms:
            self._pulse.report(clock_ms)
        while timers and timers[0][0] <= clock_ms:
            rang_ms, name = heapq.heappop(timers)
            if self._timer_ms.get(name) != rang_ms:
                continue
            del self._timer_ms[name]
            session = self._sessions[name]
            if session.due_ms() <= rang_ms:
                if not session.is_open():
                    self._forget(name)
                    continue
                session.close_due(rang_ms, self._effects)
                self._changed.add(name)
                self._send_pages(rang_ms)
            self._schedule(name, session)

    def _forget(self, name: _Name) -> None:
        del self._sessions[name]
        if name in self._stored:
            self._changed.add(name)
        else:
            self._changed.discard(name)

    def _send_pages(self, due_ms: int) -> None:
        clock_ms = max(self._watermark.clock_ms, 0)
        for page in self._effects.pages:
            if page.clicks:
                self.counts["feedback_sessions"] += 1
                self._records.append(feedback_session(page, clock_ms))
            partition = self._topology.query_partition(page.app, page.impression.query)
            self._hop.add(partition, ClosedPage(self._number(), clock_ms, page, due_ms))
        self._effects.pages.clear()

    def _number(self) -> int:
        self._state.sent += 1
        return self._state.sent

    def _send_signals(self) -> None:
        self._work.boost(self._effects.signals)
        self._records += self._effects.signals
        self._effects.signals.clear()
