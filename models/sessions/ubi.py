"""Puts searches together from UBI's query and event records, which share only a query id.

Metarank's interactions need not name their ranking's session either, so they are joined by its id in the same way.
"""

from enum import IntEnum
from typing import Final

from msgspec import Struct

from models.events import NEVER, NO_TEXT, Click, Conversion, Fields, Impression, Revision, offset_of, shared_list
from models.keys import packed_size
from models.records import Source
from models.sessions.rules import SessionRules

_MAX_REBUILT: Final = 1000
NO_ORDINAL: Final = 10**9
# Real sites do reuse ids: the Chorus sample has up to 6 queries under one.
_MAX_QUERIES: Final = 64
_MAX_BYTES: Final = 500_000
# All that is known under an id may go to each of its sessions, so the product of the two is limited as well.
_MAX_FAN_OUT_BYTES: Final = 4_000_000
_QUERY_OVERHEAD_BYTES: Final = 4000
# A shorter id may be a counter, which two apps can both reach.
_UNIQUE_ID_CHARS: Final = 16


class Role(IntEnum):
    UBI = 0
    LIST = 1
    """It says which session has the list with this id."""
    ON_LIST = 2
    """It is a click or conversion that belongs in that session, whatever its own says."""


class UbiQuery(Struct, tag=10, array_like=True, frozen=True, gc=False):
    """A query record. It names only its client."""

    time_ms: int
    query: str
    hits: tuple[str, ...]
    client: str
    timed: bool = True
    """If not, `time_ms` is when it arrived."""
    user: str = ""
    """Its `user_id`, if it has one."""
    offset: int = 0
    has_sort: bool = False
    filters: str = ""
    arm: str = ""
    engine_ranks: tuple[int | None, ...] = ()
    """Parallel to `hits`, if it is not empty."""

    @property
    def session(self) -> str:
        """The session that holds its impression until an event names the real one."""
        return self.client


class UbiEvent(Struct, tag=11, array_like=True, frozen=True, gc=False):
    """An event about a search. It names the session and, if a result was seen or clicked, shows that it was listed."""

    time_ms: int
    session: str
    result: str = ""
    ordinal: int = NO_ORDINAL
    only_seen: bool = False
    client: str = ""
    user: str = ""
    """Its `user_id`, if it has one."""
    arm: str = ""
    engine_rank: int | None = None
    score: float | None = None
    fields: Fields | None = None
    role: Role = Role.UBI


UbiRecord = UbiQuery | UbiEvent


class HeldEvent(Struct, array_like=True, gc=False):
    """A click or conversion that waits for its list, to learn its app or its session."""

    record: UbiEvent
    event: Click | Conversion
    source: Source
    raw: bytes
    until_ms: int
    """When it goes on by what it says itself. It is `NEVER` for a click that names no session."""
    is_orphan: bool = False
    """It has been counted as one, and still joins if its list comes."""


