"""All that is known of format versions 1 and 2. A store is upgraded once, on opening; messages and exports as read.

Stored structs are arrays, so a field that is added or dropped at the end needs no migration. Version 2 upgraded values
only as it used them, so its stores and exports can hold those of version 1, and values are told apart by their shape.
Every step can be done again after a crash.
"""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice, starmap
from typing import TYPE_CHECKING, Any, Final

import msgspec
import numpy as np
from msgspec import Struct, convert, msgpack

from models.events import NEVER, NO_TIME, Event
from models.goals.app import AppStats
from models.goals.learner import RARE_QUERY_MS, Query
from models.goals.method import ImpressionWindow, MethodContext, StoredWindow
from models.goals.mixture.click_model import MixtureModel
from models.goals.mixture.trial import PROOF, Trial
from models.goals.query import QueryState, RareQuery
from models.goals.river import RiverMethod
from models.goals.view import GoalView
from models.impressions import PastImpression, RankerUse
from models.keys import app_scope, fingerprint, name_key, normal_query
from models.options import DAY, HOUR, MINUTE, SECOND
from models.ranking.features import FEATURES
from models.ranking.rates import MAX_QUERY_ROWS, Batch, QueryRates, RateTable, StoredRates, hashes, with_total
from models.sessions.closing import Outlet, Publisher, closings
from models.sessions.counters import Counters
from models.sessions.rules import SessionRules
from models.sessions.session import NO_MOMENT, Session
from models.sessions.window import assemble
from models.spans import ALWAYS, Spans
from models.tally import Tally
from streams.errors import FencedError, GoalstreamError
from streams.settings import PipelineSettings
from streams.state import schema
from streams.state.commands import EVERY_APP, Forget
from streams.state.owned import OwnedValues
from streams.state.query_index import ListedQuery, QueryIndexWriter
from streams.state.schema import (
    GOALS_PREFIX,
    QUERY_PREFIX,
    RATES_PREFIX,
    AppMemory,
    TaskId,
    Topology,
    pack,
)
from streams.state.store import LASTING_MS, Changes, Commit, CountersWrite, Store, Write
from streams.state.versions import FORMAT_VERSION
from streams.wall import wall_ms

if TYPE_CHECKING:  # A replay would otherwise spend a tenth of its start on importing the Redis client.
    from streams.state.redis import RedisStore

_PLAIN: Final = schema.Codec[Any](Any)
_COMMIT_BYTES: Final = 8_000_000
_LOCK_MS: Final = 20 * SECOND
_WORKING_MS: Final = 15 * SECOND
_VERSION_1_MEMORY_MS: Final = 30 * MINUTE
_VERSION_1_FEATURES: Final = 22
_LIVES_MS: Final = {"u:": 7 * DAY} | dict.fromkeys(("a:", "b:", "f:", "p:", "r:", "w:"), LASTING_MS)


def upgrade_redis(store: "RedisStore", settings: PipelineSettings, is_worker: bool = False) -> None:
    """One process upgrades, and the others wait. That stops the workers of the old release, so only a worker may."""
    token = secrets.token_bytes(8)
    started_ms = wall_ms()
    while (layout := store.layout()).partitions and (layout.format < FORMAT_VERSION or layout.is_upgrading):
        topology = Topology({}, **layout.partitions)
        statuses = map(schema.read_status, store.fetch(list(map(schema.status_address, topology.tasks()))))
        progress_ms = 0 if is_worker or layout.is_upgrading else max(status.progress_ms for status in statuses)
        if progress_ms > started_ms and wall_ms() > started_ms + _WORKING_MS:
            raise GoalstreamError(f"workers of format version {layout.format} are running: replace them first")
        if progress_ms > wall_ms() - _WORKING_MS // 2 or store.hold("upgrade", token, _LOCK_MS) != token:
            time.sleep(0.5)
            continue
        store.set_layout(msgspec.structs.replace(layout, format=FORMAT_VERSION, is_upgrading=True))
        # If the lock lapses, another process takes the tasks over, and this one goes back to waiting.
        with suppress(FencedError):
            for task in topology.tasks():
                _finish_journal(store, str(task))
            upgrade(store, topology, settings, lambda: store.hold("upgrade", token, _LOCK_MS))
            store.set_layout(msgspec.structs.replace(layout, format=FORMAT_VERSION, is_upgrading=False))


