"""The sessions stage: gathers each session's events, keeps its counters, and publishes it as it closes."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from msgspec import json
from msgspec.structs import replace

from models.events import COUNT_NAMES, NEVER, NO_TIME, Click, End, Erased, Event, Impression, Revision
from models.impressions import ClosedImpression
from models.options import SECOND
from models.records import Source
from models.sessions.closing import NO_CLICK, Closing, Publisher, add_context, closings
from models.sessions.session import PublishedList, Session, SessionName
from models.sessions.window import Window, assemble
from models.watermarks import EndOfInput, Watermark
from streams.errors import BadRecordError
from streams.stages.base import InnerStage, Output, TaskContext
from streams.stages.session_output import SessionOutput
from streams.stages.session_table import SessionTable, Timers
from streams.state.commands import Command, Forget
from streams.state.messages import Addressed, Envelope, RoutedEvent
from streams.state.schema import SessionsCheckpoint, pack, session_key
from streams.state.store import Changes

# At about 4 KB a session, this is 400 MB. Past it, the sessions that are due first close early.
MOST_OPEN_SESSIONS: Final = 100_000
# Closed sessions go to the archive together, this often. A longer wait would hold clicks up for longer each time.
_ARCHIVE_EVERY_MS: Final = 10 * SECOND
# A commit is asked for once the sessions that have changed are this large, each counted with some overhead.
_COMMIT_BYTES: Final = 8_000_000
_SESSION_OVERHEAD_BYTES: Final = 2000


class SessionsStage(InnerStage[RoutedEvent, SessionsCheckpoint]):
    """It takes an envelope's events, assembles each session that they changed, and then closes what is due."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, SessionsCheckpoint)
        self._rules = self._settings.session
        self._quiet_ms = self._rules.quiet_ms
        self.table = SessionTable(context, self._checkpoint)
        self._open = self.table.open
        self._output = SessionOutput(context, self._checkpoint, self.table.seen, self.counts)
        self._publisher = Publisher(self._rules, self.tally, self._output)
        self._expect_sources(any(watermark.joins for watermark in self._watermarks.sources.values()))
        self._unassembled: dict[SessionName, Session] = {}
        self._plans: dict[SessionName, tuple[list[Window], list[Closing]]] = {}
        """Of the sessions that are being closed, so that each is assembled once however many parts of it close."""
        self._full: set[SessionName] = set()
        self._is_new_owner = True
        self._changed_bytes = self._closed_bytes = 0
        # A session gets a signal at each commit, and the embedded pipeline has no outbox to keep small.
        self._commit_bytes = _COMMIT_BYTES * (8 if self._topology.is_embedded() else 1)

    def process(self, envelopes: Iterable[Envelope[RoutedEvent]]) -> Iterator[None]:
        watermarks = self._watermarks
        for envelope in envelopes:
            # The items topic sends only watermarks, and the clock waits for those, so that the catalogue is in.
            if not envelope.records:
                self._output.texts.refresh()
            # The last owner may have stopped in the middle of closing sessions.
            if self._is_new_owner:
                self._is_new_owner = False
                yield from self._close_due()
            uses_join = envelope.source.startswith("join/") or (envelope.watermark and envelope.watermark.joins)
            if uses_join and not self._awaits_join:
                self._expect_sources(True)
            through_ms = self._checkpoint.archive.through_ms
            late = [(one.app, one.session) for one in envelope.records if one.event.time_ms < through_ms]
            self._reopen(late)
            room_ms = watermarks.room(envelope.source)
            now_ms = watermarks.clock_ms
            for routed in self._new_records(envelope):
                if now_ms < routed.clock_ms and now_ms < room_ms:
                    now_ms = routed.clock_ms if routed.clock_ms < room_ms else room_ms
                if self._changed_bytes > self._commit_bytes:
                    yield
                try:
                    self._take(routed, now_ms)
                except Exception as error:
                    self.set_aside(envelope.source, routed, error)
            if envelope.records:
                watermarks.clock_ms = max(watermarks.clock_ms, min(envelope.records[-1].clock_ms, room_ms))
            self._checkpoint.is_closing |= self._update_clock(envelope)
            yield from self._close_due()

    def as_requested(self, app: str, session_id: str, shown: Impression) -> ClosedImpression | None:
        """An open impression with no clicks, and with the context that a request for it would have found."""
        session = self._open.get((app, session_id))
        if session is None or (shown.id, shown.time_ms) in session.lists:
            return None
        for window in assemble(session.events, self._rules):
            for search in window.searches:
                if (search.impression.time_ms, search.impression.id) == (shown.time_ms, shown.id):
                    closed = ClosedImpression(app, session_id, session.user_before(), search.impression, [])
                    add_context(closed, session, window, search.number)
                    return closed
        return None

    @property
    def has_sent_impressions(self) -> bool:
        """Since its output was last taken."""
        return self._output.has_impressions

    def refresh(self) -> None:
        self._output.refresh()

    def take_output(self, broadcast: bool = False) -> Output:
        self._assemble_changed()
        self.table.archive.flush()
        self._changed_bytes = self._closed_bytes = 0
        self._records += self._output.take_records()
        return super().take_output(broadcast)

    def take_changes(self) -> Changes:
        self._assemble_changed()
        changes = self.table.take_changes()
        erased = self._checkpoint.erased
        self._checkpoint.erased = {key: times for key, times in erased.items() if times[1] > self.clock_ms}
        self.status.kept_from_ms = self.table.archive.oldest_ms()
        self.status.forgotten = {
            app: one.forgotten for app, one in self._checkpoint.memory.items() if one.forgotten.bounds
        }
        changes.checkpoint = pack(self._checkpoint)
        changes.status = self._packed_status()
        return changes

    # Taking events

    def _take(self, routed: RoutedEvent, now_ms: int) -> None:
        name = routed.app, routed.session
        event = routed.event
        if type(event) is Erased or (self._checkpoint.erased and self._is_erased(name, event.time_ms)):
            self._take_erased(routed)
            return
        session = self._unassembled.get(name) or self._note_change(name, routed)
        # In a backlog one partition runs ahead of the clock, and its events are late by that partition's own time.
        arrived_ms = routed.clock_ms if routed.clock_ms > now_ms else now_ms
        if type(event) is Revision:
            self._revise(session, event, arrived_ms, now_ms)
        elif session.absorb_repeat(event) or (self._checkpoint.memory and self._was_seen(session, event)):
            self._count_duplicate(routed.app, routed.source)
        else:
            if type(event) is not End and session.is_full(self._rules):
                self._make_room(session, event.time_ms)
            self.tally.count(routed.app, COUNT_NAMES[type(event)])
            self._add(session, event, arrived_ms, now_ms)
        if event.time_ms < session.closed[0]:
            session.reopen(arrived_ms + self._quiet_ms)
        if routed.user:
            # A revision names only UBI's `client_id`, which must not displace the `user_id` of a click.
            session.name_user(routed.user, NO_TIME if type(event) is Revision else event.time_ms)
        session.client = routed.source.client or session.client
        session.log = routed.source.log
        for other in routed.more:
            self._take(replace(routed, event=other, more=()), now_ms)

    def _reopen(self, names: list[SessionName]) -> None:
        if names:
            self._unassembled.update(self.table.reopen(names))

    def _note_change(self, name: SessionName, routed: RoutedEvent) -> Session:
        session = self._unassembled[name] = self._open.get(name) or self._start(name, routed)
        self._changed_bytes += session.size + _SESSION_OVERHEAD_BYTES
        return session

    def _start(self, name: SessionName, routed: RoutedEvent) -> Session:
        session = self._open[name] = Session(*name)
        session.has_all = routed.event.time_ms < self._checkpoint.archive.through_ms
        if sender := routed.source.client or routed.user:
            session.counts_as_traffic = self._checkpoint.traffic.admits(sender, routed.event.time_ms)
        if routed.app not in self.status.apps:
            self._list_app(routed.app)
        return session

    def _add(self, session: Session, event: Event, arrived_ms: int, now_ms: int) -> None:
        if is_late := event.time_ms < arrived_ms - self._quiet_ms:
            session.reopen(arrived_ms + self._quiet_ms)
        if type(event) is Impression or not session.events:
            session.is_late = is_late
        session.add(event)
        if type(event) is Click or type(event) is Impression:
            self._output.count_traffic(session, event, now_ms)

    def _revise(self, session: Session, revision: Revision, arrived_ms: int, now_ms: int) -> None:
        try:
            by_time = {shown.time_ms: replace(shown) for shown in revision.impressions}
            lists = [one for one in by_time.values() if session.absorb_repeat(one) or not self._was_seen(session, one)]
            if lists and session.is_full(self._rules):
                self._make_room(session, revision.time_ms)
        except BadRecordError:
            # The join stage has counted the record behind this revision as merged.
            self.tally.count(session.app, "merged", -1)
            raise
        removed = {shown.time_ms: shown for shown in session.withdraw(revision)}
        self.tally.count(session.app, "impressions", len(lists) - len(removed))
        self.tally.count(session.app, "merged", len(removed) - len(lists))
        for shown in lists:
            if removed.pop(shown.time_ms, None):
                session.add(shown)
                continue
            self._add(session, shown, arrived_ms, now_ms)
            if revision.was_shown:
                self._publisher.set_fate(session, shown, PublishedList(NO_CLICK))
        for shown in removed.values():
            self._publisher.set_fate(session, shown, None)
            self._checkpoint.traffic.withdraw(session, shown)
        if not session.events:
            self._publisher.retract_windows(session, [], now_ms)

    def _was_seen(self, session: Session, event: Event) -> bool:
        is_kept = bool(session.events) and event.time_ms >= session.shed_ms
        return self.table.seen.has(session.app, session.id, event, is_kept)

    def _make_room(self, session: Session, time_ms: int) -> None:
        """An id in endless use gives up all its windows but the one that an event at this time would go on with."""
        if (name := (session.app, session.id)) not in self._full:
            windows = assemble(session.events, self._rules)
            cut_ms = time_ms if time_ms >= windows[-1].closes_ms else windows[-1].started_ms
            closed = session.closed
            for closing in reversed(closings(session, windows)):
                if closing[1].started_ms < cut_ms:
                    self._publish(session, windows, closing, self.clock_ms)
            session.closed = closed
            if gone := session.shed(cut_ms) if cut_ms > windows[0].started_ms else None:
                self.table.seen.add(session.app, [(session.id, gone)], self._watermarks.wall_ms())
        if session.is_full(self._rules):
            self._full.add(name)
            held = f"{len(session.events):,} events open, of {session.size:,} bytes"
            raise BadRecordError(f"`session` has {held}, which is the limit", "too_large")

    def _assemble_changed(self) -> None:
        """Does all that follows from the sessions' new events, short of closing them."""
        while changed := self._unassembled:
            self._unassembled = {}
            strayed = []
            clock_ms = self.clock_ms
            for name, session in changed.items():
                try:
                    windows = assemble(session.events, self._rules)
                    if self._output.follow(session, windows, clock_ms) and not session.has_all:
                        strayed.append(name)
                    self._plan(name, session, windows, closings(session, windows), clock_ms)
                except Exception as error:
                    self._set_session_aside(session, error)
            # An event that names an unknown list may be of a window that has been archived.
            self._reopen(strayed)

    # Closing sessions

    def _plan(
        self, name: SessionName, session: Session, windows: list[Window], pending: list[Closing], until_ms: int
    ) -> None:
        if pending:
            due = pending[-1][0]
        else:
            archived_ms = session.closed[0] + self._quiet_ms
            due = archived_ms - archived_ms % _ARCHIVE_EVERY_MS + _ARCHIVE_EVERY_MS, NEVER, 0
        self.table.schedule(name, session, due)
        if pending and due[0] <= until_ms:
            self._plans[name] = windows, pending
        elif self._plans:
            self._plans.pop(name, None)

    def _close_due(self) -> Iterator[None]:
        self._assemble_changed()
        self._full.clear()
        clock_ms = self.clock_ms
        yield from self._close(self.table.timers, clock_ms)
        if self._checkpoint.is_closing:
            yield from self._close([one for one in self.table.all_timers() if self._is_of_log(one[3])], NEVER)
        self._output.send_early(clock_ms, everything=self._checkpoint.is_closing and not self._watermarks.end.log)
        self._checkpoint.traffic.note_clock(clock_ms)
        self._checkpoint.is_closing = False
        # While the join stage is in use, its archive takes a quarter of the room.
        room = self._rules.keep_closed_bytes * (3 if self._awaits_join else 4) // 4 // self._topology.sessions
        for _ in self.table.drop_oldest(room, self._watermarks.wall_ms()):
            if self.table.values.unwritten_bytes > self._commit_bytes:
                yield

    def _close(self, timers: Timers, until_ms: int) -> Iterator[None]:
        """Closes in the order of time, so that the output is the same for any size of batch."""
        clock_ms = self.clock_ms
        sessions = self._open
        while timers and (timers[0][0] <= until_ms or len(sessions) > MOST_OPEN_SESSIONS):
            timer = heapq.heappop(timers)
            name = timer[3]
            if (session := sessions.get(name)) is None or session.due < timer[:3]:
                continue
            if session.due == timer[:3]:
                self._closed_bytes += _SESSION_OVERHEAD_BYTES + (name not in self._plans) * session.size
                try:
                    self._close_next(name, session, until_ms, clock_ms)
                except Exception as error:
                    self._set_session_aside(session, error)
            if name in sessions:
                heapq.heappush(timers, (*session.due, name))
            if self._closed_bytes > _COMMIT_BYTES:
                yield

    def _is_of_log(self, name: SessionName) -> bool:
        """Whether the log that has just ended held all of the session's latest events."""
        end = self._watermarks.end
        # The further events of one record are stamped up to a second after it.
        return end.log in (0, self._open[name].log) and self._open[name].latest_ms() <= end.through_ms + SECOND

    def _close_next(self, name: SessionName, session: Session, until_ms: int, clock_ms: int) -> None:
        due_ms, own_ms, _ = session.due
        if own_ms != NEVER:
            if plan := self._plans.get(name):
                windows, pending = plan
            else:
                windows = assemble(session.events, self._rules)
                pending = closings(session, windows)
            if pending and pending[-1][0] <= session.due:
                self._publish(session, windows, pending.pop(), clock_ms)
            # A session that closes ahead of its time has no reason to wait for others.
            if pending or due_ms <= clock_ms:
                self._plan(name, session, windows, pending, until_ms if until_ms > due_ms else due_ms)
                return
        self._plans.pop(name, None)
        self.table.put_away(name, session, min(session.closed[0], clock_ms))

    def _publish(self, session: Session, windows: list[Window], closing: Closing, clock_ms: int) -> None:
        (due_ms, _, _), window, alone = closing
        at_ms = due_ms if due_ms < clock_ms else max(clock_ms, 0)
        self._output.send_early(at_ms - 1)
        if session.windows and session.quiet_ms > session.closed[0]:
            self._publisher.retract_windows(session, windows, at_ms)
        self._publisher.close(session, closing, at_ms)
        # Closing changes the counters only by giving a running click its verdict.
        if alone is None and window.clicks and (session.owes_signal or window.is_running(window.clicks[-1])):
            self._output.follow(session, windows, clock_ms)

    def _set_session_aside(self, session: Session, error: Exception) -> None:
        """No one record is to blame, and the session would fail again, so all of it is set aside."""
        quoted = json.encode({"session": session.id, "events": session.events})
        self.reject(error, quoted, Source(topic=self._name), session.app)
        self._drop(session)

    def _take_envelopes(self, broadcast: bool) -> list[Addressed[Any]]:
        end = EndOfInput() if self._checkpoint.is_closing else self._watermarks.end
        return self._output.take_envelopes(Watermark(self.clock_ms, end=end), broadcast)

    def _expect_sources(self, awaits_join: bool) -> None:
        """The join stage costs a little delay, so it is waited for only once there are records that need it."""
        self._awaits_join = awaits_join
        joins = self._topology.join_tasks() if awaits_join else []
        self._watermarks.expect([str(source) for source in (*self._topology.route_tasks(), *joins)])

    # Erasing

    def _apply(self, commands: Sequence[Command]) -> Iterator[None]:
        if hints := {command.hint for command in commands if isinstance(command, Forget)}:
            for name, session in list(self._open.items()):
                if self._is_spared(session) and self._blank_queries(session):
                    self.table.changed.add(name)
            yield from self.table.archive.rewrite(hints, self._stays_in_archive)

    def _stays_in_archive(self, session: Session) -> bool:
        self._blank_queries(session)
        return self._is_spared(session)

    def _is_spared(self, session: Session) -> bool:
        """It erases the session if that is a forgotten person's."""
        name = session.app, session.id
        first_ms = session.events[0].time_ms if session.events else 0
        users = {"", *(user for _, user in session.users)}
        if through_ms := max(self._commands.forgets(session.app, first_ms, session.id, user) for user in users):
            self._erase(name, session, self.clock_ms, through_ms)
        return not through_ms

    def _blank_queries(self, session: Session) -> bool:
        if has_changed := self._commands.blank_queries(session.app, session.events):
            session.encodings = None
        return has_changed

    def _is_erased(self, name: SessionName, time_ms: int) -> bool:
        """Whether an event of this time belongs to a session that has been erased."""
        return time_ms <= self._checkpoint.erased.get(session_key(*name), (NO_TIME - 1, 0))[0]

    def _take_erased(self, routed: RoutedEvent) -> None:
        name = routed.app, routed.session
        if type(event := routed.event) is Erased:
            self._erase(name, self._open.get(name), event.time_ms, event.through_ms)
        if not (type(event) is Revision or (type(event) is Erased and event.is_counted)):
            self._count_skipped(routed.app, "(forgotten)", routed.source)

    def _erase(self, name: SessionName, session: Session | None, time_ms: int, through_ms: int) -> None:
        until_ms = max(time_ms, self.clock_ms) + 2 * self._rules.session_timeout_ms
        self._checkpoint.erased[session_key(*name)] = through_ms, until_ms
        if session:
            self._drop(session)

    def _drop(self, session: Session) -> None:
        self._publisher.count_as_erased(session)
        self._output.leave_out(session)
        self.table.erase(session, self._watermarks.wall_ms())
        for held in (self._unassembled, self._plans):
            held.pop((session.app, session.id), None)
