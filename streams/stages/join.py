"""The join stage: records that share a list's id meet here, because they need not all name its session or its app."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from models.events import NEVER, Click, Revision
from models.records import Source
from models.sessions.ubi import HeldEvent, Role, UbiEvent, UbiQuery, UbiRecord, UbiSearch
from models.tally import Occurrence
from models.watermarks import Watermark
from streams.errors import BadRecordError
from streams.formats.native import DEFAULT_APP
from streams.stages.base import InnerStage, TaskContext
from streams.state.archive import Archive, RecordKind
from streams.state.commands import Command, Forget, quick_hash
from streams.state.messages import Addressed, Envelope, RepartitionWriter, RoutedEvent, RoutedUbiRecord
from streams.state.owned import OwnedValues
from streams.state.schema import UBI_SEARCH_CODEC, Codec, JoinCheckpoint, compress, pack, session_key
from streams.state.store import Changes

_COMMIT_BYTES: Final = 8_000_000
# A long file of late records would otherwise pile up. At about 3 KB a search, this is 900 MB.
_MOST_SEARCHES: Final = 300_000
_QUOTED_BYTES: Final = 10_000

_Name = tuple[str, str]
"""An app and a query id."""
_Searches = dict[str, UbiSearch]
"""Those under one query id, by app. They are archived together, because a late record may name no app."""
_SEARCHES: Final = RecordKind[_Searches](
    lambda searches: compress(pack(searches)),
    Codec[_Searches](_Searches).decode,
    lambda searches, earlier: earlier | searches,
    lambda searches: [name for search in searches.values() for name in search.names()],
)


class JoinStage(InnerStage[RoutedUbiRecord, JoinCheckpoint]):
    """An impression is sent on at once, and again as more of it becomes known. Only an event with no list waits."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, JoinCheckpoint)
        self._watermarks.expect([str(source) for source in self._topology.route_tasks()])
        self._to_sessions = RepartitionWriter[RoutedEvent](self._name, "sessions", self._topology.sessions)
        self._values = OwnedValues(self._name, self._store)
        self._archive = Archive(self._values, self._checkpoint.archive, _SEARCHES, self._settings.session.late_after_ms)
        self._searches: dict[_Name, UbiSearch] = {}
        self._timers: list[tuple[int, int, _Name]] = []
        self._apps: dict[str, set[str]] = {}
        """By query id: the apps, other than the default, that have a search under it."""
        for search in map(UBI_SEARCH_CODEC.decode, self._store.open_state(self._name)):
            self._open(search)
        self._holds = sorted((one.until_ms, name) for name, search in self._searches.items() for one in search.held)
        self.changed: set[_Name] = set()

    @property
    def unwritten_bytes(self) -> int:
        return self._values.unwritten_bytes

    def process(self, envelopes: Iterable[Envelope[RoutedUbiRecord]]) -> Iterator[None]:
        for envelope in envelopes:
            # Each search is revised once for all of its records in the envelope, or many would cost their square.
            grown: dict[_Name, Source] = {}
            size = 0
            self._reopen(envelope.records)
            for routed in self._new_records(envelope):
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
            yield from self._close_due()

    def take_changes(self) -> Changes:
        searches = self._searches
        changed = {session_key(*name): pack(searches[name]) if name in searches else None for name in self.changed}
        self.changed.clear()
        self._archive.flush()
        return Changes(pack(self._checkpoint), self._packed_status(), changed, self._values.take_writes())

    def _reopen(self, records: list[RoutedUbiRecord]) -> None:
        """Only a late record, or an event whose list is unknown, looks in the archive."""
        through_ms = self._checkpoint.archive.through_ms
        ids = {
            one.search: None
            for one in (records if self._checkpoint.archive.queues else ())
            if one.record.time_ms < through_ms or (isinstance(one.record, UbiEvent) and one.record.role != Role.LIST)
            if (one.app, one.search) not in self._searches
        }
        for searches in filter(None, self._archive.take([session_key("", search_id) for search_id in ids])):
            for search in searches.values():
                if (search.app, search.id) not in self._searches:
                    self.changed.add((search.app, search.id))
                    self._open(search)

    def _redact(self, routed: RoutedUbiRecord) -> bool:
        routed.app = self._app_of(routed)
        if not (is_kept := super()._redact(routed)):
            if _is_counted_here(routed.record) or routed.event:
                self._count_skipped(routed.app, "(forgotten)", routed.source)
            self._erase((routed.app, routed.search))
        return is_kept

    def _add(self, routed: RoutedUbiRecord) -> UbiSearch | None:
        """Returns the search, if it has grown."""
        record = routed.record
        role = record.role if isinstance(record, UbiEvent) else Role.UBI
        name = self._app_of(routed), routed.search
        is_counted_here = _is_counted_here(record)
        search = self._searches.get(name) or self._open(UbiSearch(*name))
        search.keeps_app |= bool(routed.source.app)
        if isinstance(record, UbiEvent):
            if role is Role.LIST:
                search.add_list(record)
                search.keeps_app |= search.app == DEFAULT_APP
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

    def _open(self, search: UbiSearch) -> UbiSearch:
        if search.app != DEFAULT_APP:
            self._apps.setdefault(search.id, set()).add(search.app)
        self._searches[search.app, search.id] = search
        if search.arrived_ms:
            heapq.heappush(self._timers, _timer(search))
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
        search = self._searches.get(name) or self._open(UbiSearch(*name))
        records: list[UbiRecord] = [*unnamed.queries, *unnamed.events]
        if search.keeps_app or any(self._commands.forgets_ubi(app, record) for record in records):
            return
        self.tally.note(app, "notice.app_on_one_side", Occurrence(source))
        for record in records:
            if _is_counted_here(record):
                self.tally.count(DEFAULT_APP, "merged", -1)
                self.tally.count(app, "merged")
            if record not in search and not search.refusal(record, self._settings.session):
                search.add(record, unnamed.user)
        for held in unnamed.held:
            self._count_orphan(unnamed, held, False)
            self._hold(search, held)
        for session, lists in sorted(unnamed.sent.items()):
            times_ms = [shown.time_ms for shown in lists]
            self._send(
                DEFAULT_APP, session, unnamed.user, Revision(unnamed.id, [], min(times_ms), max(times_ms)), source
            )
        self._drop((DEFAULT_APP, unnamed.id))
        self._revise({name: source})

    def _hold(self, search: UbiSearch, held: HeldEvent) -> None:
        """An event with a session to go to waits only so long that it is still punctual there."""
        rules = self._settings.session
        if held.record.session or not isinstance(held.event, Click):
            held.until_ms = max(held.event.time_ms, self.clock_ms) + rules.quiet_ms // 2
        if len(search.held) >= rules.max_session_events:
            self._release(search, 0, self.clock_ms)
        if len(search.held) >= rules.max_session_events:
            self._release(search, NEVER, self.clock_ms)
            search.held.clear()
        search.held.append(held)
        search.arrived_ms = max(search.arrived_ms, held.event.time_ms)

    def _revise(self, grown: dict[_Name, Source]) -> None:
        clock_ms = self.clock_ms
        for name, source in grown.items():
            if not (search := self._searches.get(name)):
                continue
            for session, revision in search.revisions(self._settings.session, clock_ms) if search.queries else ():
                self._send(search.app, session, search.user_of(session), revision, source)
            search.arrived_ms = max(search.arrived_ms, clock_ms)
            heapq.heappush(self._timers, _timer(search))
            self.changed.add(name)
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
                if search.held and through_ms != NEVER:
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
            if session is None and (held.until_ms > through_ms or held.until_ms == NEVER):
                waiting.append(held)
                self._count_orphan(search, held, held.is_orphan or through_ms == NEVER)
            else:
                self._count_orphan(search, held, False)
                session = session or record.session or record.user or search.id
                user = record.user or record.client
                routed = RoutedEvent(
                    self._next_seq(), clock_ms, search.app, session, user, held.event, held.source, held.raw
                )
                self._to_sessions.add(self._topology.session_partition(search.app, session), routed)
                search.keeps_app |= search.app == DEFAULT_APP
        search.held = waiting

    def _count_orphan(self, search: UbiSearch, held: HeldEvent, is_orphan: bool) -> None:
        if change := is_orphan - held.is_orphan:
            held.is_orphan = is_orphan
            self.counts["orphan_clicks"] += change
            self.tally.count(search.app, "clicks", change)
            name = "orphan_clicks.impression_unknown"
            self.tally.note(search.app, name, Occurrence(held.source, "", held.event), change)

    def _send(self, app: str, session: str, user: str, revision: Revision, source: Source) -> None:
        routed = RoutedEvent(self._next_seq(), self.clock_ms, app, session, user, revision, source, b"")
        self._to_sessions.add(self._topology.session_partition(app, session), routed)

    def _close_due(self) -> Iterator[None]:
        """A search goes to the archive two session timeouts after its latest record has come."""
        rules = self._settings.session
        timers = self._timers
        closed: dict[str, _Searches] = {}
        while timers and (
            timers[0][0] < self.clock_ms - 2 * rules.session_timeout_ms or len(self._searches) > _MOST_SEARCHES
        ):
            at_ms, last_ms, name = heapq.heappop(timers)
            if (search := self._searches.get(name)) and _timer(search)[:2] == (at_ms, last_ms):
                self._release(search, NEVER, self.clock_ms)
                self._drop(name)
                (searches := closed.setdefault(search.id, {}))[search.app] = search
                self._archive.put("", session_key("", search.id), searches, at_ms, last_ms + rules.session_timeout_ms)
        for _ in self._archive.drop_oldest(rules.keep_closed_bytes // 4 // self._topology.join):
            if self.unwritten_bytes > _COMMIT_BYTES:
                yield

    def _erase(self, name: _Name) -> None:
        for held in self._searches[name].held if name in self._searches else ():
            if not held.is_orphan:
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

    def _apply(self, commands: Sequence[Command]) -> Iterator[None]:
        if not (hints := {command.hint for command in commands if isinstance(command, Forget)}):
            return
        clients: dict[_Name, int] = {}

        def is_spared(search: UbiSearch) -> bool:
            for record in search.records():
                if through_ms := self._commands.forgets_ubi_user(search.app, record):
                    if isinstance(record, UbiEvent):
                        self._link_session(search.app, record.session, through_ms)
                    clients[search.app, record.client] = through_ms
            return not any(self._commands.forgets_ubi(search.app, record) for record in search.records())

        def keeps(searches: _Searches) -> bool:
            for app in [app for app, search in searches.items() if not is_spared(search)]:
                del searches[app]
            return bool(searches)

        for name in [name for name, search in self._searches.items() if not is_spared(search)]:
            self._erase(name)
        yield from self._archive.rewrite(hints, keeps)
        # A user's unclicked queries name only their client, so that is forgotten too, unless other users share it.
        shared: set[_Name] = set()

        def note_users(searches: _Searches) -> bool:
            shared.update(
                (app, record.client) for app, one in searches.items() for record in one.records() if record.user
            )
            return True

        for search in self._searches.values() if clients else ():
            note_users({search.app: search})
        yield from self._archive.rewrite({quick_hash(client) for _, client in clients}, note_users)
        for app, client in clients.keys() - shared:
            if client:
                self._link_session(app, client, clients[app, client])

    def _take_envelopes(self, broadcast: bool) -> list[Addressed[Any]]:
        if not any(watermark.joins for watermark in self._watermarks.sources.values()):
            return []
        return self._to_sessions.take(Watermark(self.clock_ms, end=self._watermarks.end), broadcast)


def _is_counted_here(record: UbiRecord) -> bool:
    """A click, conversion or whole list is counted by its session."""
    return isinstance(record, UbiQuery) or record.only_seen


def _timer(search: UbiSearch) -> tuple[int, int, _Name]:
    last_ms = search.last_ms()
    return max(last_ms, search.arrived_ms), last_ms, (search.app, search.id)