class UbiSearch(Struct, array_like=True, gc=False):
    """What is known under one query id. Its impressions depend only on which records it has, not on their order."""

    app: str
    id: str
    queries: list[UbiQuery] = []
    events: list[UbiEvent] = []
    user: str = ""
    """The first user that its records named."""
    sent: dict[str, list[Impression]] = {}
    """What each session was last sent."""
    size: int = 0
    """Of its records, in bytes."""
    arrived_ms: int = 0
    """The clock when its latest record came."""
    lists: list[UbiEvent] = []
    held: list[HeldEvent] = []
    keeps_app: bool = False
    """A key has held one of its records to the app, or some of it has gone to a session there for good."""

    def __contains__(self, record: UbiRecord) -> bool:
        return record in (self.queries if isinstance(record, UbiQuery) else self.events)

    def records(self) -> list[UbiRecord]:
        return [*self.queries, *self.events, *self.lists, *(held.record for held in self.held)]

    def names(self) -> list[str]:
        """Those by which it can be forgotten."""
        people = [name for record in self.records() for name in (record.session, record.user, record.client)]
        return [self.user, *people, *(query.query for query in self.queries)]

    def could_own(self, record: UbiRecord) -> bool:
        """Whether a record with this id is surely of this search, though only one of them names an app."""
        if self.keeps_app:
            return False
        clients = {one.client for one in self.records()} - {""}
        return len(self.id) >= _UNIQUE_ID_CHARS or not (clients and record.client) or record.client in clients

    def add_list(self, record: UbiEvent) -> None:
        if record not in self.lists:
            self.lists = [*self.lists[-_MAX_QUERIES:], record]

    def session_for(self, record: UbiEvent) -> str | None:
        """Where a held event belongs, or None while that is not certain."""
        if record.role is Role.UBI:
            return record.session if self.queries else None
        if any(one.session == record.session for one in self.lists):
            return record.session
        # Some sites give many lists one id. Then only the user can tell them apart.
        lists = [one for one in self.lists if record.user and one.user == record.user]
        lists = lists or [one for one in self.lists if not (record.session and record.user and one.user)]
        sessions = {one.session for one in lists}
        return sessions.pop() if len(sessions) == 1 else None

    def refusal(self, record: UbiRecord, rules: SessionRules) -> str | None:
        """Why there is no room for this record, if there is none."""
        if len(self.queries) + len(self.events) >= rules.max_session_events:
            return f"`query_id` has {rules.max_session_events:,} records, the limit"
        if self.size >= _MAX_BYTES:
            return f"`query_id` has {_MAX_BYTES:,} bytes of records, the limit"
        queries = len(self.queries) + isinstance(record, UbiQuery)
        if queries > _MAX_QUERIES or self._fans_out_too_far(queries, record):
            return "`query_id` is shared by too many searches: give each search an id of its own"
        return None

    def add(self, record: UbiRecord, user: str) -> None:
        if isinstance(record, UbiQuery):
            self.queries.append(record)
        else:
            self.events.append(record)
        self.size += packed_size(record)
        self.user = self.user or user

    def user_of(self, session: str) -> str:
        """Where sessions share an id, each must go by its own client, or forgetting one would erase them all."""
        return next((event.client for event in self.events if event.session == session and event.client), self.user)

    def last_ms(self) -> int:
        timed = [query for query in self.queries if query.timed or not self.events]
        records: list[UbiRecord] = [*self.events, *self.lists, *timed]
        return max([record.time_ms for record in records], default=self.arrived_ms)

    def revisions(self, rules: SessionRules, clock_ms: int) -> list[tuple[str, Revision]]:
        """One for each session whose impressions have changed.

        Until an event names its session, an impression goes to a session that is named after its client.
        """
        lists: dict[str, list[Impression]] = {session: [] for session in self.sent}
        for query, impression, events in self._impressions(rules):
            sessions = {event.session for event in events}
            if not sessions and (query.timed or query.time_ms - clock_ms < rules.session_timeout_ms):
                impression.provisional = True
                sessions = {query.client or self.id}
            for session in sessions:
                lists.setdefault(session, []).append(impression)
        has_closed = clock_ms - self.arrived_ms > rules.session_timeout_ms
        was_shown = has_closed and any(shown.provisional for sent in self.sent.values() for shown in sent)
        revisions = []
        for session, impressions in sorted(lists.items()):
            if impressions != (sent := self.sent.get(session, [])):
                times_ms = [shown.time_ms for shown in (*impressions, *sent)]
                revisions.append((session, Revision(self.id, impressions, min(times_ms), max(times_ms), was_shown)))
        self.sent = {session: impressions for session, impressions in lists.items() if impressions}
        return revisions

    def _fans_out_too_far(self, queries: int, record: UbiRecord) -> bool:
        sessions = {event.session for event in self.events}
        if isinstance(record, UbiEvent):
            sessions.add(record.session)
        size = self.size + queries * _QUERY_OVERHEAD_BYTES
        return len(sessions) > 1 and (size + packed_size(record)) * len(sessions) > _MAX_FAN_OUT_BYTES

    def _impressions(self, rules: SessionRules) -> list[tuple[UbiQuery, Impression, list[UbiEvent]]]:
        """One for each hit list. A query's empty records, such as facet requests, add none to a filled one."""
        first_event_ms = min((event.time_ms for event in self.events), default=None)
        timed = [(one.time_ms if one.timed or first_event_ms is None else first_event_ms, one) for one in self.queries]
        timed.sort(key=lambda pair: (pair[0], pair[1].query, pair[1].hits, pair[1].client))
        filled = {one.query for one in self.queries if one.hits}
        found: dict[object, tuple[UbiQuery, Impression, list[UbiEvent]]] = {}
        for time_ms, record in timed:
            key = (record.query, time_ms) if record.hits else record.query
            if (record.hits or record.query not in filled) and key not in found:
                events = self._events_of(record, time_ms, rules)
                later = (at_ms for at_ms, other in timed if at_ms > time_ms and other.query != record.query)
                found[key] = record, _impression(self.id, time_ms, record, events, next(later, NEVER)), events
        return list(found.values())

    def _events_of(self, query: UbiQuery, time_ms: int, rules: SessionRules) -> list[UbiEvent]:
        """Where queries share an id, each has the events near its time, and none of another client's."""
        others = {one.client for one in self.queries} - {query.client, ""} if query.client else ()
        timeout_ms = rules.session_timeout_ms if len(self.queries) > 1 else NEVER
        return [one for one in self.events if abs(one.time_ms - time_ms) < timeout_ms and one.client not in others]


