"""Takes learned state out of a store, and readies it for the tasks of another."""

import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final

import msgspec

from models.goals.mixture.click_model import ClickModelStats
from models.keys import app_scope
from models.options import DAY
from streams.errors import GoalstreamError
from streams.operations.backup_file import App, Entry, read_backup, write_backup
from streams.settings import PipelineSettings
from streams.stages.base import pack
from streams.stages.orders import Import
from streams.stages.query_states import STORED_APP
from streams.stages.sessions import STORED_SESSION
from streams.stages.staging import Part, manifest_key, part_key
from streams.stages.topology import QUERY_PREFIX, Topology, browsing_key, popularity_key, ranker_key, weights_key
from streams.stores.base import Address, Reader, Store, Write
from streams.stores.trained import KEEP_MS
from streams.wall import wall_ms

# Models come before their versions, so whoever sees a version finds its model.
_SHARED: Final = {"i:": "items", "c:": "", "m:": "trained models", "v:": ""}
_STAGED_MS: Final = 7 * DAY
_PART_BYTES: Final = 1_000_000
_WRITES_AT_ONCE: Final = 500


def export(store: Reader, topology: Topology, path: Path, app: str | None, settings: PipelineSettings) -> Counter[str]:
    """Of one app, or of all. Returns what it holds."""
    counts = Counter[str]()

    def lines() -> Iterator[App | Entry]:
        scope = app_scope(app) if app else ""
        for prefix in _SHARED:
            yield from (Entry(*pair) for pair in store.scan("", prefix + scope))
        for head in _apps(store, topology, scope, settings.session.session_timeout_ms):
            yield head
            yield from _entries(store, topology, head.name)
        if not counts:
            raise GoalstreamError("nothing has been learned there yet, so there is nothing to export")

    write_backup(path, _counted(lines(), counts))
    return counts


class Staging:
    """Puts an export where its new owners will find it. Nothing changes until its orders are given."""

    def __init__(self, store: Store, topology: Topology, path: Path, merge: bool, settings: PipelineSettings) -> None:
        self._store = store
        self._topology = topology
        self._parts: defaultdict[str, Part] = defaultdict(list)
        self._sizes = Counter[str]()
        self._manifest = Counter[str]()
        self._keys: list[str] = []
        self.orders: list[Import] = []
        self.counts = Counter[str]()
        for _ in _counted(read_backup(path), self.counts):
            pass  # A damaged file is refused before anything is written.
        shared: list[Write] = []
        for line in read_backup(path):
            if isinstance(line, App):
                self._finish_app()
                self.orders.append(Import(secrets.token_hex(8), merge, line.learned_ms, line.skip_ms, app=line.name))
            elif self.orders:
                self._add(line)
            elif line.key[:2] in _SHARED:
                keep_ms = KEEP_MS if line.key[0] in "mv" else settings.retention.item_retention_ms
                shared.append(Write(line.key, line.value, wall_ms(), keep_ms))
                if len(shared) == _WRITES_AT_ONCE:
                    store.put(*shared)
                    shared.clear()
        store.put(*shared)
        self._finish_app()

    def clear(self) -> None:
        """Once every task has taken its part."""
        self._store.put(*(Write(key, b"", 0, 0) for key in reversed(self._keys)))

    def _add(self, entry: Entry) -> None:
        topology, app = self._topology, self.orders[-1].app
        if entry.key.startswith(QUERY_PREFIX):
            tasks = [f"queries/{topology.key_partition(entry.key)}"]
        elif entry.key == browsing_key(app):
            tasks = list(map(str, topology.query_tasks()))
        else:
            tasks = [topology.weights_address(app).task]
        for task in tasks:
            self._parts[task].append((entry.key, entry.value))
            self._sizes[task] += len(entry.value) + 1000
            if self._sizes[task] > _PART_BYTES:
                self._finish_part(task)

    def _finish_part(self, task: str) -> None:
        self._put(part_key(self.orders[-1].id, task, self._manifest[task]), self._parts.pop(task))
        self._manifest[task] += 1
        self._sizes[task] = 0

    def _finish_app(self) -> None:
        if self.orders:
            for task in list(self._parts):
                self._finish_part(task)
            # It expires first, so that it never names a part that has gone.
            self._put(manifest_key(self.orders[-1].id), dict(self._manifest), _STAGED_MS - DAY)
            self._manifest.clear()

    def _put(self, key: str, value: object, keep_ms: int = _STAGED_MS) -> None:
        self._store.put(Write(key, pack(value), wall_ms(), keep_ms))
        self._keys.append(key)


def _apps(store: Reader, topology: Topology, scope: str, session_timeout_ms: int) -> list[App]:
    seen_ms: dict[str, int] = {}
    for task in topology.query_tasks():
        for state in (STORED_APP.decode(raw) for _, raw in store.scan(str(task), "a:" + scope)):
            seen_ms[state.app] = max(seen_ms.get(state.app, 0), state.seen_ms)
    sessions = (STORED_SESSION.decode(raw) for task in topology.session_tasks() for raw in store.residents(str(task)))
    still_open = {session.state.app for session in sessions if session.events}
    return [App(app, at, at - session_timeout_ms * (app in still_open)) for app, at in sorted(seen_ms.items()) if at]


def _entries(store: Reader, topology: Topology, app: str) -> Iterator[Entry]:
    tasks, ranker = list(map(str, topology.query_tasks())), topology.weights_address(app)
    # Each partition has learned the app's habits for itself.
    if stats := [raw for raw in store.fetch([Address("owned", task, browsing_key(app)) for task in tasks]) if raw]:
        yield Entry(
            browsing_key(app), max(stats, key=lambda raw: msgspec.msgpack.decode(raw, type=ClickModelStats).sessions)
        )
    keys = [key(app) for key in (ranker_key, weights_key, popularity_key)]
    stored = store.fetch([ranker._replace(key=key) for key in keys])
    yield from (Entry(key, raw) for key, raw in zip(keys, stored, strict=True) if raw)
    for task in tasks:
        yield from (Entry(*pair) for pair in store.scan(task, QUERY_PREFIX + app_scope(app)))


def _counted(lines: Iterable[App | Entry], counts: Counter[str]) -> Iterator[App | Entry]:
    names = {**_SHARED, QUERY_PREFIX: "queries"}
    for line in lines:
        if name := "apps" if isinstance(line, App) else names.get(line.key[:2]):
            counts[name] += 1
        yield line
