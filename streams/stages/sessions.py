"""The sessions stage: joins clicks to impressions, keeps the counters, and sends impressions on as they close."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from msgspec import json

from models.events import NEVER, NO_TIME, Click, Conversion, Dwell, End, Erased, Event, Impression, Revision
from models.impressions import ClosedImpression, RankerUse, feedback_session
from models.records import Source
from models.sessions.key_state import Effects, SessionHeader, SessionKeyState
from models.sessions.traffic import FirstClickSampler
from models.watermarks import EndOfInput, Watermark
from streams.errors import BadRecordError
from streams.formats.validate import check_not_late
from streams.stages.base import InnerStage, TaskContext
from streams.stages.encodings import SessionEncoder
from streams.stages.signals import BoostReader
from streams.stages.texts import TextReader
from streams.state.commands import Command, Forget
from streams.state.messages import (
    Addressed,
    Envelope,
    RepartitionWriter,
    RoutedEvent,
    RoutedFirstClick,
    RoutedImpression,
    RoutedTraffic,
    ToQueries,
)
from streams.state.migrations import FORMAT_VERSION
from streams.state.schema import SESSION_CODEC, SessionsCheckpoint, pack, session_key
from streams.state.store import Changes, CountersWrite

_COUNT_NAMES: Final = {
    Impression: "impressions",
    Click: "clicks",
    Dwell: "dwells",
    Conversion: "conversions",
    End: "ends",
}
# Settling a session costs as much as it is long. A longer one than this is settled once an envelope, not once an event.
_SHORT_SESSION_EVENTS: Final = 32
# A commit is asked for once the sessions that have changed are this large, each counted with some overhead.
_COMMIT_BYTES: Final = 8_000_000
_SESSION_OVERHEAD_BYTES: Final = 2000

_Name = tuple[str, str]
"""An app and a session id."""


class SessionsStage(InnerStage[RoutedEvent, SessionsCheckpoint]):
    """What it sends to the queries stage depends only on the envelopes it has read, so a second reading repeats it."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, SessionsCheckpoint)
        topology = self._topology
        self._rules = self._settings.session
        self._traffic = self._checkpoint.traffic
        self._first_clicks = FirstClickSampler(topology.sessions)
        self._texts = TextReader(self._store)
        self._boosts = BoostReader(self._store, topology, self._settings.ranking)
        self._encoder = SessionEncoder(self._store, self._settings.ranking.encoder, self._texts)
        self._to_queries = RepartitionWriter[ToQueries](self._name, "queries", topology.queries)
        self._effects = Effects(self.counts, self._texts.domain_of, self._ranker_use)
        self._effects.clock_ms = self.clock_ms
        self._expect_sources(any(watermark.joins for watermark in self._watermarks.sources.values()))
        self._sessions: dict[_Name, SessionKeyState] = {}
        self._timers: list[tuple[int, _Name]] = []
        self._timer_ms: dict[_Name, int] = {}
        self._unsettled: dict[_Name, bool] = {}
        """Long sessions that this envelope has changed, and whether it brought them an event out of order."""
        self._unsignalled: dict[_Name, SessionKeyState] = {}
        self._unsignalled_bytes = 0
        self._uncommitted: set[_Name] = set()
        self._stored: set[_Name] = set()
        for stored in map(SESSION_CODEC.decode, self._store.open_state(self._name)):
            name = stored.header.app, stored.header.id
            self._sessions[name] = session = SessionKeyState(self._rules, stored.header, stored.events)
            self._stored.add(name)
            self._list_app(name[0])
            self._schedule(name, session)
        if self.status.format < FORMAT_VERSION:
            self._uncommitted |= self._stored

    @property
    def first_orphans(self) -> dict[str, Click]:
        """An example of each cause, since the task was loaded."""
        return self._effects.first_orphans

    def session(self, app: str, session_id: str) -> SessionKeyState | None:
        return self._sessions.get((app, session_id))

    def process(self, envelopes: Iterable[Envelope[RoutedEvent]]) -> Iterator[None]:
        watermarks = self._watermarks
        self._texts.refresh()
        for envelope in envelopes:
            # The last owner may have stopped in the middle of closing sessions.
            yield from self._close_due()
            uses_join = envelope.source.startswith("join/") or (envelope.watermark and envelope.watermark.joins)
            if uses_join and not self._awaits_join:
                self._expect_sources(True)
            room_ms = watermarks.room(envelope.source)
            for routed in self._unseen(envelope):
                # Moving the clock record by record makes the result the same for any size of batch.
                if (clock_ms := routed.clock_ms if routed.clock_ms < room_ms else room_ms) > watermarks.clock_ms:
                    watermarks.clock_ms = clock_ms
                    yield from self._close_due()
                if self._unsignalled_bytes > _COMMIT_BYTES:
                    self._send_signals()
                    yield
                try:
                    self._take(routed)
                except Exception as error:
                    self.set_aside(envelope.source, routed, error)
            self._settle_all()
            self._checkpoint.is_closing |= self._update_clock(envelope)
            yield from self._close_due()
        self._send_signals()

    def refresh(self) -> None:
        self._boosts.refresh()
        self._encoder.refresh()

    def take_changes(self) -> Changes:
        changes = Changes(b"", self._packed_status())
        # Every change renews the counters' life, and a session changes at least when it times out.
        keep_ms = self._rules.session_timeout_ms + self._rules.late_after_ms
        for name in self._uncommitted:
            if session := self._sessions.get(name):
                header = session.header
                changes.open_state[session_key(*name)] = pack(session.snapshot())
                self._stored.add(name)
                if header.counters:
                    changes.counters.append(CountersWrite(*name, header.version, header.counters, keep_ms))
            else:
                changes.open_state[session_key(*name)] = None
                changes.counters.append(CountersWrite(*name, 0, None, 0))
                self._stored.discard(name)
        self._uncommitted.clear()
        erased = self._checkpoint.erased
        self._checkpoint.erased = {key: times for key, times in erased.items() if times[1] > self.clock_ms}
        changes.checkpoint = pack(self._checkpoint)
        return changes

    # Taking events

    def _take(self, routed: RoutedEvent) -> None:
        event = routed.event
        if (self._commands.forgotten or self._checkpoint.erased or type(event) is Erased) and self._is_erased(routed):
            if type(event) is not Revision:
                self._count_skipped("(forgotten)")
        elif type(event) is Revision:
            self._revise(routed, event)
        elif type(event) is not Erased:
            self._add(routed, event)

    def _add(self, routed: RoutedEvent, event: Event) -> None:
        name = routed.app, routed.session
        clock_ms = self._watermarks.clock_ms
        session = self._sessions.get(name)
        kind = type(event)
        in_order = session is None or event.time_ms > session.timeline.latest_ms
        if session and (not in_order or session.header.closed_events) and session.absorb_repeat(event):
            self._count_duplicate(routed.source)
            self._note_event(name, session, routed)
            return
        if event.time_ms < clock_ms - self._rules.late_after_ms:
            if kind is Click:
                sender = routed.source.client or routed.user or routed.session
                self._traffic.count_rejected_click(routed.app, sender, clock_ms)
            check_not_late(event.time_ms, clock_ms, self._rules.late_after_ms)
        if session and kind is not End:
            self._check_room(session)
        session = session or self._open(routed, event.time_ms)
        self.counts[_COUNT_NAMES[kind]] += 1
        session.add(event, self._effects)
        if session.header.counts_as_traffic:
            self._traffic.count(session, event, clock_ms)
        self._note_event(name, session, routed)

    def _revise(self, routed: RoutedEvent, revision: Revision) -> None:
        name = routed.app, routed.session
        shown_ms = min((shown.time_ms for shown in revision.impressions), default=self.clock_ms)
        session = self._sessions.get(name) or self._open(routed, shown_ms)
        if revision.impressions and session.is_full():
            # The join stage has counted the record behind this revision as merged.
            self.counts["merged"] -= 1
            self._check_room(session)
        removed, added = session.revise(revision, self.clock_ms)
        self.counts["impressions"] += len(added) - len(removed)
        self.counts["merged"] -= len(added) - len(removed)
        if session.header.counts_as_traffic:
            self._traffic.recount_searches(routed.app, removed, added)
        self._note_event(name, session, routed)

    def _check_room(self, session: SessionKeyState) -> None:
        if session.is_full():
            held = f"{session.timeline.length:,} events open, of {session.timeline.size:,} bytes"
            raise BadRecordError(f"`session` has {held}, which is the limit", "too_large")

    def _open(self, routed: RoutedEvent, time_ms: int) -> SessionKeyState:
        header = SessionHeader(routed.app, routed.session, routed.user)
        header.counts_as_traffic = self._traffic.admits(routed.source.client or routed.user, time_ms)
        session = self._sessions[routed.app, routed.session] = SessionKeyState(self._rules, header)
        if routed.app not in self.status.apps:
            self._list_app(routed.app)
        return session

    def _note_event(self, name: _Name, session: SessionKeyState, routed: RoutedEvent) -> None:
        header = session.header
        if routed.user and routed.user != header.user:
            session.name_user(routed.user, is_latest=type(routed.event) is not Revision)
        header.client = routed.source.client or header.client
        header.log = routed.source.log
        self._note_change(name, session)
        if session.timeline.length <= _SHORT_SESSION_EVENTS:
            self._settle(name, session)
        else:
            self._unsettled[name] = self._unsettled.get(name) or session.timeline.is_stale

    def _note_change(self, name: _Name, session: SessionKeyState) -> None:
        if name not in self._unsignalled:
            self._unsignalled[name] = session
            self._unsignalled_bytes += session.timeline.size + _SESSION_OVERHEAD_BYTES
            self._uncommitted.add(name)

    def _settle(self, name: _Name, session: SessionKeyState) -> None:
        """Does all that follows from a session's new events, but for its signal."""
        timeline = session.timeline
        if timeline.is_stale:
            session.lay_out()
        if session.header.counts_as_traffic:
            if timeline.has_strays:
                self._traffic.recount_strays(session, timeline.strays())
            if shown := session.take_first_click():
                self._send_first_click(session, shown.query)
        self._schedule(name, session)

    def _settle_all(self) -> None:
        for name in self._unsettled:
            self._settle(name, self._sessions[name])
        self._unsettled.clear()

    # Closing sessions

    def _schedule(self, name: _Name, session: SessionKeyState) -> None:
        """A timer that has become too early is left to fire, which is cheaper than moving it at every event."""
        due_ms = session.due_ms()
        if due_ms < self._timer_ms.get(name, NEVER):
            self._timer_ms[name] = due_ms
            heapq.heappush(self._timers, (due_ms, name))

    def _close_due(self) -> Iterator[None]:
        timers = self._timers
        clock_ms = self._effects.clock_ms = self._watermarks.clock_ms
        if self._traffic.due_ms <= clock_ms:
            self._send_traffic(clock_ms)
        while timers and timers[0][0] <= clock_ms:
            due_ms, name = heapq.heappop(timers)
            if self._timer_ms.get(name) == due_ms:
                del self._timer_ms[name]
                self._on_timer(name, due_ms)
                if self._unsignalled_bytes > _COMMIT_BYTES:
                    self._send_signals()
                    yield
        if self._checkpoint.is_closing:
            yield from self._close_log()

    def _on_timer(self, name: _Name, due_ms: int) -> None:
        if self._unsettled.get(name):
            return  # Settling will set its timer again.
        session = self._sessions[name]
        session.lay_out()
        if session.due_ms() <= due_ms:
            if not session.is_open():
                self._send_signal(self._unsignalled.pop(name, session))
                self._drop(name)
                return
            self._close(name, session, due_ms)
        if name in self._sessions:
            self._schedule(name, session)

    def _close_log(self) -> Iterator[None]:
        end = self._watermarks.end
        of_log = (pair for pair in self._sessions.items() if not end.log or pair[1].header.log == end.log)
        for due_ms, name in sorted((session.due_ms(), name) for name, session in of_log if session.is_open()):
            if session := self._sessions.get(name):
                self._close(name, session, due_ms, end.through_ms)
            if self._unsignalled_bytes > _COMMIT_BYTES:
                self._send_signals()
                yield
        self._checkpoint.is_closing = False

    def _close(self, name: _Name, session: SessionKeyState, due_ms: int, log_end_ms: int | None = None) -> None:
        self._note_change(name, session)
        try:
            session.lay_out()
            self._encoder.encode(session)
            if log_end_ms is None:
                session.close_due(due_ms, self._effects)
            else:
                session.close_through(log_end_ms, self._effects)
        except Exception as error:
            # No one record is to blame, and the session would fail again, so all of it is set aside.
            quoted = json.encode({"session": name[1], "events": session.timeline.events()})
            self.reject(error, quoted, Source(topic=self._name), name[0])
            self._drop(name)
        self._send_closed(due_ms)

    def _drop(self, name: _Name) -> None:
        for held in (self._sessions, self._timer_ms, self._unsettled, self._unsignalled):
            held.pop(name, None)
        if name in self._stored:
            self._uncommitted.add(name)
        else:
            self._uncommitted.discard(name)

    def _ranker_use(self, closed: ClosedImpression) -> RankerUse:
        time_ms = min(closed.impression.time_ms, self.clock_ms if self.clock_ms > 0 else NEVER)
        every_ms = self._settings.ranking.example_every_ms
        return self._checkpoint.sampler.choose(closed, time_ms, every_ms, self._topology.sessions)

    # Sending

    def _send_closed(self, due_ms: int) -> None:
        clock_ms = max(self._watermarks.clock_ms, 0)
        for closed in self._effects.closed:
            if closed.clicks:
                self.counts["feedback_sessions"] += 1
                self._records.append(feedback_session(closed, clock_ms))
            partition = self._topology.query_partition(closed.app, closed.impression.query)
            self._to_queries.add(partition, RoutedImpression(self._next_seq(), clock_ms, closed, due_ms))
        self._effects.closed.clear()

    def _send_first_click(self, session: SessionKeyState, query: str) -> None:
        # The number is spent whether or not the click is sent, because the sampler's memory is not stored.
        seq = self._next_seq()
        if click := self._first_clicks.sample(session, self.clock_ms):
            app = session.header.app
            routed = RoutedFirstClick(seq, self.clock_ms, app, query, click)
            self._to_queries.add(self._topology.query_partition(app, query), routed)

    def _send_traffic(self, clock_ms: int) -> None:
        for traffic in self._traffic.finished(clock_ms):
            routed = RoutedTraffic(self._next_seq(), clock_ms, traffic)
            for partition in range(self._topology.queries):
                self._to_queries.add(partition, routed)

    def _send_signals(self) -> None:
        """One for each session whose counters have changed in this batch."""
        for session in self._unsignalled.values():
            self._send_signal(session)
        self._unsignalled.clear()
        self._unsignalled_bytes = 0

    def _send_signal(self, session: SessionKeyState) -> None:
        session.lay_out()
        session.update_counters(self._texts.domain_of)
        self._encoder.encode(session)
        if signal := session.take_signal(self._watermarks.clock_ms):
            self._boosts.add_to(signal)
            self._records.append(signal)

    def _take_envelopes(self, broadcast: bool) -> list[Addressed[Any]]:
        end = EndOfInput() if self._checkpoint.is_closing else self._watermarks.end
        return self._to_queries.take(Watermark(self.clock_ms, end=end), broadcast)

    def _expect_sources(self, awaits_join: bool) -> None:
        """The join stage costs a little delay, so it is waited for only once there are records that need it."""
        self._awaits_join = awaits_join
        joins = self._topology.join_tasks() if awaits_join else []
        self._watermarks.expect([str(source) for source in (*self._topology.route_tasks(), *joins)])

    # Erasing

    def _apply(self, commands: Sequence[Command]) -> None:
        if not any(isinstance(command, Forget) for command in commands):
            return
        for name, session in list(self._sessions.items()):
            events = session.timeline.events()
            first_ms = min((event.time_ms for event in events), default=0)
            people = (self._commands.forgets_person(*name, user, first_ms) for user in session.header.users())
            if through_ms := max(people):
                self._erase(name, max(session.timeline.latest_ms, self.clock_ms), through_ms)
            elif self._blank_queries(name[0], events):
                session.header.encodings = None
                self._uncommitted.add(name)

    def _is_erased(self, routed: RoutedEvent) -> bool:
        """Whether this event belongs to a session that is forgotten. Its other events may not name the user."""
        name = routed.app, routed.session
        event = routed.event
        if isinstance(event, Erased):
            self._erase(name, event.time_ms, event.through_ms)
            return True
        events: Sequence[Event] = event.impressions if isinstance(event, Revision) else [event]
        time_ms = min((one.time_ms for one in events), default=NEVER)
        if time_ms > self._commands.forgotten_through_ms and not self._checkpoint.erased:
            return False
        if through_ms := self._commands.forgets_person(*name, routed.user, time_ms):
            self._erase(name, time_ms, through_ms)
        self._blank_queries(routed.app, events)
        return time_ms <= self._checkpoint.erased.get(session_key(*name), (NO_TIME, 0))[0]

    def _erase(self, name: _Name, time_ms: int, through_ms: int) -> None:
        until_ms = time_ms + self._rules.session_timeout_ms + self._rules.late_after_ms
        self._checkpoint.erased[session_key(*name)] = through_ms, until_ms
        if session := self._sessions.get(name):
            self._traffic.leave_out(session)
            self._drop(name)

    def _blank_queries(self, app: str, events: Sequence[Event]) -> bool:
        impressions = (event for event in events if isinstance(event, Impression))
        forgotten = [shown for shown in impressions if self._commands.forgets("query", app, shown.query, shown.time_ms)]
        for shown in forgotten:
            shown.query = ""
        return bool(forgotten)
