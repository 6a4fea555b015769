"""The join stage: UBI's query records name no session, so they meet their events here first."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from models.events import NO_TIME
from models.keys import name_key
from models.records import Source
from models.sessions.ubi import UbiEvent, UbiQuery, UbiRecord, UbiSearch
from models.watermarks import Watermark
from streams.errors import BadRecordError
from streams.stages.base import InnerStage, TaskContext
from streams.state.commands import Command, Forget
from streams.state.messages import Addressed, Envelope, RepartitionWriter, RoutedEvent, RoutedUbiRecord
from streams.state.schema import UBI_SEARCH_CODEC, Checkpoint, pack, session_key
from streams.state.store import Changes

_COMMIT_BYTES: Final = 8_000_000
# A long file of late records would otherwise pile up. At about 3 KB a search, this is 900 MB.
_MOST_SEARCHES: Final = 300_000

_Name = tuple[str, str]
"""An app and a query id."""


class JoinStage(InnerStage[RoutedUbiRecord, Checkpoint]):
    """It holds nothing back: an impression is sent on at once, and sent again as more of it becomes known."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, Checkpoint)
        self._watermarks.expect([str(source) for source in self._topology.route_tasks()])
        self._to_sessions = RepartitionWriter[RoutedEvent](self._name, "sessions", self._topology.sessions)
        stored = map(UBI_SEARCH_CODEC.decode, self._store.open_state(self._name))
        self._searches = {(search.app, search.id): search for search in stored}
        self._timers = sorted(map(_timer, self._searches.values()))
        times_ms = (event.time_ms for search in self._searches.values() for event in search.events)
        self._event_ms = max(times_ms, default=NO_TIME)
        self.changed: set[_Name] = set()

    def process(self, envelopes: Iterable[Envelope[RoutedUbiRecord]]) -> Iterator[None]:
        for envelope in envelopes:
            # Each search is revised once for all of its records in the envelope, or many would cost their square.
            grown: dict[_Name, Source] = {}
            size = 0
            for routed in self._unseen(envelope):
                if size > _COMMIT_BYTES:
                    self._revise(grown)
                    size = 0
                    yield
                try:
                    if search := self._add(routed):
                        name = search.app, search.id
                        size += 0 if name in grown else search.size * max(len(search.sent), 1)
                        grown[name] = routed.source
                except Exception as error:
                    self.set_aside(envelope.source, routed, error)
            self._revise(grown)
            self._update_clock(envelope)
            self._expire()

    def take_changes(self) -> Changes:
        searches = self._searches
        changed = {session_key(*name): pack(searches[name]) if name in searches else None for name in self.changed}
        self.changed.clear()
        return Changes(pack(self._checkpoint), self._packed_status(), changed)

    def _add(self, routed: RoutedUbiRecord) -> UbiSearch | None:
        """Returns the search, if it has grown."""
        name = routed.app, routed.search
        record = routed.record
        rules = self._settings.session
        search = self._searches.get(name) or UbiSearch(*name)
        # A click or conversion has also gone straight to its session, and is counted there.
        is_counted_here = isinstance(record, UbiQuery) or record.only_seen
        if self._is_forgotten(routed.app, record):
            if is_counted_here:
                self._count_skipped(routed.app, "(forgotten)", routed.source)
            self._drop(name)
            return None
        if record in search:
            if is_counted_here:
                self._count_duplicate(routed.app, routed.source)
            return None
        if refusal := search.refusal(record, rules):
            if is_counted_here:
                raise BadRecordError(refusal, "too_large")
            return None
        search.arrived_ms = self.clock_ms
        if isinstance(record, UbiEvent):
            self._event_ms = max(self._event_ms, record.time_ms)
        self.tally.count(routed.app, "merged", is_counted_here)
        self._searches[name] = search
        search.add(record, routed.user)
        return search

    def _revise(self, grown: dict[_Name, Source]) -> None:
        for name, source in grown.items():
            if not (search := self._searches.get(name)):
                continue
            heapq.heappush(self._timers, _timer(search))
            self.changed.add(name)
            for session, revision in search.revisions(self._settings.session, self.clock_ms):
                user = search.user_of(session)
                routed = RoutedEvent(self._next_seq(), self.clock_ms, search.app, session, user, revision, source, b"")
                self._to_sessions.add(self._topology.session_partition(search.app, session), routed)
        grown.clear()

    def _expire(self) -> None:
        """A search is kept for two session timeouts after its latest record has come, or its events have resumed."""
        rules = self._settings.session
        now_ms = min(self.clock_ms, max(self._event_ms, self.clock_ms - rules.max_hold_ms))
        oldest_ms = now_ms - 2 * rules.session_timeout_ms
        timers = self._timers
        while timers and (timers[0][0] < oldest_ms or len(self._searches) > _MOST_SEARCHES):
            at_ms, last_ms, name = heapq.heappop(timers)
            if name in self._searches and _timer(self._searches[name])[:2] == (at_ms, last_ms):
                self._drop(name)

    def _drop(self, name: _Name) -> None:
        if self._searches.pop(name, None):
            self.changed.add(name)

    def _apply(self, commands: Sequence[Command]) -> None:
        if not any(isinstance(command, Forget) for command in commands):
            return
        clients: dict[_Name, int] = {}
        for name, search in list(self._searches.items()):
            for record in search.records():
                # Events that version 1 stored name no user, and only their search does.
                is_users = self._commands.forgets("user", search.app, search.user, record.time_ms)
                if is_users or self._is_forgotten(search.app, record):
                    self._drop(name)
                if through_ms := self._user_forgotten_through(search.app, record):
                    if isinstance(record, UbiEvent):
                        self._link_session(name_key(search.app, record.session), through_ms)
                    clients[search.app, record.client] = through_ms
        # A user's unclicked queries name only their client, so that is forgotten too, unless other users share it.
        shared = {
            (one.app, record.client) for one in self._searches.values() for record in one.records() if record.user
        }
        for app, client in clients.keys() - shared:
            if client:
                self._link_session(name_key(app, client), clients[app, client])

    def _is_forgotten(self, app: str, record: UbiRecord) -> bool:
        commands = self._commands
        return record.time_ms <= commands.forgotten_through_ms and bool(
            self._user_forgotten_through(app, record)
            or commands.forgets("session", app, record.session, record.time_ms)
            or (isinstance(record, UbiQuery) and commands.forgets("query", app, record.query, record.time_ms))
        )

    def _user_forgotten_through(self, app: str, record: UbiRecord) -> int:
        return max(self._commands.forgets("user", app, user, record.time_ms) for user in (record.user, record.client))

    def _take_envelopes(self, broadcast: bool) -> list[Addressed[Any]]:
        if not any(watermark.joins for watermark in self._watermarks.sources.values()):
            return []
        return self._to_sessions.take(
            Watermark(self.clock_ms, end=self._watermarks.end, oldest_ms=self._watermarks.late_progress_ms()), broadcast
        )


def _timer(search: UbiSearch) -> tuple[int, int, _Name]:
    last_ms = search.last_ms()
    return max(last_ms, search.arrived_ms), last_ms, (search.app, search.id)
