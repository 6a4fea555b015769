"""What goalstream puts in Kafka messages."""

from collections.abc import Iterator, Mapping
from typing import Any, Final

import msgspec

from models.keys import record_id
from models.records import OUTPUTS, Record, Source
from streams.errors import BadRecordError
from streams.formats import native, recognise
from streams.formats.validate import Item, SessionEvent, check_not_late, check_trusted, reject
from streams.settings import KafkaSettings, PipelineSettings
from streams.stages.base import Output, pack
from streams.stages.messages import Envelope, Routed, RoutedPiece, Sampled, ToQueries
from streams.stages.watermarks import Close
from streams.stores.base import FORMAT_VERSION, check_format

CONTROL_HEADER: Final = "goalstream-control"
CLIENT_HEADER: Final = "goalstream-client"
APP_HEADER: Final = "goalstream-app"
LOG_HEADER: Final = "goalstream-log"
_SIGNATURE: Final = b"\xffgoal"
_ENVELOPE_BYTES: Final = 4_000_000
_ENVELOPES: Final[dict[str, msgspec.msgpack.Decoder[Any]]] = {
    "sessions": msgspec.msgpack.Decoder(Envelope[Routed]),
    "join": msgspec.msgpack.Decoder(Envelope[RoutedPiece]),
    "queries": msgspec.msgpack.Decoder(Envelope[ToQueries]),
    "ranker": msgspec.msgpack.Decoder(Envelope[Sampled]),
}
_json: Final = msgspec.json.Encoder().encode


class Message(msgspec.Struct, array_like=True, gc=False):
    topic: str
    key: bytes | None
    value: bytes
    partition: int | None = None
    headers: tuple[tuple[str, bytes], ...] = ()


class Outgoing(msgspec.Struct):
    messages: list[Message] = []
    envelopes: list[tuple[tuple[str, int], Envelope[Any]]] = []
    """What the messages for internal topics hold, each with its topic and partition."""

    def add(self, more: "Outgoing") -> None:
        self.messages += more.messages
        self.envelopes += more.envelopes


OUTBOX: Final = msgspec.msgpack.Decoder(list[Message])


class _CloseRecord(msgspec.Struct, tag="close", tag_field="type"):
    """JSON with a `type`, because other programs may read the input topics too."""

    close: Close
    format: int = FORMAT_VERSION


class Wire:
    """An envelope goes after a signature, the format version, and the epoch of the state that made it."""

    def __init__(self, kafka: KafkaSettings, epoch: str) -> None:
        self.kafka = kafka
        self._head = _SIGNATURE + bytes([FORMAT_VERSION]) + bytes.fromhex(epoch)
        self._topics = {output: kafka.topic(output) for output in OUTPUTS}

    def outgoing(self, output: Output) -> Outgoing:
        made, topics = Outgoing(), self._topics
        for stage, partition, whole in output.envelopes:
            topic = self.kafka.stage_topic(stage)
            for envelope, value in self._encoded(whole):
                made.messages.append(Message(topic, None, value, partition))
                made.envelopes.append(((topic, partition), envelope))
        made.messages += [record_message(record, topics[record.output]) for record in output.records]
        return made

    def envelope(self, stage: str, value: bytes) -> Envelope[Any] | None:
        """None if it is from before Redis lost its state: all that is being made again, with other numbers."""
        if not value.startswith(_SIGNATURE) or len(value) < len(self._head):
            raise BadRecordError("not an envelope")
        check_format(value[len(_SIGNATURE)], f"the topic that feeds the {stage} stage")
        try:
            return (
                _ENVELOPES[stage].decode(memoryview(value)[len(self._head) :]) if value.startswith(self._head) else None
            )
        except msgspec.DecodeError:
            raise BadRecordError("not an envelope") from None

    def _encoded(self, envelope: Envelope[Any]) -> Iterator[tuple[Envelope[Any], bytes]]:
        """A large one is split, and only its last part carries the mark."""
        value, records = pack(envelope), envelope.records
        if len(value) <= _ENVELOPE_BYTES or len(records) == 1:
            yield envelope, self._head + value
            return
        step = max(len(records) * _ENVELOPE_BYTES // len(value) // 2, 1)
        for first in range(0, len(records), step):
            mark = envelope.mark if first + step >= len(records) else None
            yield from self._encoded(Envelope(envelope.source, mark, records[first : first + step]))


def record_message(record: Record, topic: str) -> Message:
    key = record.key()
    return Message(topic, key and _json(key), _json(record))


def input_message(
    source: Source, raw: bytes, kafka: KafkaSettings, settings: PipelineSettings, wall_ms: int, clock_ms: int = 0
) -> Message | Record | None:
    """A record as a message for its input topic or, while its true source is still known, as a reject."""
    try:
        found = recognise.read(raw, None, settings.formats, wall_ms + settings.clock.future_after_ms, wall_ms)
        if found is None:
            return None
        if isinstance(found.event, Item):
            check_trusted(source)
        if timed := found.event.event if isinstance(found.event, SessionEvent) else found.piece:
            check_not_late(timed.time_ms, clock_ms, settings.session.late_after_ms)
    except BadRecordError as error:
        return reject(error, raw, source, clock_ms, recognise.app_named(raw))
    name = found.event.id if isinstance(found.event, Item) else found.event.session if found.event else found.search
    values = {
        CLIENT_HEADER: bytes.fromhex(source.client or ""),
        APP_HEADER: (source.app or "").encode(),
        LOG_HEADER: source.log.to_bytes(8) if source.log else b"",
    }
    headers = tuple((header, value) for header, value in values.items() if value)
    # A hash, or a long id in the key could push a record that is just within the limit over the broker's.
    return Message(kafka.topic(found.topic), record_id(found.app, name).encode(), raw.strip(), None, headers)


def read_headers(headers: Mapping[str, bytes | None], source: Source) -> None:
    """Fills in what `input_message` said of a record's sender."""
    source.client = (headers.get(CLIENT_HEADER) or b"").hex()[:32] or None
    source.app = (headers.get(APP_HEADER) or b"").decode(errors="replace") or None
    source.log = int.from_bytes((headers.get(LOG_HEADER) or b"")[:8]) or None


def encode_close(close: Close) -> bytes:
    return _json(_CloseRecord(close))


def decode_close(value: bytes) -> Close:
    return native.decode(msgspec.json.Decoder(_CloseRecord), value).close