def _finish_journal(store: "RedisStore", task: str) -> None:
    """While its slot moved, a worker would commit to its head alone, with a journal of the writes still to be made."""
    head = store.keys.of(task, "head")
    if store.pipelined([("HEXISTS", head, "journal")])[0]:
        _, journal = store.pipelined([("HDEL", head, "token"), ("HGET", head, "journal")])
        open_state, owned = msgpack.decode(journal) if journal else ({}, {})
        residents = store.keys.of(task, "residents")
        store.pipelined(
            [("HSET", residents, key, raw) if raw else ("HDEL", residents, key) for key, raw in open_state.items()]
        )
        names = {store.keys.of(task, key): value for key, value in owned.items()}
        store.pipelined(
            [("SET", name, raw, "PX", life) if raw else ("DEL", name) for name, (raw, life) in names.items()]
        )
        store.pipelined([("HDEL", head, "journal")])


def upgrade(store: Store, topology: Topology, settings: PipelineSettings, on_step: Callable[[], object] = int) -> None:
    tasks = {name: _OldTask(store, name, on_step) for name in topology.tasks()}
    texts = starmap(Write, store.scan("", schema.TEXT_PREFIX))
    while some := list(islice(texts, 1000)):
        store.put(*some)
        on_step()
    for task in tasks.values():
        for prefix, keep_ms in _LIVES_MS.items() if task.is_old else ():
            for key, raw in task.scan(prefix):
                task.values.write(key, _value(key, raw), keep_ms)
        task.commit()
    first_ms = _upgrade_queries(store, topology, [tasks[name] for name in topology.query_tasks()], settings)
    for name, task in tasks.items():
        if task.is_old and name.stage == "sessions":
            _upgrade_sessions(task, settings, first_ms)
        elif task.is_old and name.stage == "join" and task.status.format == 1:
            _upgrade_searches(task)
    for task in tasks.values():
        task.finish()


class _OldTask:
    """Its checkpoint keeps the old format until `finish`."""

    def __init__(self, store: Store, name: TaskId, on_step: Callable[[], object]) -> None:
        self.store = store
        self.name = str(name)
        self._on_step = on_step
        self._lease = store.claim(self.name)
        self._old_status = store.fetch([schema.status_address(name)])[0] or b""
        self.status = schema.read_status(self._old_status)
        self.is_old = bool(self._lease.state) and self.status.format < FORMAT_VERSION
        self.checkpoint: list[Any] = msgpack.decode(self._lease.state) if self._lease.state else []
        if self.is_old and self.status.format == 1 and name.stage != "route":
            self.checkpoint = _version_2_checkpoint(name.stage, self.checkpoint)
        self.values = OwnedValues(self.name, store)
        self.changes = Changes(self._lease.state, self._old_status)

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        """It commits on the way, between two values."""
        for pair in self.store.scan(self.name, prefix):
            yield pair
            if self.values.unwritten_bytes > _COMMIT_BYTES:
                self.commit()

    def query(self, key: str) -> Query:
        return _query(*self.values.fetch([QUERY_PREFIX + key, RATES_PREFIX + key]))

    def commit(self) -> None:
        changes = self.changes
        changes.owned = self.values.take_writes()
        if changes.owned or changes.open_state or changes.status != self._old_status:
            self.store.commit(Commit(self._lease, self._lease.offset or 0, changes, self._lease.outbox))
        self.changes = Changes(changes.checkpoint, changes.status)
        self._on_step()

    def finish(self) -> None:
        if self.is_old:
            for key, through_ms in msgpack.decode(self._old_status).get("linked_sessions", {}).items():
                self.status.linked_sessions[key] = Forget("session", key, through_ms, app=EVERY_APP)
            self.status.format = FORMAT_VERSION
            self.changes.checkpoint = pack(self.checkpoint)
            self.changes.status = pack(self.status)
        self.commit()


def _version_2_checkpoint(stage: str, fields: list[Any]) -> list[Any]:
    (watermarks, next_seq), *rest = [fields] if stage == "ranker" else fields
    if stage == "sessions":
        # The time at which a log ended is now read from the watermarks, which leaves only whether it has.
        rest[3:] = [closing_ms is not None for closing_ms in rest[3:]]
    elif stage == "queries":
        # Examples are now sampled in the sessions stage.
        del rest[0]
    return [watermarks, [next_seq], *rest]


# Apps and rankers


