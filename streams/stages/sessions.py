"""The sessions stage: joins clicks to impressions, keeps the counters, and sends pages on as they close."""

import heapq
from collections.abc import Iterable
from typing import Any, Final

import msgspec

from models.events import NEVER, Click, Conversion, Dwell, End, Impression, Revision
from models.pages import feedback_session
from models.session.session import Effects, Session, SessionState, StoredSession
from streams.errors import BadRecordError
from streams.formats.validate import check_not_late, reject
from streams.settings import PipelineSettings
from streams.stages.base import Stage, Status, pack
from streams.stages.messages import ClosedPage, Envelope, Hop, Inbox, Routed
from streams.stages.signals import SignalWork
from streams.stages.texts import TextReader
from streams.stages.topology import TaskId, Topology, session_key
from streams.stages.watermarks import Mark, Watermark
from streams.stores.base import Changes, Reader

STORED_SESSION: Final = msgspec.msgpack.Decoder(StoredSession)
_COUNT_NAMES: Final = {
    Impression: "impressions",
    Click: "clicks",
    Dwell: "dwells",
    Conversion: "conversions",
    End: "ends",
}

_Name = tuple[str, str]


class _State(msgspec.Struct, array_like=True, gc=False):
    inbox: Inbox
    pages_sent: int = 0


class SessionsStage(Stage):
    """Boosts aside, its output depends only on the envelopes it has read, so a second reading repeats it."""

    def __init__(
        self,
        task: TaskId,
        topology: Topology,
        settings: PipelineSettings,
        state: bytes,
        status: Status,
        store: Reader,
        residents: Iterable[bytes],
    ) -> None:
        super().__init__(status)
        self._topology = topology
        self._rules = settings.session
        self._idle_after_ms = settings.clock.idle_after_ms
        self._state = msgspec.msgpack.decode(state, type=_State) if state else _State(Inbox(Watermark()))
        self._watermark = self._state.inbox.watermark
        self._expect_sources(any(mark.joins for mark in self._watermark.marks.values()))
        self._texts = TextReader(store)
        self._work = SignalWork(store, topology, settings.ranking, self._texts)
        self._encodes = bool(settings.ranking.encoder)
        self._effects = Effects(self.counts, self._texts.domain_of)
        self._effects.clock_ms = self.clock_ms
        self._hop: Hop[ClosedPage] = Hop(str(task), topology.queries)
        self._sessions: dict[_Name, Session] = {}
        self._timers: list[tuple[int, _Name]] = []
        self._timer_ms: dict[_Name, int] = {}
        self._changed: set[_Name] = set()
        self._stored: set[_Name] = set()
        for stored in map(STORED_SESSION.decode, residents):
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
        self._work.refresh()
        for envelope in envelopes:
            if not self._awaits_join and (
                envelope.source.startswith("join/") or (envelope.mark and envelope.mark.joins)
            ):
                self._expect_sources(True)
            room_ms = watermark.room(envelope.source)
            for routed in self._state.inbox.fresh(envelope):
                # Moving the clock record by record makes the result the same for any size of slice.
                if routed.clock_ms > watermark.clock_ms and room_ms > watermark.clock_ms:
                    watermark.clock_ms = min(routed.clock_ms, room_ms)
                    self._run_timers()
                try:
                    self._apply(routed)
                except Exception as error:
                    self._reject(reject(self._fault(error), routed.raw, routed.source, self.clock_ms, routed.app))
            if envelope.mark:
                close = watermark.update(envelope.source, envelope.mark, self._idle_after_ms)
                self._run_timers()
                if close:
                    self._close_through(close.through_ms)
        self._send_signals()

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
        return Changes(pack(self._state), self._status(), residents)

    def _take_envelopes(self, broadcast: bool) -> list[tuple[str, int, Envelope[Any]]]:
        return self._hop.take("queries", Mark(self.clock_ms, close=self._watermark.closed), broadcast)

    def _expect_sources(self, awaits_join: bool) -> None:
        """The join stage costs a little delay, so it is waited for only once there are records that need it."""
        self._awaits_join = awaits_join
        joins = self._topology.join_tasks() if awaits_join else []
        self._watermark.expect([str(source) for source in (*self._topology.route_tasks(), *joins)])

    def _apply(self, routed: Routed) -> None:
        name, event = (routed.app, routed.session), routed.event
        session = self._sessions.get(name)
        if isinstance(event, Revision):
            session = self._sessions[name] = session or Session(self._rules, SessionState(*name, routed.user))
            session.revise(event, self._effects)
            self._changed.add(name)
            self._schedule(name, session)
            return
        if session is not None and session.absorb_repeat(event, self._effects):
            self._duplicate(routed.source)
            self._changed.add(name)
            return
        check_not_late(event.time_ms, self._watermark.clock_ms, self._rules.late_after_ms)
        if session is None:
            session = self._sessions[name] = Session(self._rules, SessionState(*name))
        elif len(session.timeline) >= self._rules.max_session_events and not isinstance(event, End):
            raise BadRecordError(f"`session` has {len(session.timeline):,} events open, the limit", "too_large")
        self.counts[_COUNT_NAMES[type(event)]] += 1
        session.state.user = routed.user or session.state.user
        in_order = event.time_ms > session.timeline.latest_ms
        session.add(event, self._effects)
        if self._encodes:
            self._work.encode(session)
        self._changed.add(name)
        # A joined click in time order can only put closing off.
        if not (in_order and isinstance(event, Click) and not session.timeline.waiting):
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
                self._send_pages()
            self._schedule(name, session)

    def _close_through(self, time_ms: int) -> None:
        still_open = [(session.due_ms(), name) for name, session in self._sessions.items() if session.is_open()]
        for _, name in sorted(still_open):
            self._sessions[name].close_through(time_ms, self._effects)
            self._changed.add(name)
            self._send_pages()

    def _forget(self, name: _Name) -> None:
        del self._sessions[name]
        if name in self._stored:
            self._changed.add(name)
        else:
            self._changed.discard(name)

    def _send_pages(self) -> None:
        clock_ms, state = max(self.clock_ms, 0), self._state
        for page in self._effects.pages:
            if page.clicks:
                self.counts["feedback_sessions"] += 1
                self._records.append(feedback_session(page, clock_ms))
            partition = self._topology.query_partition(page.app, page.impression.query)
            self._hop.add(partition, ClosedPage(state.pages_sent, clock_ms, page))
            state.pages_sent += 1
        self._effects.pages.clear()

    def _send_signals(self) -> None:
        self._work.boost(self._effects.signals)
        self._records += self._effects.signals
        self._effects.signals.clear()
