"""The sessions stage: joins clicks to impressions, keeps the counters, and sends impressions on as they close."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final

from msgspec import json

from models.events import (
    COUNT_NAMES,
    NEVER,
    NO_TIME,
    Click,
    End,
    Erased,
    Event,
    Impression,
    Revision,
    identity,
)
from models.impressions import ClosedImpression, RankerUse, Timing, feedback_session
from models.keys import fingerprint
from models.options import DAY, MINUTE
from models.records import Source
from models.sessions.closed import decode_timeline
from models.sessions.key_state import Effects, SessionHeader, SessionKeyState
from models.sessions.lateness import STALL_MS, AppProgress
from models.sessions.table import SessionName, SessionTable
from models.sessions.traffic import FirstClickSampler, Traffic
from models.watermarks import EndOfInput, Watermark
from streams.errors import BadRecordError
from streams.formats.validate import check_not_late
from streams.stages.base import InnerStage, Output, TaskContext
from streams.stages.encodings import SessionEncoder
from streams.stages.seen import SeenEvents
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
    RoutedOutcome,
    RoutedTraffic,
    ToQueries,
)
from streams.state.migrations import VERSION_1_MEMORY_MS, closed_events
from streams.state.schema import SESSION_CODEC, SessionsCheckpoint, pack, read_status, session_key, status_address
from streams.state.store import Changes, CountersWrite

# Settling a session costs as much as it is long. A longer one than this is settled once an envelope, not once an event.
_SHORT_SESSION_EVENTS: Final = 32
# A commit is asked for once the sessions that have changed are this large, each counted with some overhead.
_COMMIT_BYTES: Final = 8_000_000
_SESSION_OVERHEAD_BYTES: Final = 2000
# At the end of a log, the timelines of any more sessions than this would only be made to be evicted.
_LAST_TIMELINES: Final = 2000
_DOWNTIME_MS: Final = 5 * MINUTE

# Names of apps are users' text, so a task keeps the progress of only this many.
_MOST_APPS: Final = 1000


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
        self._encodes = bool(self._settings.ranking.encoder)
        self._to_queries = RepartitionWriter[ToQueries](self._name, "queries", topology.queries)
        self._effects = Effects(self.tally, self._texts.domains_of, self._ranker_use)
        self._effects.clock_ms = self.clock_ms
        self._expect_sources(any(watermark.joins for watermark in self._watermarks.sources.values()))
        self._apps = self._checkpoint.apps
        self._table = SessionTable(self._rules, self._apps)
        self._table.downtime = self._checkpoint.downtime
        self._sessions = self._table.sessions
        # A replay takes older events than a server does, and both may use one store.
        retention_ms = self._settings.retention.query_retention_ms * topology.is_embedded()
        self._memory_ms = max(self._rules.late_after_ms, retention_ms)
        self._seen = SeenEvents(self._name, self._store, self._memory_ms + DAY)
        self._punctual_ms = self._rules.punctual_ms
        self._keep_closed_ms = self._rules.keep_closed_ms
        self._wall_ms = self._watermarks.wall_ms()
        self._was_down = False
        self.on_search: Callable[[ClosedImpression], None] | None = None
        """Hears of each new impression, as `SessionKeyState.as_requested` gives it."""
        self.has_sent_impressions = False
        """Since its output was last taken."""
        self._unsettled: dict[SessionName, bool] = {}
        """Long sessions that this envelope has changed, and whether it brought them an event out of order."""
        self._unsignalled: dict[SessionName, SessionKeyState] = {}
        self._unsignalled_bytes = 0
        # The embedded pipeline has no outbox to keep small, and only passes the output on.
        self._commit_bytes = _COMMIT_BYTES * (8 if topology.is_embedded() else 1)
        self._uncommitted: set[SessionName] = set()
        stored = list(self._store.open_state(self._name))
        decoded = map(SESSION_CODEC.decode, stored)
        self._table.restore([SessionKeyState(self._rules, one.header, one.events) for one in decoded], self.clock_ms)
        self._stored = set(self._sessions)
        for session in self._sessions.values():
            self._effects.timelines.count(session.header)
        if context.checkpoint and self.status.format == 1:
            self._upgrade(stored)

    def session(self, app: str, session_id: str) -> SessionKeyState | None:
        return self._sessions.get((app, session_id))

    def process(self, envelopes: Iterable[Envelope[RoutedEvent]]) -> Iterator[None]:
        watermarks = self._watermarks
        forgotten = self._commands.forgotten
        for envelope in envelopes:
            # The items topic sends only watermarks, and the clock waits for those, so that the catalogue is in.
            if not envelope.records:
                self._texts.refresh()
            # The last owner may have stopped in the middle of closing sessions.
            yield from self._close_due()
            uses_join = envelope.source.startswith("join/") or (envelope.watermark and envelope.watermark.joins)
            if uses_join and not self._awaits_join:
                self._expect_sources(True)
            self._note_wall(envelope)
            room_ms = watermarks.room(envelope.source)
            for routed in self._unseen(envelope):
                # Moving the clock record by record makes the result the same for any size of batch.
                if (clock_ms := routed.clock_ms if routed.clock_ms < room_ms else room_ms) > watermarks.clock_ms:
                    watermarks.clock_ms = clock_ms
                    yield from self._close_due()
                if self._unsignalled_bytes > self._commit_bytes:
                    yield
                try:
                    event = routed.event
                    if forgotten or self._checkpoint.erased or type(event) is Revision or type(event) is Erased:
                        self._take_with_care(routed)
                    else:
                        self._add(routed, event)
                except Exception as error:
                    self.set_aside(envelope.source, routed, error)
            self._settle_all()
            self._checkpoint.is_closing |= self._update_clock(envelope)
            yield from self._close_due()
            yield from self._close_overflow()

    def take_output(self, broadcast: bool = False) -> Output:
        self._send_signals()
        return super().take_output(broadcast)

    def app_clocks(self) -> dict[str, int]:
        """The apps whose own time is behind the clock, and how far each has got."""
        times_ms = {name: app.now_ms(self._wall_ms) for name, app in self._apps.items() if app.clock.time_ms > 0}
        return {name: time_ms for name, time_ms in times_ms.items() if time_ms < self.clock_ms - DAY}

    def refresh(self) -> None:
        self._texts.refresh()
        self._boosts.refresh()
        self._encoder.refresh()

    def take_changes(self) -> Changes:
        late_after_ms = self._rules.late_after_ms
        self.status.oldest_ms = {
            name: app.oldest_ms(late_after_ms) for name, app in self._apps.items() if name in self.status.apps
        }
        changes = Changes(b"", self._packed_status(), owned=self._seen.take_writes())
        # Every change renews the counters' life, and a session changes at least when it times out.
        keep_ms = self._rules.session_timeout_ms + self._keep_closed_ms
        self._uncommitted |= self._effects.timelines.evicted & self._stored
        self._effects.timelines.evicted.clear()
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

    def _take_with_care(self, routed: RoutedEvent) -> None:
        """Takes what may be a revision, or may have been forgotten."""
        event = routed.event
        if self._is_erased(routed):
            if type(event) is not Revision:
                self._count_skipped(routed.app, "(forgotten)", routed.source)
        elif type(event) is Revision:
            self._revise(routed, event)
        elif type(event) is not Erased:
            self._add(routed, event)

    def _add(self, routed: RoutedEvent, event: Event) -> None:
        name = routed.app, routed.session
        clock_ms = self._watermarks.clock_ms
        time_ms = event.time_ms
        kind = type(event)
        session = self._sessions.get(name)
        app = self._apps.get(routed.app) or self._new_app(routed.app)
        mark = fingerprint(identity(event))
        is_open = session and time_ms <= session.timeline.latest_ms and session.absorb_repeat(event)
        if is_open or self._has_gone(name, session, app, mark, time_ms):
            self._count_duplicate(routed.app, routed.source)
            if session:
                self._note_event(name, session, routed)
            return
        if session and kind is not End and session.is_full():
            self._make_room(name, session)
        session = session or self._open(routed, app, time_ms)
        self.tally.count(routed.app, COUNT_NAMES[kind])
        self._note_new(routed, session, app, event, mark)
        session.add(event, self._effects)
        if session.header.counts_as_traffic:
            self._traffic.count(session, event, clock_ms)
        self._note_event(name, session, routed)
        if self.on_search and type(event) is Impression:
            self.on_search(self._as_requested(session, event))

    def _revise(self, routed: RoutedEvent, revision: Revision) -> None:
        name = routed.app, routed.session
        app = self._apps.get(routed.app) or self._new_app(routed.app)
        session = self._sessions.get(name)
        shown_ms = min((shown.time_ms for shown in revision.impressions), default=self.clock_ms)
        try:
            check_not_late(shown_ms, app.oldest_ms(self._rules.late_after_ms))
            if session and revision.impressions and session.is_full():
                self._make_room(name, session)
        except BadRecordError:
            # The join stage has counted the record behind this revision as merged.
            self.tally.count(routed.app, "merged", -1)
            raise
        session = session or self._open(routed, app, shown_ms)

        def is_new(shown: Impression) -> bool:
            mark = fingerprint(identity(shown))
            if self._has_gone(name, session, app, mark, shown.time_ms):
                return False
            self._note_new(routed, session, app, shown, mark)
            return True

        removed, added = session.revise(revision, is_new)
        self.tally.count(routed.app, "impressions", len(added) - len(removed))
        self.tally.count(routed.app, "merged", len(removed) - len(added))
        if session.header.counts_as_traffic:
            self._traffic.recount_searches(routed.app, removed, added)
        self._note_event(name, session, routed)
        if self.on_search:
            for shown in added:
                self.on_search(self._as_requested(session, shown))

    def _as_requested(self, session: SessionKeyState, shown: Impression) -> ClosedImpression:
        session.lay_out()
        if self._encodes:
            self._encoder.encode(session)
        return session.as_requested(shown, self._texts.domains_of)

    def _has_gone(
        self, name: SessionName, session: SessionKeyState | None, app: AppProgress, mark: int, time_ms: int
    ) -> bool:
        """Whether an event that is not open was taken before. It raises if the event is too late to tell."""
        # A session that had taken a recent event would still be here.
        is_recent = time_ms >= self._watermarks.clock_ms - self._keep_closed_ms
        if is_recent and (session is None or time_ms > session.header.closed_ms):
            return False
        app.forget(self._wall_ms, self._memory_ms)
        check_not_late(time_ms, app.oldest_ms(self._rules.late_after_ms))
        return self._seen.has(name[0], mark ^ fingerprint(name[1]), time_ms)

    def _note_new(
        self, routed: RoutedEvent, session: SessionKeyState, app: AppProgress, event: Event, mark: int
    ) -> None:
        """Remembers an event. If it is late, its session waits until it has been quiet for long enough since now."""
        clock_ms = self._watermarks.clock_ms
        time_ms = event.time_ms
        self._seen.add(routed.app, mark ^ session.id_hash, time_ms)
        # In a backlog one partition runs ahead of the clock, and its events are late by that partition's own time.
        arrived_ms = routed.clock_ms if routed.clock_ms > clock_ms else clock_ms
        late_by_ms = arrived_ms - time_ms if time_ms < arrived_ms - self._punctual_ms else 0
        app.note_arrival(session, event, late_by_ms > 0, clock_ms)
        if late_by_ms or app.uploads.late:
            quiet_ms = self._rules.session_timeout_ms + 2 * self._punctual_ms
            next_upload_ms = min(app.uploads.note(late_by_ms, arrived_ms), self._rules.max_hold_ms)
            if late_by_ms or next_upload_ms > quiet_ms:
                self._table.hold((routed.app, routed.session), session, arrived_ms + max(quiet_ms, next_upload_ms))

    def _make_room(self, name: SessionName, session: SessionKeyState) -> None:
        """An id in endless use stays held while its events stay late, so its old windows close by its own times."""
        timeline = session.timeline
        through_ms = min(timeline.latest_ms - self._rules.session_timeout_ms, self.clock_ms)
        if timeline.windows and timeline.windows[0].closes_ms <= through_ms:
            self._close(name, session, through_ms)
        if session.is_full():
            held = f"{timeline.length:,} events open, of {timeline.size:,} bytes"
            raise BadRecordError(f"`session` has {held}, which is the limit", "too_large")

    def _open(self, routed: RoutedEvent, app: AppProgress, time_ms: int) -> SessionKeyState:
        clock_ms = max(self._watermarks.clock_ms, routed.clock_ms)
        client = routed.source.client
        header = SessionHeader(routed.app, routed.session, routed.user)
        header.counts_as_traffic = self._traffic.admits(client or routed.user, time_ms)
        app.note_session(time_ms, client or routed.session, clock_ms, self._wall_ms, self._memory_ms)
        session = self._sessions[routed.app, routed.session] = SessionKeyState(self._rules, header)
        return session

    def _new_app(self, name: str) -> AppProgress:
        if len(self._apps) >= _MOST_APPS:
            del self._apps[min(self._apps, key=lambda app: self._apps[app].heard_ms)]
        self._list_app(name)
        return self._apps.setdefault(name, AppProgress())

    def _note_event(self, name: SessionName, session: SessionKeyState, routed: RoutedEvent) -> None:
        header = session.header
        if routed.user and routed.user != header.user:
            session.name_user(routed.user, is_latest=type(routed.event) is not Revision)
        header.client = routed.source.client or header.client
        header.log = routed.source.log
        if name not in self._unsignalled:
            self._unsignalled[name] = session
            self._unsignalled_bytes += session.timeline.size + _SESSION_OVERHEAD_BYTES
            self._uncommitted.add(name)
        if session.timeline.length <= _SHORT_SESSION_EVENTS:
            self._settle(name, session, type(routed.event))
        else:
            self._unsettled[name] = self._unsettled.get(name) or session.timeline.is_stale

    def _settle(self, name: SessionName, session: SessionKeyState, kind: type | None = None) -> None:
        """Does all that follows from a session's new events, but for its signal. `kind` is given for just one."""
        timeline = session.timeline
        is_plain = not (timeline.is_stale or timeline.waiting or timeline.has_strays)
        if timeline.is_stale:
            session.lay_out()
        header = session.header
        is_live = header.counts_as_traffic and header.timing is not Timing.LATE
        if header.counted_strays_ms or (is_live and timeline.has_strays):
            self._traffic.recount_strays(session, timeline.strays(), self._watermarks.clock_ms)
        if is_live and not (is_plain and kind is Impression) and (shown := session.take_first_click()):
            self._send_first_click(session, shown.query)
        # A click that joins an impression in time order can only put closing off.
        if not (is_plain and kind is Click):
            self._table.schedule(name, session)

    def _settle_all(self) -> None:
        for name in self._unsettled:
            self._settle(name, self._sessions[name])
        self._unsettled.clear()

    # Closing sessions

    def _note_wall(self, envelope: Envelope[RoutedEvent]) -> None:
        if watermark := envelope.watermark:
            # Idle sources report every few seconds, so a longer silence means that goalstream itself was not running.
            self._was_down |= bool(self._wall_ms and watermark.heard_ms > self._wall_ms + _DOWNTIME_MS)
            self._wall_ms = max(self._wall_ms, watermark.heard_ms, watermark.idle_as_of_ms)

    def _close_due(self) -> Iterator[None]:
        table = self._table
        clock_ms = self._watermarks.clock_ms
        if self._was_down and clock_ms > self._effects.clock_ms:
            self._allow_for_downtime(self._effects.clock_ms, clock_ms)
        self._effects.clock_ms = clock_ms
        if self._traffic.due_ms <= clock_ms:
            self._send_traffic(self._traffic.finished(clock_ms))
        if self._checkpoint.review_ms <= clock_ms or self._checkpoint.is_closing:
            self._review_gaps(clock_ms)
        for name, session, due_ms in table.due(clock_ms, self._unsettled) if table.has_due(clock_ms) else ():
            if session.is_open():
                self._close(name, session, due_ms)
            else:
                self._expire(name, session)
            if self._unsignalled_bytes > self._commit_bytes:
                yield
        if self._checkpoint.is_closing:
            yield from self._close_log()

    def _allow_for_downtime(self, before_ms: int, clock_ms: int) -> None:
        """If live events make the clock leap after a downtime, producers have yet to send what they buffered."""
        self._was_down = False
        if clock_ms > before_ms + self._rules.impression_timeout_ms:
            until_ms = clock_ms + self._rules.session_timeout_ms
            self._table.downtime = self._checkpoint.downtime = before_ms + _DOWNTIME_MS, until_ms

    def _review_gaps(self, clock_ms: int) -> None:
        self._checkpoint.review_ms = clock_ms + STALL_MS
        for name, app in self._apps.items():
            for gap in app.clicks.gaps:
                if gap.filled_ms > gap.from_ms:
                    self._send_traffic([Traffic(name, clock_ms, refilled=(gap.from_ms, gap.filled_ms))])
            if app.clicks.gaps or app.searches.gaps:
                app.clicks.review(clock_ms, at_once=self._checkpoint.is_closing)
                app.searches.review(clock_ms, at_once=self._checkpoint.is_closing)
                self._table.wake(name)

    def _close_overflow(self) -> Iterator[None]:
        for name, session in self._table.overflow(self._watermarks.late_progress_ms()):
            self._close(name, session, session.due_ms(), log_end_ms=session.timeline.latest_ms)
            # The session is dropped only once its events are old enough for `SeenEvents` to catch their repeats.
            if name in self._sessions and session.header.closed_ms < self.clock_ms - self._keep_closed_ms:
                self._expire(name, session)
            if self._unsignalled_bytes > self._commit_bytes:
                yield

    def _close_log(self) -> Iterator[None]:
        end = self._watermarks.end
        of_log = (pair for pair in self._sessions.items() if not end.log or pair[1].header.log == end.log)
        still_open = sorted((session.due_ms(), name) for name, session in of_log if session.is_open())
        for number, (due_ms, name) in enumerate(still_open):
            if session := self._sessions.get(name):
                self._effects.timelines.evicts = len(still_open) - number <= _LAST_TIMELINES
                self._close(name, session, due_ms, end.through_ms)
                self._table.release(name)
            if self._unsignalled_bytes > self._commit_bytes:
                yield
        if not end.log:
            self._send_traffic(self._traffic.unfinished())
        self._checkpoint.is_closing = self._effects.timelines.evicts = False

    def _expire(self, name: SessionName, session: SessionKeyState) -> None:
        self._send_signal(session)
        self._drop(name)

    def _close(self, name: SessionName, session: SessionKeyState, due_ms: int, log_end_ms: int | None = None) -> None:
        self._uncommitted.add(name)
        self._unsignalled_bytes += session.timeline.size + _SESSION_OVERHEAD_BYTES
        try:
            session.lay_out()
            if self._encodes:
                self._encoder.encode(session)
            if log_end_ms is None:
                session.close_due(due_ms, self._effects)
            else:
                session.close_through(log_end_ms, self._effects)
            if session.header.owes_signal:
                self._unsignalled[name] = session
        except Exception as error:
            # No one record is to blame, and the session would fail again, so all of it is set aside.
            quoted = json.encode({"session": name[1], "events": session.timeline.events()})
            self.reject(error, quoted, Source(topic=self._name), name[0])
            self._drop(name)
        self._send_closed(due_ms)

    def _drop(self, name: SessionName) -> None:
        if session := self._sessions.get(name):
            self._effects.timelines.release(session.header)
            if session.is_open():
                session.count_as_erased(self.tally)
        self._table.drop(name)
        for held in (self._unsettled, self._unsignalled):
            held.pop(name, None)
        if name in self._stored:
            self._uncommitted.add(name)
        else:
            self._uncommitted.discard(name)

    def _ranker_use(self, closed: ClosedImpression) -> RankerUse:
        time_ms = closed.impression.time_ms
        if 0 < self._watermarks.clock_ms < time_ms:
            time_ms = self._watermarks.clock_ms
        if closed.is_behind and (app := self._apps.get(closed.app)):
            # The rate limit gets the later time, or it would wrongly refuse this late impression.
            time_ms = max(time_ms, app.clock.time_ms)
        every_ms = self._settings.ranking.example_every_ms
        return self._checkpoint.sampler.choose(closed, time_ms, every_ms, self._topology.sessions)

    # Sending

    def _send_closed(self, due_ms: int) -> None:
        clock_ms = max(self._watermarks.clock_ms, 0)
        for closed in self._effects.closed:
            if closed.timing is not Timing.MISSING_CLICKS and (app := self._apps.get(closed.app)):
                app.note_closed(bool(closed.clicks))
            if closed.clicks:
                self.counts["feedback_sessions"] += 1
                self._records.append(feedback_session(closed, clock_ms))
            partition = self._topology.query_partition(closed.app, closed.impression.query)
            self._to_queries.add(partition, RoutedImpression(self._next_seq(), clock_ms, closed, due_ms))
            self.has_sent_impressions = True
        self._effects.closed.clear()
        for outcome, who in self._effects.outcomes:
            time_ms = min(outcome.time_ms, clock_ms or NEVER)
            if self._checkpoint.sampler.admits(f"\n{outcome.app}", who, time_ms):
                partition = self._topology.summary_partition(outcome.app)
                self._to_queries.add(partition, RoutedOutcome(self._next_seq(), clock_ms, outcome))
        self._effects.outcomes.clear()

    def _send_first_click(self, session: SessionKeyState, query: str) -> None:
        # The number is spent whether or not the click is sent, because the sampler's memory is not stored.
        seq = self._next_seq()
        if click := self._first_clicks.sample(session, self._watermarks.clock_ms):
            app = session.header.app
            routed = RoutedFirstClick(seq, self.clock_ms, app, query, click)
            self._to_queries.add(self._topology.query_partition(app, query), routed)

    def _send_traffic(self, reports: Iterable[Traffic]) -> None:
        for traffic in reports:
            routed = RoutedTraffic(self._next_seq(), self.clock_ms, traffic)
            for partition in range(self._topology.queries):
                self._to_queries.add(partition, routed)

    def _send_signals(self) -> None:
        """One for each session whose counters have changed since the output was last taken."""
        for session in self._unsignalled.values():
            self._send_signal(session)
        self._unsignalled.clear()
        self._unsignalled_bytes = 0

    def _send_signal(self, session: SessionKeyState) -> None:
        if session.timeline.is_stale:
            session.lay_out()
        session.update_counters(self._texts.domains_of)
        if self._encodes:
            self._encoder.encode(session)
        if session.header.owes_signal and (signal := session.take_signal(self._watermarks.clock_ms)):
            self._boosts.add_to(signal, session.header.user)
            self._records.append(signal)

    def _take_envelopes(self, broadcast: bool) -> list[Addressed[Any]]:
        self.has_sent_impressions = False
        end = EndOfInput() if self._checkpoint.is_closing else self._watermarks.end
        return self._to_queries.take(Watermark(self.clock_ms, end=end), broadcast)

    def _expect_sources(self, awaits_join: bool) -> None:
        """The join stage costs a little delay, so it is waited for only once there are records that need it."""
        self._awaits_join = awaits_join
        joins = self._topology.join_tasks() if awaits_join else []
        self._watermarks.expect([str(source) for source in (*self._topology.route_tasks(), *joins)])

    def _upgrade(self, stored: list[bytes]) -> None:
        """Version 1 kept what it had seen in the sessions themselves, and had one clock for all apps."""
        statuses = self._store.fetch(list(map(status_address, self._topology.query_tasks())))
        listed = {app for raw in statuses for app in read_status(raw).apps}
        for name in sorted(listed | {app for app, _ in self._sessions}):
            self._new_app(name).remembered_from_ms = self.clock_ms - VERSION_1_MEMORY_MS
        for raw in stored:
            session = SESSION_CODEC.decode(raw)
            still_open = [(fingerprint(identity(event)), event.time_ms) for event in session.events]
            for mark, time_ms in still_open + closed_events(raw):
                self._seen.add(session.header.app, mark ^ fingerprint(session.header.id), time_ms)
        # Writing them all gives each its hash of counters.
        self._uncommitted |= self._stored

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
                continue
            closed = session.header.closed_timeline
            if closed and self._blank_queries(name[0], decode_timeline(closed).events):
                self._effects.timelines.release(session.header)
                self._uncommitted.add(name)
            if self._blank_queries(name[0], events):
                session.header.encodings = None
                self._uncommitted.add(name)

    def _is_erased(self, routed: RoutedEvent) -> bool:
        """Whether this event belongs to a session that is forgotten. Its other events may not name the user."""
        name = routed.app, routed.session
        event = routed.event
        if type(event) is Erased:
            self._erase(name, event.time_ms, event.through_ms)
            return True
        if type(event) is Revision:
            time_ms = min((shown.time_ms for shown in event.impressions), default=NEVER)
            self._apply_forgets(routed, event.impressions, time_ms)
        else:
            time_ms = event.time_ms
            query = event.query if type(event) is Impression else ""
            if self._commands.may_forget(time_ms, routed.session, routed.user, query):
                self._apply_forgets(routed, [event], time_ms)
        erased = self._checkpoint.erased
        return bool(erased) and time_ms <= erased.get(session_key(*name), (NO_TIME, 0))[0]

    def _apply_forgets(self, routed: RoutedEvent, events: Sequence[Event], time_ms: int) -> None:
        if through_ms := self._commands.forgets_person(routed.app, routed.session, routed.user, time_ms):
            self._erase((routed.app, routed.session), time_ms, through_ms)
        self._blank_queries(routed.app, events)

    def _erase(self, name: SessionName, time_ms: int, through_ms: int) -> None:
        until_ms = max(time_ms, self.clock_ms) + self._rules.session_timeout_ms + self._keep_closed_ms
        self._checkpoint.erased[session_key(*name)] = through_ms, until_ms
        if session := self._sessions.get(name):
            self._traffic.leave_out(session, self.clock_ms)
            self._drop(name)

    def _blank_queries(self, app: str, events: Sequence[Event]) -> bool:
        impressions = (event for event in events if isinstance(event, Impression))
        forgotten = [shown for shown in impressions if self._commands.forgets("query", app, shown.query, shown.time_ms)]
        for shown in forgotten:
            shown.query = ""
        return bool(forgotten)