def _value(key: str, raw: bytes) -> bytes:
    if key.startswith("a:") and (fields := _PLAIN.decode(raw))[0] != 3:
        # Version 2 has the app's rhythm after these fields.
        return pack([3, *fields[1:7]]) if fields[0] == 2 else _version_1_app(*fields)
    if key.startswith("r:"):
        return _ranker(*_PLAIN.decode(raw))
    if key.startswith("p:"):
        with suppress(msgspec.DecodeError):
            schema.RATES_CODEC.decode(raw)
            return raw
        return _version_1_app_rates(raw)
    return raw


def _version_1_app(app: str, quality: Any, summary: list[Any], _quota: Any, *rest: Any) -> bytes:
    """It has no tag, and holds a quota that has moved to the sessions stage. It counts only minutes."""
    for step_ms in (HOUR, DAY):
        totals: dict[int, list[int]] = {}
        for time_ms, counts in summary[2].items():
            total = totals.setdefault(time_ms - time_ms % step_ms, [0, 0])
            total[0] += counts[0]
            total[1] += counts[1]
        summary.append(totals)
    return pack([3, app, quality, summary, *rest])


def _ranker(view: dict[str, Any], model: Any, experiment: Any = None, *rest: Any) -> bytes:
    """Version 1 has each arm's totals in the view, and no experiment. Neither counts people, so sessions stand in."""
    if experiment is None:
        arms = view["arms"].items()
        earlier = {name: [0, arm["pages"], 0, arm["satisfied"], arm["reciprocal_rank"], 0, 0] for name, arm in arms}
        experiment = [None, {}, earlier]
    for row in (*experiment[2].values(), *(row for rows in experiment[1].values() for row in rows.values())):
        row[7:] = row[7:] or row[:1]
    return pack([view, model, experiment, *rest])


def _version_1_app_rates(raw: bytes) -> bytes:
    """It is an array with a row for the total and for each result: its key, satisfied clicks and examinations."""
    rows = np.frombuffer(raw).reshape(-1, 3)
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    counts = np.column_stack([rows[:, 1], np.zeros(len(rows)), rows[:, 2]])
    return pack([rows[:, 0].astype("<u8").tobytes(), counts.astype("<f4").tobytes()])


# Queries


def _upgrade_queries(
    store: Store, topology: Topology, tasks: list[_OldTask], settings: PipelineSettings
) -> dict[str, int]:
    """Returns the earliest time that each app is known to have had traffic."""
    first_ms: dict[str, int] = {}
    # Version 2 handed a query to its new task through a shared key.
    handed_over = dict(store.scan("", "o:"))
    moved: list[tuple[_OldTask | None, str, Query]] = [(None, "", _query(raw)) for raw in handed_over.values()]
    for task in tasks:
        for key, raw in task.scan(GOALS_PREFIX):
            if (view := schema.GOALS_CODEC.decode(raw)).query != normal_query(view.query):
                moved.append((task, key[2:], task.query(key[2:])))
    for old_task, old_key, query in moved:
        if state := query.state:
            _move_query(query, state, old_task, old_key, tasks[topology.key_partition(_key_of(state))])
    store.put(*(Write(key, b"") for key in handed_over))
    for task in tasks:
        _index_queries(task, first_ms)
    return first_ms


def _move_query(query: Query, state: QueryState, old_task: _OldTask | None, old_key: str, task: _OldTask) -> None:
    """Version 1 folded case in fewer scripts. Two spellings' models cannot be added together, so the busier stays."""
    view = state.view
    key = _key_of(state)
    retraction = GoalView(view.app, view.query, view.version + 1, view.time_ms).update()
    present = task.query(key).state
    if not present or present.sessions < state.sessions:
        view.query = normal_query(view.query)
        view.version = max(view.version, present.view.version if present else 0) + 1
        task.values.write(QUERY_PREFIX + key, schema.compress(pack(query)))
        task.values.write(GOALS_PREFIX + key, schema.compress(pack(state.for_serving())))
        _publish(task, view.update())
        task.commit()
    if old_task:
        for prefix in (QUERY_PREFIX, GOALS_PREFIX, RATES_PREFIX):
            old_task.values.delete(prefix + old_key)
        _publish(old_task, retraction)
        old_task.commit()


def _publish(task: _OldTask, update: Any) -> None:
    checkpoint = convert(task.checkpoint, schema.QueriesCheckpoint)
    checkpoint.unpublished.append(update)
    task.checkpoint = msgpack.decode(pack(checkpoint))


