"""Results' text and the catalogue: stored once by the route stage, read by those after it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Final

from models.events import NO_TEXT, Impression, Text
from streams.formats.native import ResultIn
from streams.formats.validate import Item, readable
from streams.settings import Retention
from streams.state.schema import TEXT_CODEC, catalogue_address, item_address, pack, read_item, text_address
from streams.state.store import Reader, Write

_REMEMBERED_TEXTS: Final = 100_000
_READ_TEXTS: Final = 5000


class TextWriter:
    """Writes each distinct text under its hash, and again only when its stored copy is getting old."""

    def __init__(self, retention: Retention) -> None:
        self._retention = retention
        self._refresh_ms = retention.text_retention_ms // 3
        self._written_ms: dict[int, int] = {}
        self._since_wall_ms = 0
        self._writes: dict[str, Write] = {}
        self._updates: dict[str, list[Item]] = {}

    def note_wall(self, wall_ms: int) -> None:
        # Redis expires by the wall clock, however slowly event time moves.
        if wall_ms - self._since_wall_ms > self._refresh_ms or len(self._written_ms) > _REMEMBERED_TEXTS:
            self._written_ms = {}
            self._since_wall_ms = wall_ms

    def add_texts(self, impression: Impression, listed: list[ResultIn], clock_ms: int) -> None:
        time_ms = max(impression.time_ms, clock_ms)
        stale_ms = time_ms - self._refresh_ms
        written_ms = self._written_ms
        if min(map(written_ms.get, impression.texts, repeat(stale_ms))) > stale_ms:
            return
        for text_hash, result in zip(impression.texts, listed, strict=True):
            if text_hash != NO_TEXT and written_ms.get(text_hash, stale_ms) <= stale_ms:
                written_ms[text_hash] = time_ms
                self._write(
                    text_address(text_hash).key, pack(readable(result)), time_ms, self._retention.text_retention_ms
                )

    def add_item(self, item: Item, wall_ms: int) -> None:
        key = item_address(item.app, item.id).key
        keep_ms = self._retention.item_retention_ms
        updates = self._updates.setdefault(key, [])
        updates.append(item)
        # An item has no time of its own.
        self._writes[key] = Write(key, b"", wall_ms, keep_ms, partial(_updated, updates))
        if not item.is_deleted:
            self._write(catalogue_address(item.app).key, b"1", wall_ms, keep_ms)

    def item_text(self, item: Item, store: Reader) -> Text | None:
        """What the catalogue will hold of an item once the updates that have been added are written."""
        address = item_address(item.app, item.id)
        return TEXT_CODEC.read(_updated(self._updates[address.key], store.fetch([address])[0]))

    def take_writes(self) -> list[Write]:
        writes = list(self._writes.values())
        self._writes = {}
        self._updates = {}
        return writes

    def _write(self, key: str, value: bytes, time_ms: int, keep_ms: int) -> None:
        self._writes[key] = Write(key, value, time_ms, keep_ms)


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
        """A `DomainLookup`."""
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

    def _catalogued(self, app: str) -> bool:
        if app not in self._has_catalogue:
            self._has_catalogue[app] = bool(self._store.fetch([catalogue_address(app)])[0])
        return self._has_catalogue[app]
