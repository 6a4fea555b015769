"""Turns a task's output into Kafka messages, and the messages of an internal topic back into envelopes."""

from collections.abc import Iterator
from typing import Any, Final

import msgspec
from cramjam import DecompressionError

from models.impressions import RankerUse
from models.records import OUTPUTS, Source
from streams.errors import BadRecordError
from streams.kafka.messages import Message, record_message
from streams.kafka.topics import MAX_MESSAGE_BYTES
from streams.settings import KafkaSettings
from streams.stages.base import Stage
from streams.state.messages import Envelope, RoutedEvent, RoutedExample, RoutedImpression, RoutedUbiRecord, ToQueries
from streams.state.migrations import upgrade_envelope
from streams.state.schema import Codec, compress, pack
from streams.state.versions import FORMAT_VERSION, check_format

_SIGNATURE: Final = b"\xffgoal"
# Compressing a smaller envelope would cost more than it saves.
_PLAIN_BYTES: Final = 1000
_CODECS: Final[dict[str, Codec[Envelope[Any]]]] = {
    "join": Codec(Envelope[RoutedUbiRecord]),
    "sessions": Codec(Envelope[RoutedEvent]),
    "queries": Codec(Envelope[ToQueries]),
    "ranker": Codec(Envelope[RoutedExample]),
}
OUTBOX_CODEC: Final = Codec[list[Message]](list[Message])


class EnvelopeCodec:
    """A message holds a signature, the format version, the epoch of the state that made it, and one envelope."""

    def __init__(self, kafka: KafkaSettings, epoch: str) -> None:
        self._kafka = kafka
        self._epoch = bytes.fromhex(epoch)
        self._header = _SIGNATURE + bytes([FORMAT_VERSION]) + self._epoch
        self._topics = {output: kafka.topic(output) for output in OUTPUTS}

    def take_messages(self, stage: Stage, broadcast: bool = False) -> list[Message]:
        """The stage's output. Whatever cannot be made to fit a Kafka message is set aside in `rejects`."""
        output = stage.take_output(broadcast)
        rejected = stage.counts["rejected"]
        messages = []
        for name, partition, envelope in output.envelopes:
            topic = self._kafka.stage_topic(name)
            messages += [Message(topic, None, value, partition) for value in self._encode(envelope, stage, topic)]
        for record in output.records:
            message = record_message(record, self._topics[record.output])
            if message.fits():
                messages.append(message)
            else:
                stage.reject(_too_large(message.topic), message.value, Source(topic=message.topic), record.app)
        return messages + self.take_messages(stage) if stage.counts["rejected"] > rejected else messages

    def decode(self, stage: str, value: bytes) -> Envelope[Any] | None:
        """None if it is from before Redis lost its state: all of that is being made again, with other numbers."""
        if not value.startswith(_SIGNATURE) or len(value) < len(self._header):
            raise BadRecordError("not an envelope")
        version = value[len(_SIGNATURE)]
        check_format(version, f"the topic that feeds the {stage} stage")
        if not value.startswith(self._epoch, len(_SIGNATURE) + 1):
            return None
        try:
            return _CODECS[stage].decode(upgrade_envelope(stage, value[len(self._header) :], version))
        except (msgspec.DecodeError, DecompressionError):
            raise BadRecordError("not an envelope") from None

    def _encode(self, envelope: Envelope[Any], stage: Stage, topic: str) -> Iterator[bytes]:
        """A large envelope is split, and only its last part carries the watermark."""
        value = pack(envelope)
        room = MAX_MESSAGE_BYTES - len(self._header)
        records = envelope.records
        if len(value) <= room:
            yield self._header + compress(value, _PLAIN_BYTES)
        elif len(records) > 1:
            step = max(len(records) * room // len(value) * 3 // 4, 1)
            for first in range(0, len(records), step):
                watermark = envelope.watermark if first + step >= len(records) else None
                yield from self._encode(
                    Envelope(envelope.source, watermark, records[first : first + step]), stage, topic
                )
        elif len(value := compress(value)) <= room:
            yield self._header + value
        elif isinstance(routed := records[0], RoutedImpression) and routed.impression.history:
            # The query can do without the session's history, and the ranker without one example.
            routed.impression = msgspec.structs.replace(
                routed.impression, history=(), counters=None, encodings=None, ranker_use=RankerUse.NOTHING
            )
            yield from self._encode(envelope, stage, topic)
        else:
            app, raw, source = routed.quote()
            stage.reject(_too_large(topic), raw, source or Source(topic=topic), app)
            yield self._header + pack(Envelope(envelope.source, envelope.watermark, []))


def _too_large(topic: str) -> BadRecordError:
    return BadRecordError(f"it makes a message of over {MAX_MESSAGE_BYTES:,} bytes for the topic {topic}", "too_large")
