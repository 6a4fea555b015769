"""The route stage: validates one input partition, stores its text, and re-keys its events by session."""

from collections.abc import Iterable
from typing import Any

import msgspec

from models.encoders.base import Readable
from models.events import NEVER, Impression
from models.records import Source
from streams.encoders.library import built_in
from streams.errors import BadRecordError
from streams.formats import native
from streams.formats.validate import Item, readable, reject, validate
from streams.settings import PipelineSettings
from streams.stages.base import Stage, Status, pack
from streams.stages.encodings import EncodingWriter
from streams.stages.messages import Envelope, Hop, Routed
from streams.stages.texts import TextWriter
from streams.stages.topology import TaskId, Topology
from streams.stages.watermarks import Close, Mark, PartitionClock
from streams.stores.base import Changes, Reader


class _State(msgspec.Struct, array_like=True, gc=False):
    clock: PartitionClock
    heard_ms: int = 0
    idle_as_of_ms: int = 0
    close: Close = Close()
    watched_since_ms: int = 0


class RouteStage(Stage):
    def __init__(
        self,
        task: TaskId,
        topology: Topology,
        settings: PipelineSettings,
        state: bytes,
        status: Status,
        store: Reader,
        kind: str | None,
    ) -> None:
        """`kind` is the input that this partition's topic carries, or None if it carries all of them."""
        super().__init__(status)
        self._topology = topology
        self._settings = settings.clock
        self._kind = kind
        self._state = msgspec.msgpack.decode(state, type=_State) if state else _State(PartitionClock())
        self._texts = TextWriter(settings.retention)
        self._encodings = EncodingWriter(store, list(map(built_in, settings.ranking.encoder)))
        self._item_retention_ms = settings.retention.item_retention_ms
        self._hop: Hop[Routed] = Hop(str(task), topology.sessions)
        self.clock_limit_ms = NEVER

    @property
    def clock_ms(self) -> int:
        return self._state.clock.time_ms

    @property
    def heard_ms(self) -> int:
        """Wall time of the latest event."""
        return self._state.heard_ms

    def process(self, records: Iterable[tuple[int, Source, bytes]], wall_ms: int) -> None:
        """Takes records, each with its offset and source."""
        state, clock = self._state, self._state.clock
        latest_ms = wall_ms + self._settings.future_after_ms
        self._texts.note_wall(wall_ms)
        for offset, source, raw in records:
            self.counts["records"] += 1
            app = native.DEFAULT_APP
            try:
                written = native.decode_event(raw, self._kind)
                app = native.app_of(written.app)
                valid = validate(written, latest_ms)
            except BadRecordError as error:
                self._reject(reject(error, raw, source, clock.time_ms, app))
                continue
            if isinstance(valid, Item):
                self.counts["items"] += 1
                self._texts.add_item(valid, wall_ms)
                if self._encodings.encoders:
                    text = Readable.of(valid.id, valid.text.title, valid.text.snippet)
                    self._encodings.add_item(app, text, wall_ms, self._item_retention_ms)
                continue
            event = valid.event
            state.heard_ms, state.idle_as_of_ms = wall_ms, 0
            clock.observe(event.time_ms, valid.session, self.clock_limit_ms)
            if valid.listed and isinstance(event, Impression):
                self._store_text(app, event, valid.listed)
            routed = Routed(offset, clock.time_ms, app, valid.session, valid.user, event, source, raw)
            self._hop.add(self._topology.session_partition(app, valid.session), routed)

    def caught_up(self, wall_ms: int) -> None:
        """Everything that had reached the partition by this wall time has been processed."""
        state = self._state
        state.watched_since_ms = state.watched_since_ms or wall_ms
        # Items have no times, so there is nothing to wait for on their topic but its backlog.
        silent_since_ms = state.heard_ms or (0 if self._kind == "items" else state.watched_since_ms)
        if wall_ms - silent_since_ms >= self._settings.idle_after_ms:
            state.idle_as_of_ms = wall_ms

    def close(self, close: Close) -> None:
        self._state.close = max(self._state.close, close)

    def take_changes(self) -> Changes:
        return Changes(
            pack(self._state), self._status(), shared=self._texts.take_writes() + self._encodings.take_writes()
        )

    def _store_text(self, app: str, shown: Impression, listed: list[native.ResultIn]) -> None:
        if any(shown.texts):
            self._texts.add_texts(shown, listed, self._state.clock.time_ms)
        if self._encodings.encoders:
            texts = zip(shown.results, map(readable, listed), strict=True)
            self._encodings.add(app, shown.query, [Readable.of(n, t.title, t.snippet) for n, t in texts], shown.time_ms)

    def _take_envelopes(self, broadcast: bool) -> list[tuple[int, Envelope[Any]]]:
        state = self._state
        latest_ms = min(state.clock.latest_ms, self.clock_limit_ms)
        return self._hop.take(
            Mark(self.clock_ms, latest_ms, state.heard_ms, state.idle_as_of_ms, state.close), broadcast
        )
