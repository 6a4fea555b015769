"""The join stage: records that share a list's id meet here, because they need not all name its session or its app."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from models.events import NEVER, NO_TIME, Click, Revision
from models.keys import name_key
from models.records import Source
from models.sessions.ubi import HeldEvent, Role, UbiEvent, UbiQuery, UbiRecord, UbiSearch
from models.tally import Occurrence
from models.watermarks import Watermark
from streams.errors import BadRecordError
from streams.formats.native import DEFAULT_APP
from streams.stages.base import InnerStage, TaskContext
from streams.state.commands import Command, Forget
from streams.state.messages import Addressed, Envelope, RepartitionWriter, RoutedEvent, RoutedUbiRecord
from streams.state.schema import UBI_SEARCH_CODEC, Checkpoint, pack, session_key
from streams.state.store import Changes

_COMMIT_BYTES: Final = 8_000_000
# A long file of late records would otherwise pile up. At about 3 KB a search, this is 900 MB.
_MOST_SEARCHES: Final = 300_000
_QUOTED_BYTES: Final = 10_000

_Name = tuple[str, str]
"""An app and a query id."""


class JoinStage(InnerStage[RoutedUbiRecord, Checkpoint]):
    """An impression is sent on at once, and again as more of it becomes known. Only an event with no list waits."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, Checkpoint)
        self._watermarks.expect([str(source) for source in self._topology.route_tasks()])
        self._to_sessions = RepartitionWriter[RoutedEvent](self._name, "sessions", self._topology.sessions)
        stored = map(UBI_SEARCH_CODEC.decode, self._store.open_state(self._name))
        self._searches = {(search.app, search.id): search for search in stored}
        self._timers = sorted(map(_timer, self._searches.values()))
        times_ms = (event.time_ms for search in self._searches.values() for event in search.events)
        self._event_ms = max(times_ms, default=NO_TIME)
        self._apps: dict[str, set[str]] = {}
        """By query id: the apps, other than the default, that have a search under it."""
        for app, search_id in self._searches:
            if app != DEFAULT_APP:
                self._apps.setdefault(search_id, set()).add(app)
        self._holds = sorted((one.until_ms, name) for name, search in self._searches.items() for one in search.held)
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
            # What waited is sent as of the earlier clock, or a large batch would make it look late.
            before_ms = self.clock_ms
            has_ended = self._update_clock(envelope)
            self._end_holds(NEVER if has_ended else self.clock_ms, before_ms)
            self._expire()

    def take_changes(self) -> Changes:
        searches = self._searches
        changed = {session_key(*name): pack(searches[name]) if name in searches else None for name in self.changed}
        self.changed.clear()
        return Changes(pack(self._checkpoint), self._packed_status(), changed)

    def _add(self, routed: RoutedUbiRecord) -> UbiSearch | None:
        """Returns the search, if it has grown."""
        record = routed.record
        role = record.role if isinstance(record, UbiEvent) else Role.UBI
        name = self._app_of(routed), routed.search
        # A click, conversion or whole list is counted by its session.
        is_counted_here = isinstance(record, UbiQuery) or record.only_seen
        if self._is_forgotten(name[0], record):
            if is_counted_here or routed.event:
                self._count_skipped(name[0], "(forgotten)", routed.source)
            self._erase(name)
            return None
        search = self._searches.get(name) or self._open(name)
        search.keeps_app |= bool(routed.source.app)
        if isinstance(record, UbiEvent):
            if role is Role.LIST:
                search.add_list(record)
                search.keeps_app |= search.app == DEFAULT_APP
            else:
                self._event_ms = max(self._event_ms, record.time_ms)
            if routed.event:
                self._hold(search, HeldEvent(record, routed.event, routed.source, routed.raw[:_QUOTED_BYTES], NEVER))
        if role is not Role.UBI:
            return search
        if record in search:
            if is_counted_here:
                self._count_duplicate(search.app, routed.source)
        elif refusal := search.refusal(record, self._settings.session):
            if is_counted_here:
                raise BadRecordError(refusal, "too_large")
        else:
            if is_counted_here:
                self.tally.count(search.app, "merged")
            search.add(record, routed.user)
            return search
        return search if search.held else None

    def _open(self, name: _Name) -> UbiSearch:
        app, search_id = name
        if app != DEFAULT_APP:
            self._apps.setdefault(search_id, set()).add(app)
        search = self._searches[name] = UbiSearch(app, search_id)
        return search

    def _app_of(self, routed: RoutedUbiRecord) -> str:
        """Records that name no app take that of the others under their id. No key's hold on an app is loosened."""
        search_id = routed.search
        unnamed = self._searches.get((DEFAULT_APP, search_id))
        if routed.source.app:
            return routed.app
        if routed.app != DEFAULT_APP:
            if unnamed and unnamed.could_own(routed.record):
                self._move(unnamed, routed.app, routed.source)
            return routed.app
        if unnamed is None and len(apps := self._apps.get(search_id, set())) == 1:
            (app,) = apps
            if self._searches[app, search_id].could_own(routed.record):
                self.tally.note(app, "notice.app_on_one_side", Occurrence(routed.source))
                return app
        return DEFAULT_APP

    def _move(self, unnamed: UbiSearch, app: str, source: Source) -> None:
        name = app, unnamed.id
        search = self._searches.get(name) or self._open(name)
        records: list[UbiRecord] = [*unnamed.queries, *unnamed.events]
        if search.keeps_app or any(self._is_forgotten(app, record) for record in records):
            return
        self.tally.note(app, "notice.app_on_one_side", Occurrence(source))
        for record in records:
            if isinstance(record, UbiQuery) or record.only_seen:
                self.tally.count(DEFAULT_APP, "merged", -1)
                self.tally.count(app, "merged")
            if record not in search and not search.refusal(record, self._settings.session):
                search.add(record, unnamed.user)
        for held in unnamed.held:
            self._hold(search, held)
        for session in sorted(unnamed.sent):
            self._send(DEFAULT_APP, session, unnamed.user, Revision(unnamed.id, []), source)
        self._drop((DEFAULT_APP, unnamed.id))
        self._revise({name: source})

    def _hold(self, search: UbiSearch, held: HeldEvent) -> None:
        """An event with a session to go to waits only so long that it is still punctual there."""
        rules = self._settings.session
        if held.record.session or not isinstance(held.event, Click):
            held.until_ms = max(held.event.time_ms, self.clock_ms) + rules.punctual_ms // 2
        if len(search.held) >= rules.max_session_events:
            self._release(search, 0, self.clock_ms)
        if len(search.held) >= rules.max_session_events:
            self._release(search, NEVER, self.clock_ms)
        search.held.append(held)
        search.arrived_ms = max(search.arrived_ms, held.event.time_ms)

    def _revise(self, grown: dict[_Name, Source]) -> None:
        clock_ms = self.clock_ms
        for name, source in grown.items():
            if not (search := self._searches.get(name)):
                continue
            search.arrived_ms = max(search.arrived_ms, clock_ms)
            heapq.heappush(self._timers, _timer(search))
            self.changed.add(name)
            for session, revision in search.revisions(self._settings.session, clock_ms) if search.queries else ():
                self._send(search.app, session, search.user_of(session), revision, source)
            if search.held:
                self._release(search, 0, clock_ms)
            if search.held:
                heapq.heappush(self._holds, (min(held.until_ms for held in search.held), name))
        grown.clear()

    def _end_holds(self, through_ms: int, clock_ms: int) -> None:
        holds = self._holds
        while holds and holds[0][0] <= through_ms:
            _, name = heapq.heappop(holds)
            if (search := self._searches.get(name)) and search.held:
                self._release(search, through_ms, clock_ms)
                self.changed.add(name)
                if search.held:
                    heapq.heappush(holds, (min(held.until_ms for held in search.held), name))
        # A click with no session has no time of its own to stop waiting at, so its entry would stay for ever.
        if len(holds) > 2 * len(self._searches):
            self._holds = sorted({hold for hold in holds if hold[1] in self._searches})

    def _release(self, search: UbiSearch, through_ms: int, clock_ms: int) -> None:
        """Sends on the events whose list is known, and those whose wait has ended."""
        waiting = []
        for held in search.held:
            record = held.record
            session = search.session_for(record)
            if session is None and held.until_ms > through_ms:
                waiting.append(held)
            elif session is None and held.until_ms == NEVER:
                self.tally.count(search.app, "clicks")
                self.counts["orphan_clicks"] += 1
                self.tally.note(search.app, "orphan_clicks.impression_unknown", Occurrence(held.source, "", held.event))
            else:
                session = session or record.session or record.user or search.id
                user = record.user or record.client
                routed = RoutedEvent(
                    self._next_seq(), clock_ms, search.app, session, user, held.event, held.source, held.raw
                )
                self._to_sessions.add(self._topology.session_partition(search.app, session), routed)
                search.keeps_app |= search.app == DEFAULT_APP
        search.held = waiting

    def _send(self, app: str, session: str, user: str, revision: Revision, source: Source) -> None:
        routed = RoutedEvent(self._next_seq(), self.clock_ms, app, session, user, revision, source, b"")
        self._to_sessions.add(self._topology.session_partition(app, session), routed)

    def _expire(self) -> None:
        """A search is kept for two session timeouts after its latest record has come, or its events have resumed."""
        rules = self._settings.session
        now_ms = min(self.clock_ms, max(self._event_ms, self.clock_ms - rules.max_hold_ms))
        oldest_ms = now_ms - 2 * rules.session_timeout_ms
        timers = self._timers
        while timers and (timers[0][0] < oldest_ms or len(self._searches) > _MOST_SEARCHES):
            at_ms, last_ms, name = heapq.heappop(timers)
            if (search := self._searches.get(name)) and _timer(search)[:2] == (at_ms, last_ms):
                self._release(search, NEVER, self.clock_ms)
                self._drop(name)

    def _erase(self, name: _Name) -> None:
        for held in self._searches[name].held if name in self._searches else ():
            self._count_skipped(name[0], "(forgotten)", held.source)
        self._drop(name)

    def _drop(self, name: _Name) -> None:
        app, search_id = name
        if self._searches.pop(name, None):
            self.changed.add(name)
        if app in (apps := self._apps.get(search_id, set())):
            apps.remove(app)
            if not apps:
                del self._apps[search_id]

    def _apply(self, commands: Sequence[Command]) -> None:
        if not any(isinstance(command, Forget) for command in commands):
            return
        clients: dict[_Name, int] = {}
        for name, search in list(self._searches.items()):
            for record in search.records():
                # Events that version 1 stored name no user, and only their search does.
                is_users = self._commands.forgets("user", search.app, search.user, record.time_ms)
                if is_users or self._is_forgotten(search.app, record):
                    self._erase(name)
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
