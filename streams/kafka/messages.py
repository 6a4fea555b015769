"""What goalstream puts in the messages of its input and output topics."""

from collections.abc import Mapping
from typing import Final

import msgspec
from msgspec.structs import replace

from models.keys import record_id
from models.records import Boosts, Record, Reject, RerankSignal, Source
from models.watermarks import EndOfInput
from streams.errors import BadRecordError
from streams.formats import native, recognise
from streams.formats.validate import Item, SessionEvent, check_not_late, check_trusted, reject
from streams.kafka.topics import MAX_MESSAGE_BYTES
from streams.settings import KafkaSettings, PipelineSettings
from streams.state.status import Forgotten
from streams.state.versions import FORMAT_VERSION

CONTROL_HEADER: Final = "goalstream-control"
CLIENT_HEADER: Final = "goalstream-client"
APP_HEADER: Final = "goalstream-app"
LOG_HEADER: Final = "goalstream-log"
_QUOTED_CHARS: Final = 10_000
_json: Final = msgspec.json.Encoder().encode


class Message(msgspec.Struct, array_like=True, gc=False):
    topic: str
    key: bytes | None
    value: bytes
    partition: int | None = None
    headers: tuple[tuple[str, bytes], ...] = ()

    def fits(self) -> bool:
        return len(self.value) + len(self.key or b"") <= MAX_MESSAGE_BYTES


class _CloseRecord(msgspec.Struct, tag="close", tag_field="type"):
    """JSON with a `type`, because other programs may read the input topics too."""

    close: EndOfInput
    format: int = FORMAT_VERSION


def record_message(record: Record, topic: str) -> Message:
    """Rejects and signals are cut down to fit a topic of Kafka's default size. Other records may come out too large."""
    key = record.key()
    message = Message(topic, key and _json(key), _json(record))
    if message.fits():
        return message
    if isinstance(record, Reject):
        message.value = _json(replace(record, record=record.record[:_QUOTED_CHARS]))
    elif isinstance(record, RerankSignal) and (record.urls or record.domains):
        return record_message(_later_half(record), topic)
    return message


def _later_half(signal: RerankSignal) -> RerankSignal:
    urls, domains = (dict(list(table.items())[(len(table) + 1) // 2 :]) for table in (signal.urls, signal.domains))
    boosts = Boosts(
        {name: factor for name, factor in signal.boosts.urls.items() if name in urls},
        {name: factor for name, factor in signal.boosts.domains.items() if name in domains},
    )
    return replace(signal, urls=urls, domains=domains, boosts=boosts, truncated=True)


def input_message(
    source: Source,
    raw: bytes,
    kafka: KafkaSettings,
    settings: PipelineSettings,
    wall_ms: int,
    forgotten: Forgotten,
) -> Message | Record | None:
    """A record as a message for its input topic or, while its true source is still known, as a reject."""
    ours = recognise.with_our_names(raw, settings.formats)
    try:
        found = recognise.read(ours, None, settings.formats, wall_ms + settings.clock.future_after_ms, wall_ms)
        if found is None:
            return None
        if isinstance(found.event, Item):
            check_trusted(source)
        timed = found.event.event if isinstance(found.event, SessionEvent) else found.ubi
        if timed and (tasks := forgotten.get(found.app)) and all(timed.time_ms in spans for spans in tasks):
            check_not_late(timed.time_ms, tasks[0])
    except BadRecordError as error:
        return reject(error, raw, source, wall_ms, recognise.app_named(ours))
    name = found.event.id if isinstance(found.event, Item) else found.event.session if found.event else found.search
    values = {
        CLIENT_HEADER: bytes.fromhex(source.client or ""),
        APP_HEADER: (source.app or "").encode(),
        LOG_HEADER: source.log.to_bytes(8) if source.log else b"",
    }
    headers = tuple((header, value) for header, value in values.items() if value)
    # A hash, or a long id in the key could push a record that is just within the limit over the broker's.
    return Message(kafka.topic(found.topic), record_id(found.app, name).encode(), ours.strip(), None, headers)


def read_headers(headers: Mapping[str, bytes | None], source: Source) -> None:
    """Fills in what `input_message` said of a record's sender."""
    source.client = (headers.get(CLIENT_HEADER) or b"").hex()[:32] or None
    source.app = (headers.get(APP_HEADER) or b"").decode(errors="replace") or None
    source.log = int.from_bytes((headers.get(LOG_HEADER) or b"")[:8]) or None


def encode_end(end: EndOfInput) -> bytes:
    return _json(_CloseRecord(end))


def decode_end(value: bytes) -> EndOfInput | None:
    try:
        return native.decode(msgspec.json.Decoder(_CloseRecord), value).close
    except BadRecordError:
        return None
