"""Results' text and the catalogue: stored once by the route stage, read by those after it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from msgspec.structs import replace

from models.events import NO_TEXT, Impression, Text
from models.ranking.features import merged_fields
from streams.formats.native import ResultIn
from streams.formats.validate import Item, readable
from streams.settings import PipelineSettings, Retention
from streams.state.schema import (
    TEXT_CODEC,
    TEXT_PREFIX,
    TEXTS_DROPPED,
    Topology,
    catalogue_address,
    item_address,
    pack,
    read_item,
    read_status,
    status_address,
    text_address,
)
from streams.state.store import LASTING_MS, Reader, Store, Write

_REMEMBERED_TEXTS: Final = 100_000
_READ_TEXTS: Final = 5000


class TextWriter:
    """Writes each distinct text under its hash, and again only when its stored copy is getting old."""

    def __init__(self, retention: Retention) -> None:
        self._retention = retention
        self._written = {NO_TEXT}
        self._since_ms = 0
        self._writes: dict[str, Write] = {}
        self._updates: dict[str, list[Item]] = {}

    def note_wall(self, wall_ms: int) -> None:
        if wall_ms - self._since_ms > self._retention.text_retention_ms // 3 or len(self._written) > _REMEMBERED_TEXTS:
            self._written = {NO_TEXT}
            self._since_ms = wall_ms

    def add_texts(self, impression: Impression, listed: list[ResultIn]) -> None:
        written = self._written
        if not written.issuperset(impression.texts):
            for text_hash, result in zip(impression.texts, listed, strict=True):
                if text_hash not in written:
                    written.add(text_hash)
                    self._write(text_address(text_hash).key, pack(readable(result)), LASTING_MS)

    def add_item(self, item: Item) -> None:
        key = item_address(item.app, item.id).key
        keep_ms = self._retention.item_retention_ms
        updates = self._updates.setdefault(key, [])
        updates.append(item)
        self._writes[key] = Write(key, b"", keep_ms, partial(_updated, updates))
        if not item.is_deleted:
            self._write(catalogue_address(item.app).key, b"1", keep_ms)

    def item_text(self, item: Item, store: Reader) -> Text | None:
        """What the catalogue will hold of an item once the updates that have been added are written."""
        address = item_address(item.app, item.id)
        return TEXT_CODEC.read(_updated(self._updates[address.key], store.fetch([address])[0]))

    def take_writes(self) -> list[Write]:
        writes = list(self._writes.values())
        self._writes = {}
        self._updates = {}
        return writes

    def _write(self, key: str, value: bytes, keep_ms: int) -> None:
        self._writes[key] = Write(key, value, keep_ms)


def drop_used_texts(store: Store, topology: Topology, settings: PipelineSettings, wall_ms: int) -> None:
    """Deletes the texts that learning has got past, and that no kept session could need. Most calls do nothing."""
    retention_ms = settings.retention.text_retention_ms
    if store.fetch([TEXTS_DROPPED])[0]:
        return
    store.put(Write(TEXTS_DROPPED.key, b"1", retention_ms // 3 + 1))
    tasks = [*topology.session_tasks(), *topology.query_tasks()]
    statuses = [read_status(raw) for raw in store.fetch(list(map(status_address, tasks)))]
    learned_ms = min(status.clock_ms for status in statuses)
    kept_ms = max(min(status.kept_from_ms for status in statuses), learned_ms - settings.session.late_after_ms)
    needed_ms = min(learned_ms, kept_ms) - settings.session.session_timeout_ms
    store.drop_older(TEXT_PREFIX, max(wall_ms - needed_ms, 0) + retention_ms)


def _updated(updates: list[Item], stored: bytes | None) -> bytes:
    text = TEXT_CODEC.read(stored)
    for item in updates:
        text = item.applied_to(text)
    return pack(text) if text else b""


class TextReader:
    """Looks text up when it is used. By then the clock has seen to it that the catalogue is in."""

    def __init__(self, store: Reader) -> None:
        self._store = store
        self._has_catalogue: dict[str, bool] = {}
        self._domains: dict[tuple[str, str], str] = {}
        self._texts: dict[int, Text] = {}
        """By hash. A text never changes, so it need be read only once."""

    def refresh(self) -> None:
        """Forgets what it has read: items may have come since."""
        self._has_catalogue.clear()
        self._domains.clear()

    def domains_of(self, app: str) -> Callable[[str], str] | None:
        """If the app has a catalogue, a function that gives a result's domain there, or ""."""
        return partial(self._domain_of, app) if self._catalogued(app) else None

    def _domain_of(self, app: str, item: str) -> str:
        if (app, item) not in self._domains:
            self._domains[app, item] = self.items(app, [item]).get(item, Text()).domain
        return self._domains[app, item]

    def items(self, app: str, names: Sequence[str]) -> dict[str, Text]:
        stored = (
            self._store.fetch([item_address(app, name) for name in names]) if names and self._catalogued(app) else []
        )
        return {name: read_item(raw) for name, raw in zip(names, stored, strict=False) if raw}

    def texts(self, app: str, impression: Impression, positions: Sequence[int]) -> dict[int, Text]:
        """The text at these positions: the list's own, or else the catalogue's."""
        found = {}
        addresses = {}
        for position in positions:
            text_hash = impression.texts[position]
            if text_hash in self._texts:
                found[position] = self._texts[text_hash]
            elif text_hash != NO_TEXT:
                addresses[position] = text_address(text_hash)
            elif self._catalogued(app):
                addresses[position] = item_address(app, impression.results[position])
        if len(self._texts) > _READ_TEXTS:
            self._texts.clear()
        for position, raw in zip(
            addresses, self._store.fetch(list(addresses.values())) if addresses else (), strict=True
        ):
            if raw:
                found[position] = TEXT_CODEC.decode(raw)
                if impression.texts[position] != NO_TEXT:
                    self._texts[impression.texts[position]] = found[position]
        return found

    def with_fields(self, app: str, impression: Impression, positions: Sequence[int]) -> dict[int, Text]:
        """Like `texts`, with each result's own fields over the catalogue's."""
        found = self.texts(app, impression, positions)
        if impression.fields or self._catalogued(app):
            names = [impression.results[position] for position in positions]
            own = impression.fields and [impression.fields[position] for position in positions]
            for position, fields in zip(positions, merged_fields(names, own, self.items(app, names)), strict=False):
                found[position] = replace(found.get(position, Text()), fields=fields)
        return found

    def _catalogued(self, app: str) -> bool:
        if app not in self._has_catalogue:
            self._has_catalogue[app] = bool(self._store.fetch([catalogue_address(app)])[0])
        return self._has_catalogue[app]