def _impression(name: str, time_ms: int, query: UbiQuery, events: list[UbiEvent], until_ms: int) -> Impression:
    """From `until_ms`, events belong to the next query under this id."""
    events = sorted((event for event in events if event.time_ms < until_ms), key=lambda event: event.time_ms)
    # Only reports of what was seen describe results. If clicks did too, having a field would give the click away.
    seen = {event.result: event for event in reversed(events) if event.only_seen}
    # Clicks alone say nothing of what stood above them.
    results = list(query.hits) or (_rebuilt(events) if seen else [])
    first = 0 if query.hits else min((event.ordinal for event in seen.values()), default=0) % NO_ORDINAL
    offset = query.offset or offset_of(first, len(seen))
    engine_ranks = dict(zip(query.hits, query.engine_ranks, strict=False))
    if any(event.engine_rank for event in seen.values()):
        # The plugin logs the engine's order, so only the page can report the order after re-ranking.
        engine_ranks = {hit: rank for rank, hit in enumerate(query.hits, query.offset + 1)} | engine_ranks
        engine_ranks |= {result: event.engine_rank for result, event in seen.items() if event.engine_rank}
        results = list(dict.fromkeys([*_rebuilt([event for event in events if event.only_seen]), *results]))
    texts = shared_list(*[NO_TEXT] * len(results))
    shown = Impression(time_ms, name, query.query, results, texts, shared_list(*[""] * len(results)), offset)
    shown.sorted_or_filtered = query.has_sort or bool(query.filters)
    shown.filters = query.filters
    shown.is_only_filtered = bool(query.filters) and not query.has_sort
    shown.arm = query.arm or min((event.arm for event in events if event.arm), default="")
    if engine_ranks:
        shown.engine_ranks = list(map(engine_ranks.get, results))
    if any(event.score is not None for event in seen.values()):
        shown.scores = [seen[result].score if result in seen else None for result in results]
    if any(event.fields for event in seen.values()):
        shown.fields = [seen[result].fields if result in seen else None for result in results]
    return shown


def _rebuilt(events: list[UbiEvent]) -> list[str]:
    """With no hit list, the results that were seen or clicked are the only record of what was shown."""
    events = [event for event in events if event.result]
    # Trackers number clicks and impressions differently, so a click only places what was never reported as seen.
    seen = {event.result for event in events if event.only_seen}
    placed = sorted((one.ordinal, one.time_ms, one.result) for one in events if one.only_seen or one.result not in seen)
    return list(dict.fromkeys(result for _, _, result in placed))[:_MAX_REBUILT]
