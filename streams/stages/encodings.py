"""What slow encoders make of each text: written once by the route stage, and read wherever features are computed."""

from collections.abc import Mapping, Sequence
from typing import Final

import msgspec

from models.keys import record_id
from models.options import DAY
from models.ranking.encoders.base import Encoder, EncoderInput, Prepared, Role
from streams.stages.base import pack
from streams.stores.base import Address, Reader, Write

_KEEP_MS: Final = 7 * DAY
_STORED: Final = msgspec.msgpack.Decoder(tuple[int, bytes])

Wanted = dict[tuple[Encoder, EncoderInput, Role], Address]


def wanted_encodings(app: str, encoders: Sequence[Encoder], query: str, results: Sequence[EncoderInput]) -> Wanted:
    texts: list[tuple[EncoderInput, Role]] = [
        (EncoderInput(query), "query"),
        *((result, "result") for result in results),
    ]
    return {
        (encoder, text, role): Address("shared", key=f"e:{record_id(app, encoder.version, text.sentence())}")
        for encoder in encoders
        if encoder.slow
        for text, role in texts
        if text.sentence()
    }


def prepared(wanted: Wanted, stored: Sequence[bytes | None], before_ms: int) -> Prepared:
    """Learning must see only what a request at that time would have found."""
    found = {name: _STORED.decode(raw) for name, raw in zip(wanted, stored, strict=True) if raw}
    return {name: vector for name, (since_ms, vector) in found.items() if since_ms < before_ms}


def read_prepared(store: Reader, wanted: Wanted, before_ms: int) -> Prepared:
    return prepared(wanted, store.fetch(list(wanted.values())), before_ms) if wanted else {}


class EncodingWriter:
    def __init__(self, store: Reader, encoders: Sequence[Encoder]) -> None:
        self.encoders = [encoder for encoder in encoders if encoder.slow]
        self._store = store
        self._writes: dict[str, Write] = {}

    def add(self, app: str, query: str, results: Sequence[EncoderInput], time_ms: int) -> None:
        self._encode(wanted_encodings(app, self.encoders, query, results), time_ms, time_ms, _KEEP_MS)

    def add_item(self, app: str, item: EncoderInput, wall_ms: int, keep_ms: int) -> None:
        self._encode(wanted_encodings(app, self.encoders, "", [item]), 0, wall_ms, keep_ms)

    def take_writes(self) -> list[Write]:
        writes, self._writes = self._writes, {}
        return list(writes.values())

    def _encode(
        self, wanted: Mapping[tuple[Encoder, EncoderInput, Role], Address], since_ms: int, time_ms: int, keep_ms: int
    ) -> None:
        """An item is written again, to last as long as the item does."""
        new = {name: address for name, address in wanted.items() if address.key not in self._writes}
        for ((encoder, text, role), address), raw in zip(
            new.items(), self._store.fetch(list(new.values())), strict=True
        ):
            if raw is None or not since_ms:
                value = pack((since_ms, _STORED.decode(raw)[1] if raw else encoder.quantised(text, role)))
                self._writes[address.key] = Write(address.key, value, time_ms, keep_ms)
