"""The route stage: validates one input partition, stores its text, and re-keys its events by session."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from models.events import NEVER, NO_TIME, Click, Conversion, Impression
from models.ranking.encoders.base import EncoderInput
from models.records import Source
from models.sessions.ubi import Role, UbiEvent, UbiQuery
from models.tally import Occurrence
from models.watermarks import EndOfInput, Watermark
from streams.encoders.library import built_in
from streams.errors import BadRecordError
from streams.formats import native, recognise
from streams.formats.validate import Item, SessionEvent, Translated, check_app, check_trusted, readable, validate
from streams.formats.values import from_json_text
from streams.stages.base import Stage, TaskContext
from streams.stages.encodings import EncodingWriter
from streams.stages.texts import TextWriter
from streams.state.commands import Import
from streams.state.messages import Addressed, RepartitionWriter, RoutedEvent, RoutedUbiRecord
from streams.state.schema import JOIN_IN_USE, ImportPart, RouteCheckpoint, pack
from streams.state.store import Changes, Write


class RouteStage(Stage):
    def __init__(self, context: TaskContext, kind: str | None = None) -> None:
        """`kind` is the input that this partition's topic carries, or None if it carries all of them."""
        super().__init__(context)
        settings = self._settings
        self.kind = kind
        self._checkpoint = context.restore(RouteCheckpoint)
        self._texts = TextWriter(settings.retention)
        self._encodings = EncodingWriter(self._store, list(map(built_in, settings.ranking.encoder)))
        self._to_join = RepartitionWriter[RoutedUbiRecord](self._name, "join", self._topology.join)
        self._to_sessions = RepartitionWriter[RoutedEvent](self._name, "sessions", self._topology.sessions)
        self._is_join_used = self._topology.is_embedded()
        self._has_announced_join = self._is_join_used
        self._limit_ms = NEVER
        self.clock_limit_ms = NEVER
        """A replay sets this, so that stray times at the end of a sorted log cannot move the clock."""

    @property
    def clock_ms(self) -> int:
        return self._checkpoint.clock.time_ms

    @property
    def heard_ms(self) -> int:
        """Wall time of the latest event."""
        return self._checkpoint.heard_ms

    def process(self, records: Iterable[tuple[int, Source, bytes]], wall_ms: int) -> None:
        """Takes records, each with its offset and source."""
        formats = self._settings.formats
        latest_ms = wall_ms + self._settings.clock.future_after_ms
        first_seq = self._checkpoint.first_seq
        self._texts.note_wall(wall_ms)
        self._limit_ms = min(self.clock_limit_ms, wall_ms)
        read = 0
        for offset, source, raw in records:
            seq = first_seq + offset
            ours = raw
            try:
                ours = recognise.with_our_names(raw, formats) if formats.map else raw
                try:
                    written = native.decode_event(ours, self.kind)
                except BadRecordError as error:
                    found = recognise.read_foreign(ours, error, self.kind, formats, latest_ms, wall_ms)
                    if found is None:
                        continue
                    self._take_foreign(found, seq, source, raw, wall_ms)
                else:
                    self._take(validate(written, latest_ms, formats.date_order), seq, source, raw, wall_ms)
            except Exception as error:
                self.reject(error, raw, source, recognise.app_named(ours))
            read += 1
        self.counts["records"] += read

    def set_aside(self, source: Source, raw: bytes, error: Exception) -> None:
        """Rejects a record without reading it."""
        self.counts["records"] += 1
        self.reject(error, raw, source, native.DEFAULT_APP)

    def remove_item(self, key: bytes, source: Source) -> None:
        """Takes a Kafka tombstone, whose key is the item's id: bare, as JSON, or in an object with its `app`."""
        text = key.decode(errors="replace")
        named = from_json_text(text)
        item = named if isinstance(named, dict) else {"id": named if isinstance(named, str) else text}
        raw = msgspec.json.encode({"app": source.app} | item | {"type": "item", "deleted": True})
        self.counts["records"] += 1
        try:
            written = native.decode_event(recognise.with_our_names(raw, self._settings.formats))
            self._take(validate(written, NEVER), 0, source, raw, 0)
        except BadRecordError as error:
            self.reject(error, key, source, native.DEFAULT_APP)

    @property
    def position_ms(self) -> int:
        """How far the partition has been read. In a stream of late events, that is far behind the clock."""
        clock = self._checkpoint.clock
        return min(clock.time_ms, max(clock.latest_ms, clock.other_ms))

    def caught_up(self, wall_ms: int) -> None:
        """Everything that had reached the partition by this wall time has been processed."""
        checkpoint = self._checkpoint
        checkpoint.watched_since_ms = checkpoint.watched_since_ms or wall_ms
        # Items have no times, so there is nothing to wait for on their topic but its backlog.
        silent_since_ms = checkpoint.heard_ms or (0 if self.kind == "items" else checkpoint.watched_since_ms)
        if wall_ms - silent_since_ms >= self._settings.clock.idle_after_ms:
            checkpoint.idle_as_of_ms = wall_ms

    def end_log(self, end: EndOfInput) -> None:
        self._checkpoint.end = max(self._checkpoint.end, end)

    def renumber(self, read: int) -> None:
        """The topic has been made anew, after so many offsets had been read."""
        self._checkpoint.first_seq += read

    def take_changes(self) -> Changes:
        return Changes(pack(self._checkpoint), self._packed_status(), shared=self.take_shared())

    def take_shared(self) -> list[Write]:
        """The text that its envelopes refer to."""
        writes = self._texts.take_writes() + self._encodings.take_writes()
        if self._checkpoint.joins and not self._has_announced_join:
            self._has_announced_join = True
            writes.append(Write(JOIN_IN_USE.key, b"1"))
        return writes

    def _restore(self, command: Import, parts: Iterator[ImportPart]) -> Iterator[None]:
        self._checkpoint.imported_from_ms[command.app] = command.from_ms - self._settings.session.session_timeout_ms
        self._checkpoint.imported_ms[command.app] = command.skip_ms
        return iter(())

    def _is_imported(self, app: str, time_ms: int) -> bool:
        checkpoint = self._checkpoint
        return checkpoint.imported_from_ms.get(app, 0) <= time_ms <= checkpoint.imported_ms.get(app, NO_TIME)

    def _take(
        self, valid: SessionEvent | Item, seq: int, source: Source, raw: bytes, wall_ms: int, holds: bool = False
    ) -> bool:
        """Returns whether it is an event for a session. If the join stage `holds` it, it is not sent there yet."""
        if source.app:
            check_app(valid.app, source)
        for notice in valid.notices:
            self.tally.note(valid.app, f"notice.{notice}", Occurrence(source))
        if type(valid) is Item:
            self._take_item(valid, source)
            return False
        checkpoint = self._checkpoint
        app = valid.app
        event = valid.event
        checkpoint.heard_ms = wall_ms
        checkpoint.idle_as_of_ms = 0
        checkpoint.clock.observe(event.time_ms, source.client or valid.session, self._limit_ms)
        if checkpoint.imported_ms and self._is_imported(app, event.time_ms):
            self._count_skipped(app, "(imported)", source)
            return False
        clock_ms = checkpoint.clock.time_ms
        routed = RoutedEvent(seq, clock_ms, app, valid.session, valid.user, event, source, raw, valid.more)
        if self._commands.forgotten:
            # The internal topics must not get a new copy of what has been forgotten.
            routed.redact(self._commands)
        is_kept = routed.event is event
        if valid.listed and is_kept and type(event) is Impression:
            self._store_text(app, event, valid.listed)
            # An impression's text would double Kafka's traffic, and is wanted only if the impression is refused.
            if self.kind:
                routed.raw = b""
        if not (holds and is_kept):
            self._to_sessions.add(self._topology.session_partition(app, valid.session), routed)
        return is_kept

    def _take_item(self, item: Item, source: Source) -> None:
        check_trusted(source)
        self.tally.count(item.app, "items")
        self._texts.add_item(item)
        if self._encodings.encoders and (whole := self._texts.item_text(item, self._store)):
            text = EncoderInput.of(item.id, whole.title, whole.snippet)
            self._encodings.add_item(item.app, text, self._settings.retention.item_retention_ms)

    def _take_foreign(self, found: Translated, seq: int, source: Source, raw: bytes, wall_ms: int) -> None:
        check_app(found.app, source)
        if found.unusable_ids:
            self.tally.note(found.app, "unusable_ids", Occurrence(source), found.unusable_ids)
        if found.skipped:
            self._count_skipped(found.app, found.skipped[:60], source)
        if found.hint and not source.client:
            self._texts.add_item(found.hint)
        record = found.ubi
        role = record.role if isinstance(record, UbiEvent) else Role.UBI
        has_no_app = found.app == native.DEFAULT_APP and not source.app
        holds = record is not None and (role is Role.ON_LIST or (role is Role.UBI and has_no_app))
        is_live = found.event is not None and self._take(found.event, seq, source, raw, wall_ms, holds)
        if record is None:
            return
        checkpoint = self._checkpoint
        checkpoint.heard_ms = wall_ms
        checkpoint.idle_as_of_ms = 0
        checkpoint.joins = True
        if not found.event and (not isinstance(record, UbiQuery) or record.timed):
            checkpoint.clock.observe(record.time_ms, source.client or found.search, self._limit_ms)
        if not self._is_imported(found.app, record.time_ms):
            routed = RoutedUbiRecord(seq, found.app, found.search, record.user or record.client, record, source, raw)
            if isinstance(found.event, SessionEvent):
                event = found.event.event
                routed.event = event if holds and is_live and isinstance(event, Click | Conversion) else None
                routed.raw = raw if routed.event else b""
            self._to_join.add(self._topology.search_partition(found.search), routed)
        elif not found.event:
            self._count_skipped(found.app, "(imported)", source)

    def _store_text(self, app: str, shown: Impression, listed: list[native.ResultIn]) -> None:
        self._texts.add_texts(shown, listed)
        if self._encodings.encoders:
            texts = zip(shown.results, map(readable, listed), strict=True)
            results = [EncoderInput.of(name, text.title, text.snippet) for name, text in texts]
            self._encodings.add(app, shown.query, results, shown.time_ms)

    def _take_envelopes(self, broadcast: bool) -> list[Addressed[Any]]:
        checkpoint = self._checkpoint
        watermark = Watermark(
            self.clock_ms,
            min(checkpoint.clock.latest_ms, self.clock_limit_ms, checkpoint.heard_ms),
            checkpoint.heard_ms,
            checkpoint.idle_as_of_ms,
            checkpoint.end,
            checkpoint.joins,
            checkpoint.clock.sender,
        )
        # The join stage is told the time only in a deployment that uses it.
        if broadcast and not self._is_join_used:
            self._is_join_used = checkpoint.joins or bool(self._store.fetch([JOIN_IN_USE])[0])
        to_join = self._to_join.take(watermark, broadcast and self._is_join_used)
        return [*to_join, *self._to_sessions.take(watermark, broadcast)]