def _index_queries(task: _OldTask, first_ms: dict[str, int]) -> None:
    """Queries used to expire by their keys' lives. Now they last, and are expired through the index."""
    values = task.values
    index = QueryIndexWriter(values)
    for key, _ in task.scan(schema.INDEX_PREFIX):
        values.delete(key)
    task.commit()
    for key, raw in task.scan(RATES_PREFIX):
        if not values.fetch([QUERY_PREFIX + key[2:]])[0]:
            values.write(QUERY_PREFIX + key[2:], pack(_query(None, raw)))
    task.commit()
    for key, raw in task.scan(QUERY_PREFIX):
        query = _query(raw, *values.fetch([RATES_PREFIX + key[2:]]))
        state = query.state
        if not (state or query.rates.stored):
            values.write(key, pack(query), RARE_QUERY_MS)
            continue
        values.write(key, schema.compress(pack(query)))
        values.write(RATES_PREFIX + key[2:], pack(query.rates.stored or StoredRates()))
        index.put(key[2:], ListedQuery.of(query))
        if not state:
            continue
        values.write(GOALS_PREFIX + key[2:], schema.compress(pack(state.for_serving())))
        starts_ms = [period.start_ms for period in state.history.periods[:1]]
        first_ms[state.view.app] = min(first_ms.get(state.view.app, NEVER), state.last_ms, *starts_ms)
    index.flush()
    for key, raw in task.scan(schema.APP_PREFIX):
        app = schema.APP_CODEC.decode(raw)
        first_ms[app.app] = min([first_ms.get(app.app, NEVER), *app.summary.days])
        if first_ms[app.app] < app.seen_ms:
            app.active.add(first_ms[app.app], app.seen_ms)
        app.summary.drop_queries(lambda query: query != normal_query(query))
        values.write(key, pack(app))
    task.commit()


def _key_of(state: QueryState) -> str:
    return name_key(state.view.app, normal_query(state.view.query))


def _query(raw: bytes | None, raw_rates: bytes | None = None) -> Query:
    """A query's goals and its rates used to be stored apart."""
    fields = _PLAIN.read(raw)
    if fields and fields[0] == 2:
        return convert(fields, Query)
    if fields and fields[0] == 1:
        fields[13][2:3] = [_last_change(fields[13][2][0])]
        # These are the two quotas.
        del fields[15:16], fields[5]
    query = Query(convert(fields, RareQuery | QueryState | None), QueryRates(schema.RATES_CODEC.read(raw_rates)))
    if state := query.state:
        query.rates.stored = query.rates.stored or _rates_from_goals(state)
        if state.method_state and state.method == "mixture":
            state.method_state = _mixture(msgpack.decode(state.method_state), state)
        elif state.method_state and state.method == "river":
            state.method_state = _river(state.method_state)
    query.last_ms = max(query.goals.last_ms if query.goals else 0, (query.rates.stored or StoredRates()).decayed_ms)
    return query


def _last_change(moves: list[list[Any]]) -> list[Any] | None:
    """Each goal's part in a change used to be kept apart, as time, impression, goal, whether it rose, and share."""
    last = [move for move in moves if move[:2] == moves[-1][:2]]
    after = {move[2]: move[4] for move in last}
    before = {move[2]: float(not move[3]) for move in last}
    return [before, after, *last[0][:2]] if last else None


def _mixture(fields: list[Any], state: QueryState) -> bytes:
    """Version 1 has no clusters of sessions, so River catches up on the window. Nor has it trials."""
    fields += [b"", None, False][len(fields) - 9 :]
    vectors = state.results.vectors(state.view.query)
    if not fields[9]:
        river = RiverMethod(MethodContext(lambda: vectors, AppStats()), samples=True)
        for entry, _ in ImpressionWindow(convert(fields[0], StoredWindow)):
            river.learn_pattern(entry.pattern, entry.earlier, 1)
        fields[9] = river.snapshot()
    model = fields[1] and convert(fields[1], MixtureModel)
    if model and model.goals > 1 and not (fields[10] or fields[11] or any(vectors.values())):
        # A split that has no text to stand on keeps its goals, unless it now loses its trial.
        rates = {known.slot: known.clicks / max(known.examinations, 1) for known in state.results.by_id.values()}
        fields[10] = Trial(model, {slot: rates.get(slot, 0.0) for slot in model.goal_of}, PROOF, is_proven=True)
    return pack(fields)


