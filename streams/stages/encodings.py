"""Encoders' vectors: those of slow encoders, which the route stage stores, and those that a session keeps."""

from collections.abc import Mapping, Sequence
from typing import Final

from models.events import Impression, Text
from models.options import DAY
from models.ranking.encoders.base import Encoder, EncoderInput, Prepared, Role, embedding_key
from models.sessions.session import Session
from models.sessions.window import Window
from streams.encoders.library import Encoders
from streams.stages.texts import TextReader
from streams.state.schema import ENCODING_CODEC, encoding_address, pack
from streams.state.store import Address, Reader, Write

_KEEP_MS: Final = 7 * DAY
_ENCODINGS_A_SESSION: Final = 64

Wanted = dict[tuple[Encoder, EncoderInput, Role], Address]


def wanted_encodings(app: str, encoders: Sequence[Encoder], query: str, results: Sequence[EncoderInput]) -> Wanted:
    texts: list[tuple[EncoderInput, Role]] = [
        (EncoderInput(query), "query"),
        *((result, "result") for result in results),
    ]
    return {
        (encoder, text, role): encoding_address(app, encoder.version, text.sentence())
        for encoder in encoders
        if encoder.slow
        for text, role in texts
        if text.sentence()
    }


def prepared(wanted: Wanted, stored: Sequence[bytes | None], before_ms: int) -> Prepared:
    """Learning must see only what a request at that time would have found."""
    found = {name: ENCODING_CODEC.decode(raw) for name, raw in zip(wanted, stored, strict=True) if raw}
    return {name: vector for name, (since_ms, vector) in found.items() if since_ms < before_ms}


def read_prepared(store: Reader, wanted: Wanted, before_ms: int) -> Prepared:
    return prepared(wanted, store.fetch(list(wanted.values())), before_ms) if wanted else {}


class EncodingWriter:
    def __init__(self, store: Reader, encoders: Sequence[Encoder]) -> None:
        self.encoders = [encoder for encoder in encoders if encoder.slow]
        self._store = store
        self._writes: dict[str, Write] = {}

    def add(self, app: str, query: str, results: Sequence[EncoderInput], time_ms: int) -> None:
        self._encode(wanted_encodings(app, self.encoders, query, results), time_ms, _KEEP_MS)

    def add_item(self, app: str, item: EncoderInput, keep_ms: int) -> None:
        self._encode(wanted_encodings(app, self.encoders, "", [item]), 0, keep_ms)

    def take_writes(self) -> list[Write]:
        writes = self._writes
        self._writes = {}
        return list(writes.values())

    def _encode(
        self, wanted: Mapping[tuple[Encoder, EncoderInput, Role], Address], since_ms: int, keep_ms: int
    ) -> None:
        """An item is written again, to last as long as the item does."""
        new = {name: address for name, address in wanted.items() if address.key not in self._writes}
        for ((encoder, text, role), address), raw in zip(
            new.items(), self._store.fetch(list(new.values())), strict=True
        ):
            if raw is None or not since_ms:
                value = pack((since_ms, ENCODING_CODEC.decode(raw)[1] if raw else encoder.quantised(text, role)))
                self._writes[address.key] = Write(address.key, value, keep_ms)


class SessionEncoder:
    """Encodes a session's latest queries and clicked results, so that no request has to."""

    def __init__(self, store: Reader, names: Sequence[str], texts: TextReader) -> None:
        self._store = store
        self._texts = texts
        self._library = Encoders(names)
        self._encoders: dict[str, list[Encoder]] = {}

    def refresh(self) -> None:
        self._encoders.clear()

    def encode(self, session: Session, window: Window) -> None:
        if session.app not in self._encoders:
            self._encoders[session.app] = self._library.current(session.app, self._store)
        known = session.encodings or {}
        session.encodings = {}
        for encoder in self._encoders[session.app]:
            for search in window.searches[-_ENCODINGS_A_SESSION:]:
                shown = search.impression
                key = embedding_key(encoder, "query", shown.query)
                session.encodings[key] = known.get(key) or encoder.quantised(
                    EncoderInput.of("", shown.query, ""), "query"
                )
                for joined in search.clicks[:_ENCODINGS_A_SESSION]:
                    key = embedding_key(encoder, "result", joined.result)
                    session.encodings[key] = known.get(key) or self._of_result(
                        encoder, session.app, shown, joined.position
                    )

    def _of_result(self, encoder: Encoder, app: str, shown: Impression, position: int) -> bytes:
        text = self._texts.texts(app, shown, [position]).get(position, Text())
        return encoder.quantised(EncoderInput.of(shown.results[position], text.title, text.snippet), "result")
