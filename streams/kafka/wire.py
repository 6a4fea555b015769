"""What goalstream puts in Kafka messages."""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import msgspec

from models.records import Record, Source
from streams.errors import BadRecordError
from streams.formats import native, recognise
from streams.formats.validate import Item, SessionEvent, check_not_late, reject
from streams.settings import KafkaSettings, PipelineSettings
from streams.stages.base import Output, pack
from streams.stages.messages import ClosedPage, Envelope, Routed, RoutedPiece, Sampled
from streams.stages.watermarks import Close
from streams.stores.base import FORMAT_VERSION, check_format

CONTROL_HEADER: Final = "goalstream-control"
_ENVELOPE_BYTES: Final = 500_000
_ENVELOPES: Final[dict[str, msgspec.msgpack.Decoder[Any]]] = {
    "sessions": msgspec.msgpack.Decoder(Envelope[Routed]),
    "join": msgspec.msgpack.Decoder(Envelope[RoutedPiece]),
    "queries": msgspec.msgpack.Decoder(Envelope[ClosedPage]),
    "ranker": msgspec.msgpack.Decoder(Envelope[Sampled]),
}
_json: Final = msgspec.json.Encoder().encode


class Message(NamedTuple):
    topic: str
    key: bytes | None
    value: bytes
    partition: int | None = None


OUTBOX: Final = msgspec.msgpack.Decoder(list[Message])


class _CloseRecord(msgspec.Struct, tag="close", tag_field="type"):
    """JSON with a `type`, because other programs may read the input topics too."""

    close: Close
    format: int = FORMAT_VERSION


def messages(output: Output, settings: KafkaSettings) -> list[Message]:
    onward = [
        Message(settings.stage_topic(stage), None, value, partition)
        for stage, partition, envelope in output.envelopes
        for value in _encode_envelope(envelope)
    ]
    return [*onward, *(record_message(record, settings) for record in output.records)]


def record_message(record: Record, settings: KafkaSettings) -> Message:
    key = record.key()
    return Message(settings.topic(record.output), key and _json(key), _json(record))


def input_message(
    source: Source, raw: bytes, kafka: KafkaSettings, settings: PipelineSettings, wall_ms: int, clock_ms: int = 0
) -> Message | Record | None:
    """A record as a message for its input topic or, while its true source is still known, as a reject."""
    try:
        found = recognise.read(raw, None, settings.formats, wall_ms + settings.clock.future_after_ms, wall_ms)
        if found is None:
            return None
        if timed := found.event.event if isinstance(found.event, SessionEvent) else found.piece:
            check_not_late(timed.time_ms, clock_ms, settings.session.late_after_ms)
    except BadRecordError as error:
        return reject(error, raw, source, clock_ms, recognise.app_named(raw))
    name = found.event.id if isinstance(found.event, Item) else found.event.session if found.event else found.search
    return Message(kafka.topic(found.topic), _json((found.app, name)), raw.strip())


def decode_envelope(stage: str, value: bytes) -> Envelope[Any]:
    check_format(value[0], f"the topic that feeds the {stage} stage")
    envelope: Envelope[Any] = _ENVELOPES[stage].decode(memoryview(value)[1:])
    return envelope


def encode_close(close: Close) -> bytes:
    return _json(_CloseRecord(close))


def decode_close(value: bytes) -> Close:
    return native.decode(msgspec.json.Decoder(_CloseRecord), value).close


def _encode_envelope(envelope: Envelope[Any]) -> Iterator[bytes]:
    """The format version, then the envelope. A large one is halved, and only its last part carries the mark."""
    value, records = pack(envelope), envelope.records
    if len(value) <= _ENVELOPE_BYTES or len(records) == 1:
        yield bytes([FORMAT_VERSION]) + value
        return
    half = len(records) // 2
    yield from _encode_envelope(Envelope(envelope.source, None, records[:half]))
    yield from _encode_envelope(Envelope(envelope.source, envelope.mark, records[half:]))