def _river(raw: bytes) -> bytes:
    """Version 1 holds only the clusters, in which every session added to its results' own terms."""
    micros = msgpack.decode(raw)
    if len(micros) > 1 and isinstance(micros[1], dict):
        return raw
    sessions: defaultdict[int, float] = defaultdict(float)
    for weight, terms in micros:
        own = {int(term[1:]): value for term, value in terms.items() if term.startswith("#")}
        for slot, value in own.items():
            sessions[slot] += weight * value / sum(own.values())
    return pack([micros, sessions])


def _rates_from_goals(state: QueryState) -> StoredRates:
    """In version 1 a query's click rates are part of its goals, and have no key of their own."""
    results = state.results.by_id
    table = RateTable()
    counts = np.reshape([(one.satisfied, one.clicks, one.examinations) for one in results.values()], (-1, 3))
    table.add([Batch.of(*with_total(hashes(results), counts), state.last_ms)], DAY, ALWAYS, MAX_QUERY_ROWS)
    return table.snapshot()


def upgrade_entries(entries: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, bytes]]:
    """Takes one app's part of an export. Where it gives a key twice, the later value stands."""
    parts: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
    for key, raw in entries:
        if key.startswith((QUERY_PREFIX, RATES_PREFIX)):
            parts[key[2:]][key[:2]] = raw
        else:
            yield key, _value(key, raw)
    sessions: dict[str, int] = {}
    for key, of_query in parts.items():
        query = _query(of_query.get(QUERY_PREFIX), of_query.get(RATES_PREFIX))
        if state := query.state:
            key = _key_of(state)
            state.view.query = normal_query(state.view.query)
        if (count := state.sessions if state else 0) > sessions.get(key, -1):
            sessions[key] = count
            yield QUERY_PREFIX + key, schema.compress(pack(query))


# Sessions


class _OldHeader(Struct, array_like=True):
    app: str
    id: str
    user: str = ""
    version: int = 0
    counters: Counters | None = None
    closed_impressions: list[tuple[str, int]] = []
    closed_events: int | list[tuple[int, int]] = 0
    """Version 1 has their fingerprints and times here."""
    forget_ms: int = 0
    encodings: dict[int, bytes] | None = None
    client: str = ""
    first_click_ms: int = NO_TIME
    counts_as_traffic: bool = True
    earlier_users: list[str] = []
    revision: int = 0
    signal_credit: int = 0
    owes_signal: bool = False
    log: int | None = None
    strays_ms: tuple[int, ...] = ()
    held_until_ms: int = NO_TIME
    timing: int = 0
    is_behind: bool = False
    closed_timeline: bytes = b""


