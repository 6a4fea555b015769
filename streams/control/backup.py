"""Export and import: takes learned state out of a store, and readies it for the tasks of another."""

import gzip
import secrets
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, starmap
from pathlib import Path
from typing import Final, cast

import msgspec

from models.events import NEVER
from models.keys import app_scope
from models.options import DAY
from streams.control.operator import is_more_cautious, stored_switch, switch_write
from streams.errors import GoalstreamError
from streams.formats.outputs import explained
from streams.settings import PipelineSettings
from streams.state.commands import EVERY_APP, Command, Freeze, Import
from streams.state.migrations import upgrade_entries
from streams.state.schema import (
    APP_CODEC,
    APP_PREFIX,
    CATALOGUE_PREFIX,
    CLICK_STATS_CODEC,
    ITEM_PREFIX,
    MODEL_PREFIX,
    MODEL_VERSION_PREFIX,
    QUERY_PREFIX,
    SESSION_CODEC,
    SWITCH_PREFIX,
    ImportPart,
    Topology,
    app_rates_key,
    click_stats_key,
    manifest_key,
    pack,
    part_key,
    ranker_key,
    read_status,
    status_address,
    switch_address,
    weights_key,
)
from streams.state.store import LASTING_MS, Address, Reader, Store, Write
from streams.state.versions import FORMAT_VERSION, check_format


class _Head(msgspec.Struct, tag="goalstream-export"):
    """An export is a file of gzipped JSON lines, between this head and a tail."""

    format: int


class App(msgspec.Struct, tag="app"):
    """The entries that follow are this app's. Those before the first app are shared."""

    name: str
    learned_ms: int
    """Pages shown up to this time have been learned."""
    skip_ms: int
    """Events up to this time need not be read at all."""
    frozen: bool = False
    freezes_new_apps: bool = False
    active: list[tuple[int, int]] = []
    """When it had traffic."""


class Entry(msgspec.Struct, tag="entry"):
    key: str
    value: bytes


class _Tail(msgspec.Struct, tag="end"):
    pass


_LINE: Final = msgspec.json.Decoder(App | Entry | _Tail)


def write_backup(path: Path, lines: Iterable[App | Entry]) -> None:
    """An earlier file of that name is replaced only by a whole one. Only its owner may read it."""
    with explained(path), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(0o600)
        with gzip.open(draft, "wb", compresslevel=3) as file:
            for part in ([_Head(FORMAT_VERSION)], lines, [_Tail()]):
                file.writelines(msgspec.json.encode(line) + b"\n" for line in part)
        draft.replace(path)


