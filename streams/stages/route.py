"""The route stage: validates one input partition, stores its text, and re-keys its events by session."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from models.events import NEVER, NO_TIME, Erased, Event, Impression
from models.ranking.encoders.base import EncoderInput
from models.records import Source
from models.session.searches import Asked
from streams.encoders.library import built_in
from streams.errors import BadRecordError
from streams.formats import native, recognise
from streams.formats.translated import Translated
from streams.formats.validate import Item, SessionEvent, check_app, check_trusted, readable, reject, validate
from streams.stages.base import Stage, Start, pack
from streams.stages.encodings import EncodingWriter
from streams.stages.messages import Envelope, Hop, Routed, RoutedPiece
from streams.stages.orders import Import
from streams.stages.staging import Part
from streams.stages.texts import TextWriter
from streams.stages.watermarks import Close, Mark, PartitionClock
from streams.stores.base import Changes, Write

_MAX_COUNTS = 200


class _State(msgspec.Struct, array_like=True, gc=False):
    clock: PartitionClock
    heard_ms: int = 0
    idle_as_of_ms: int = 0
    close: Close = Close()
    watched_since_ms: int = 0
    joins: bool = False
    was_idle: bool = False
    """The clock may have run on without it."""
    first_seq: int = 0
    """The number of the record at offset 0, which is not 0 if the topic has been made anew."""
    imported_ms: dict[str, int] = {}
    """By app: events up to this time were replayed elsewhere."""


class RouteStage(Stage):
    def __init__(self, start: Start, kind: str | None = None) -> None:
        """`kind` is the input that this partition's topic carries, or None if it carries all of them."""
        super().__init__(start)
        settings, topology = self._settings, self._topology
        self._kind = kind
        self._timely_ms = settings.session.late_after_ms // 2
        self._formats = settings.formats
        self._to_join: Hop[RoutedPiece] = Hop(self._name, topology.join)
        self._state = start.decoded(_State) or _State(PartitionClock())
        self._texts = TextWriter(settings.retention)
        self._encodings = EncodingWriter(self._store, list(map(built_in, settings.ranking.encoder)))
        self._item_retention_ms = settings.retention.item_retention_ms
        self._hop: Hop[Routed] = Hop(self._name, topology.sessions)
        self.clock_limit_ms = self._limit_ms = NEVER

    @property
    def clock_ms(self) -> int:
        return self._state.clock.time_ms

    @property
    def heard_ms(self) -> int:
        """Wall time of the latest event."""
        return self._state.heard_ms

    def process(self, records: Iterable[tuple[int, Source, bytes]], wall_ms: int) -> None:
        """Takes records, each with its offset and source."""
        latest_ms = wall_ms + self._settings.clock.future_after_ms
        self._texts.note_wall(wall_ms)
        self._limit_ms, first_seq, read = min(self.clock_limit_ms, wall_ms), self._state.first_seq, 0
        for offset, source, raw in records:
            offset += first_seq
            try:
                try:
                    written = native.decode_event(raw, self._kind)
                except BadRecordError as error:
                    found = recognise.read_foreign(raw, error, self._kind, self._formats, latest_ms, wall_ms)
                    if found is None:
                        continue
                    self._take_foreign(found, offset, source, raw, wall_ms)
                else:
                    self._take(validate(written, latest_ms), offset, source, raw, wall_ms)
            except Exception as error:
                self._reject(reject(self._fault(error), raw, source, self.clock_ms, recognise.app_named(raw)))
            read += 1
        self.counts["records"] += read

    def caught_up(self, wall_ms: int) -> None:
        """Everything that had reached the partition by this wall time has been processed."""
        state = self._state
        state.watched_since_ms = state.watched_since_ms or wall_ms
        # Items have no times, so there is nothing to wait for on their topic but its backlog.
        silent_since_ms = state.heard_ms or (0 if self._kind == "items" else state.watched_since_ms)
        if wall_ms - silent_since_ms >= self._settings.clock.idle_after_ms:
            state.idle_as_of_ms, state.was_idle = wall_ms, True

    def close(self, close: Close) -> None:
        self._state.close, self._state.was_idle = max(self._state.close, close), True

    def renumber(self, read: int) -> None:
        """The topic has been made anew, after so many offsets had been read."""
        self._state.first_seq += read

    def _restore(self, order: Import, parts: Iterator[Part]) -> Iterator[None]:
        self._state.imported_ms[order.app] = order.skip_ms
        return iter(())

    def take_changes(self) -> Changes:
        return Changes(pack(self._state), self._status(), shared=self.take_shared())

    def take_shared(self) -> list[Write]:
        """The text that its envelopes name."""
        return self._texts.take_writes() + self._encodings.take_writes()

    def _take(self, valid: SessionEvent | Item, offset: int, source: Source, raw: bytes, wall_ms: int) -> None:
        check_app(valid.app, source)
        if type(valid) is Item:
            check_trusted(source)
            self.counts["items"] += 1
            self._texts.add_item(valid, wall_ms)
            if self._encodings.encoders:
                text = EncoderInput.of(valid.id, valid.text.title, valid.text.snippet)
                self._encodings.add_item(valid.app, text, wall_ms, self._item_retention_ms)
            return
        state, app, user = self._state, valid.app, valid.user
        event: Event | Erased = valid.event
        state.heard_ms, state.idle_as_of_ms = wall_ms, 0
        state.clock.observe(event.time_ms, source.client or valid.session, self._limit_ms)
        if state.imported_ms and event.time_ms <= state.imported_ms.get(app, NO_TIME):
            self._skip("(imported)")
            return
        if self._orders.forgotten:
            if through_ms := self._orders.forgets_person(app, valid.session, user, event.time_ms):
                event, user, raw = Erased(event.time_ms, through_ms), "", b""
            elif isinstance(event, Impression) and self._orders.forgets("query", app, event.query, event.time_ms):
                event.query, raw = "", b""
        if valid.listed and type(event) is Impression:
            self._store_text(app, event, valid.listed)
            # A list's text would double Kafka's traffic, and is wanted only if the list turns out to be late.
            if self._kind and event.time_ms > (wall_ms if state.was_idle else state.clock.time_ms) - self._timely_ms:
                raw = b""
        routed = Routed(offset, state.clock.time_ms, app, valid.session, user, event, source, raw)
        self._hop.add(self._topology.session_partition(app, valid.session), routed)

    def _take_foreign(self, found: Translated, offset: int, source: Source, raw: bytes, wall_ms: int) -> None:
        state, piece = self._state, found.piece
        check_app(found.app, source)
        self.counts["unusable_ids"] += found.unusable_ids
        if found.skipped:
            name = found.skipped[:60]
            self._skip(name if f"skipped.{name}" in self.counts or len(self.counts) < _MAX_COUNTS else "(others)")
        if found.hint and not source.client:
            self._texts.add_item(found.hint, wall_ms, if_absent=True)
        if found.event:
            self._take(found.event, offset, source, raw, wall_ms)
        if piece:
            state.heard_ms, state.idle_as_of_ms, state.joins = wall_ms, 0, True
            if not found.event and (not isinstance(piece, Asked) or piece.timed):
                state.clock.observe(piece.time_ms, source.client or found.search, self._limit_ms)
            if piece.time_ms <= state.imported_ms.get(found.app, NO_TIME):
                if not found.event:
                    self._skip("(imported)")
                return
            routed = RoutedPiece(
                offset, found.app, found.search, found.user, piece, source, b"" if found.event else raw
            )
            self._to_join.add(self._topology.search_partition(found.app, found.search), routed)

    def _store_text(self, app: str, shown: Impression, listed: list[native.ResultIn]) -> None:
        if any(shown.texts):
            self._texts.add_texts(shown, listed, self._state.clock.time_ms)
        if self._encodings.encoders:
            texts = zip(shown.results, map(readable, listed), strict=True)
            self._encodings.add(
                app, shown.query, [EncoderInput.of(n, t.title, t.snippet) for n, t in texts], shown.time_ms
            )

    def _take_envelopes(self, broadcast: bool) -> list[tuple[str, int, Envelope[Any]]]:
        state = self._state
        latest_ms = min(state.clock.latest_ms, self.clock_limit_ms, state.heard_ms)
        mark = Mark(
            self.clock_ms, latest_ms, state.heard_ms, state.idle_as_of_ms, state.close, state.joins, state.clock.witness
        )
        return [*self._to_join.take("join", mark, broadcast), *self._hop.take("sessions", mark, broadcast)]