def _upgrade_sessions(task: _OldTask, settings: PipelineSettings, first_ms: dict[str, int]) -> None:
    rules = settings.session
    clock_ms = task.status.clock_ms
    keep_ms = max(rules.late_after_ms, settings.retention.query_retention_ms) + 2 * DAY
    for key, raw in task.scan("d:"):
        # A minute's fingerprints were in several parts.
        if key.count(":") == 3:
            whole = key.rpartition(":")[0]
            task.values.write(whole, (task.values.fetch([whole])[0] or b"") + raw, keep_ms)
            task.values.delete(key)
    for number, raw in enumerate(list(task.store.open_state(task.name)), 1):
        if (fields := _PLAIN.decode(raw))[0] != Session.__struct_config__.tag:
            header = convert(fields[0], _OldHeader)
            session = _session(header, convert(fields[1], list[Event]), rules)
            task.changes.open_state[schema.session_key(session.app, session.id)] = pack(session)
            task.changes.counters.append(
                CountersWrite(session.app, session.id, session.version, session.counters, HOUR)
            )
            for mark, time_ms in header.closed_events if isinstance(header.closed_events, list) else ():
                key = schema.seen_key(session.app, time_ms // MINUTE)
                marks = (task.values.fetch([key])[0] or b"") + (mark ^ fingerprint(session.id)).to_bytes(8, "little")
                task.values.write(key, marks, keep_ms)
        if not number % 1000:
            task.commit()
    task.commit()
    watermarks, deduplicator, sent, traffic, erased, *rest = task.checkpoint
    defaults: list[Any] = [False, [], {}]
    is_closing, sampler, apps, *_ = rest + defaults[len(rest) :]
    for reports in traffic[0].values():
        for report in reports.values():
            del report[7:8]
    memory = {}
    for app in {*apps, *first_ms}:
        spans = Spans()
        for minute in (int(key.rpartition(":")[2], 16) for key, _ in task.scan(f"d:{app_scope(app)}:")):
            spans.add(minute * MINUTE, (minute + 1) * MINUTE, HOUR)
        memory[app] = AppMemory(Spans([(0, clock_ms - rules.session_timeout_ms)]), {wall_ms() // DAY: spans})
        forgotten = 0, clock_ms - _VERSION_1_MEMORY_MS
        if task.status.format > 1:
            forgotten = first_ms.get(app, 0), apps[app][2] - 1 if app in apps else NO_TIME
        if forgotten[0] < forgotten[1]:
            memory[app].forgotten.add(*forgotten)
    task.checkpoint = [watermarks, deduplicator, sent, traffic, erased, is_closing, sampler, [], memory]


def _session(header: _OldHeader, events: list[Event], rules: SessionRules) -> Session:
    """What the old release has published is closed again, to no effect, so that only what differs is published."""
    session = Session(header.app, header.id, client=header.client, log=header.log, due=NO_MOMENT)
    publisher = Publisher(rules, Tally(Counter()), Outlet())
    for event in convert(msgpack.decode(header.closed_timeline)[0], list[Event]) if header.closed_timeline else ():
        session.add(event)
    for closing in reversed(closings(session, assemble(session.events, rules))):
        publisher.close(session, closing, 0)
    for event in events:
        session.add(event)
        if event.time_ms < session.closed[0]:
            session.reopen(0)
    for window in assemble(session.events, rules):
        for search in window.searches:
            name = search.impression.id, search.impression.time_ms
            if name in header.closed_impressions and name not in session.lists:
                at_ms = min(search.closes_ms, window.closes_ms)
                publisher.close(session, ((at_ms, at_ms, 0), window, search), 0)
    # Each is named before all of its events, and the latest last.
    users = [user for user in (*header.earlier_users, header.user) if user]
    session.users = tuple(enumerate(users, -len(users)))
    session.counters = header.counters
    session.version = header.version
    session.revision = max(session.revision, header.revision, header.version)
    session.owes_signal = header.owes_signal
    session.encodings = header.encodings
    session.counts_as_traffic = header.counts_as_traffic
    session.is_late = header.timing == 1
    session.strays_ms = header.strays_ms
    return session


def _upgrade_searches(task: _OldTask) -> None:
    """Version 1's UBI events name no user, and only their search does."""
    for search in map(schema.UBI_SEARCH_CODEC.decode, task.store.open_state(task.name)):
        search.events = [msgspec.structs.replace(event, user=search.user) for event in search.events]
        task.changes.open_state[schema.session_key(search.app, search.id)] = pack(search)


# Messages between stages


def upgrade_envelope(stage: str, raw: bytes, version: int) -> bytes:
    if version == FORMAT_VERSION or stage in ("join", "sessions"):
        return raw
    envelope = _PLAIN.decode(raw)
    for record in envelope[2]:
        if stage == "ranker":
            if version == 1 and record[1] and record[1][7]:
                record[1] = _version_1_example(record[1])
        elif record[0] == 0:
            record[3] = _closed_impression(record[3], version)
        elif record[0] == 2:
            del record[3][7:8]
    return pack(envelope)


def _version_1_example(fields: list[Any]) -> list[Any]:
    """Its features have no names. They are the first of version 2's, followed by any encoders'."""
    matrix = np.frombuffer(fields[7], "<f4").reshape(len(fields[3]), -1)[:, :_VERSION_1_FEATURES]
    return [*fields[:7], matrix.tobytes(), list(FEATURES)[: matrix.shape[1]]]


def _closed_impression(fields: list[Any], version: int) -> list[Any]:
    del fields[7]
    if version > 1:
        _, is_behind, is_followed = fields[10:]
        return [*fields[:10], is_behind, False, is_followed]
    # In version 1 every closed impression carries its history, from which the ranker counted the session's clicks.
    counters = Counters()
    for past in convert(fields[5], list[PastImpression]):
        for click in past.clicks:
            counters.add(past.impression, click.position, click.satisfied)
    return [*fields[:8], RankerUse.EXAMPLE, counters]