def read_backup(path: Path) -> Iterator[App | Entry]:
    try:
        with gzip.open(path) as file:
            check_format(version := msgspec.json.decode(file.readline(1000), type=_Head).format, str(path))
            for kind, lines in groupby(map(_LINE.decode, file), type):
                if kind is _Tail:
                    file.read()  # Checks the checksum.
                    return
                if kind is Entry and version < FORMAT_VERSION:
                    yield from starmap(Entry, upgrade_entries(map(msgspec.structs.astuple, lines)))
                else:
                    yield from cast(Iterator[App | Entry], lines)
        raise EOFError("it has no end")
    except (OSError, EOFError, zlib.error, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise GoalstreamError(f"{path} is not a whole goalstream export: {error}") from None


# Models come before their versions, so whoever sees a version finds its model.
_SHARED: Final = {ITEM_PREFIX: "items", CATALOGUE_PREFIX: "", MODEL_PREFIX: "trained models", MODEL_VERSION_PREFIX: ""}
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
        apps = _apps(store, topology, scope, settings.session.session_timeout_ms)
        yield from _switches(store, [head.name for head in apps], is_whole=not app)
        for head in apps:
            yield head
            yield from _entries(store, topology, head.name)
        if not counts:
            raise GoalstreamError("nothing has been learned there yet, so there is nothing to export")

    write_backup(path, _counted(lines(), counts))
    return counts


class Staging:
    """Puts an export where its new owners will find it. Nothing changes until its commands are given."""

    def __init__(self, store: Store, topology: Topology, path: Path, merge: bool, settings: PipelineSettings) -> None:
        self._store = store
        self._topology = topology
        self._parts: defaultdict[str, ImportPart] = defaultdict(list)
        self._sizes = Counter[str]()
        self._manifest = Counter[str]()
        self._keys: list[str] = []
        self._imports: list[Import] = []
        self.counts = Counter[str]()
        for _ in _counted(read_backup(path), self.counts):
            pass  # A damaged file is refused before anything is written.
        shared: list[Write] = []
        apps: list[App] = []
        switches: list[Entry] = []
        for line in read_backup(path):
            if isinstance(line, App):
                self._finish_app()
                apps.append(line)
                self._imports.append(
                    Import(secrets.token_hex(8), merge, line.learned_ms, line.skip_ms, line.active, app=line.name)
                )
            elif self._imports:
                self._add(line)
            elif line.key.startswith(SWITCH_PREFIX):
                switches.append(line)
            elif line.key[:2] in _SHARED:
                is_model = line.key[:2] in (MODEL_PREFIX, MODEL_VERSION_PREFIX)
                shared.append(
                    Write(line.key, line.value, LASTING_MS if is_model else settings.retention.item_retention_ms)
                )
                if len(shared) == _WRITES_AT_ONCE:
                    store.put(*shared)
                    shared.clear()
        store.put(*shared)
        self._finish_app()
        self.commands = [*self._keep_stopped(apps, switches), *self._imports]

    def _keep_stopped(self, apps: list[App], switches: list[Entry]) -> list[Command]:
        """Switches off and freezes what the export had so, but never the reverse: an import often follows an incident.

        What was set for every app is restored as that only where the store has no other apps to be affected.
        """
        store = self._store
        has_others = not {one.name for one in _apps(store, self._topology, "", 0)} <= {one.name for one in apps}
        every_app = switch_address(EVERY_APP).key
        kept = [
            switch_write(entry.key, entry.value.decode())
            for entry in switches
            if not (has_others and entry.key == every_app)
            and not is_more_cautious(stored_switch(store, entry.key), entry.value.decode())
        ]
        store.put(*kept)
        if apps and not has_others and all(one.frozen and one.freezes_new_apps for one in apps):
            return [Freeze(True, app=EVERY_APP)]
        return [Freeze(True, app=one.name) for one in apps if one.frozen]

    def clear(self) -> None:
        """Once every task has taken its part."""
        self._store.put(*(Write(key, b"") for key in reversed(self._keys)))

    def _add(self, entry: Entry) -> None:
        topology = self._topology
        app = self._imports[-1].app
        if entry.key.startswith(QUERY_PREFIX):
            tasks = [f"queries/{topology.key_partition(entry.key)}"]
        elif entry.key == click_stats_key(app):
            tasks = list(map(str, topology.query_tasks()))
        else:
            tasks = [topology.weights_address(app).task]
        for task in tasks:
            self._parts[task].append((entry.key, entry.value))
            self._sizes[task] += len(entry.value) + 1000
            if self._sizes[task] > _PART_BYTES:
                self._finish_part(task)

    def _finish_part(self, task: str) -> None:
        self._put(part_key(self._imports[-1].id, task, self._manifest[task]), self._parts.pop(task))
        self._manifest[task] += 1
        self._sizes[task] = 0

    def _finish_app(self) -> None:
        if self._imports:
            for task in list(self._parts):
                self._finish_part(task)
            # It expires first, so that it never names a part that has gone.
            self._put(manifest_key(self._imports[-1].id), dict(self._manifest), _STAGED_MS - DAY)
            self._manifest.clear()

    def _put(self, key: str, value: object, keep_ms: int = _STAGED_MS) -> None:
        self._store.put(Write(key, pack(value), keep_ms))
        self._keys.append(key)


def _apps(store: Reader, topology: Topology, scope: str, session_timeout_ms: int) -> list[App]:
    """Those that have learned something, or are frozen."""
    tasks = topology.query_tasks()
    freezes_new_apps = read_status(store.fetch([status_address(tasks[0])])[0]).freezes_new_apps
    apps: dict[str, App] = {}
    for task in tasks:
        for state in (APP_CODEC.decode(raw) for _, raw in store.scan(str(task), APP_PREFIX + scope)):
            app = apps.setdefault(state.app, App(state.app, 0, 0, freezes_new_apps=freezes_new_apps and not scope))
            app.learned_ms = app.skip_ms = max(app.learned_ms, state.seen_ms)
            app.frozen |= state.frozen
            app.active = sorted({*app.active, *state.active.bounds})
    stored = (SESSION_CODEC.decode(raw) for task in topology.session_tasks() for raw in store.open_state(str(task)))
    for name in {session.app for session in stored if session.due[1] != NEVER} & apps.keys():
        apps[name].skip_ms -= session_timeout_ms
    return [app for _, app in sorted(apps.items()) if app.learned_ms or app.frozen]


def _switches(store: Reader, apps: list[str], is_whole: bool) -> Iterator[Entry]:
    """Each app's is written out even if it comes from the switch for every app, so that it can be restored alone."""
    keys = {switch_address(app).key for app in apps}
    if is_whole:
        keys |= {key for key, _ in store.scan("", SWITCH_PREFIX)}
    for key in sorted(keys):
        if any(store.fetch([Address("shared", key=key), switch_address(EVERY_APP)])):
            yield Entry(key, stored_switch(store, key).encode())


def _entries(store: Reader, topology: Topology, app: str) -> Iterator[Entry]:
    tasks = list(map(str, topology.query_tasks()))
    ranker = topology.weights_address(app)
    # Each partition has its own estimate of how the app's users examine lists.
    if stats := [raw for raw in store.fetch([Address("owned", task, click_stats_key(app)) for task in tasks]) if raw]:
        yield Entry(click_stats_key(app), max(stats, key=lambda raw: CLICK_STATS_CODEC.decode(raw).sessions))
    keys = [key(app) for key in (ranker_key, weights_key, app_rates_key)]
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
