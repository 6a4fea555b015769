"""Publishes events that were posted to the API."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from models.records import Reject, Source
from streams.background import WorkThread
from streams.errors import GoalstreamError
from streams.kafka.messages import Message, input_message, record_message
from streams.kafka.producer import Producer
from streams.serving.service import Service
from streams.settings import KafkaSettings, PipelineSettings
from streams.wall import wall_ms

_DELIVERY_TIMEOUT_S: Final = 10
_CLOCK_FRESH_MS: Final = 1000
_INLINE_BYTES: Final = 32_000
_INLINE_RECORDS: Final = 200
_MESSAGES_A_DELIVERY: Final = 1000
"""The producer fills its batches on the event loop, so a large post is handed to it in parts."""


class KafkaIntake:
    """Checks what it can at once, so that the caller hears of it. The workers check again."""

    def __init__(
        self, kafka: KafkaSettings, settings: PipelineSettings, service: Service | None, producer: Producer
    ) -> None:
        self._producer = producer
        self._kafka = kafka
        self._settings = settings
        self._service = service
        self._oldest_ms: dict[str, int] = {}
        self._clock_read_ms = 0
        self._thread = WorkThread("intake")

    async def accept(self, records: Sequence[tuple[Source, bytes]]) -> list[Reject]:
        now_ms = wall_ms()
        if self._service and now_ms - self._clock_read_ms > _CLOCK_FRESH_MS:
            self._clock_read_ms = now_ms
            # Events are safe in Kafka whether or not Redis is up.
            with suppress(GoalstreamError):
                self._oldest_ms = (await self._service.sessions_health()).oldest_ms
        is_small = len(records) <= _INLINE_RECORDS and sum(len(raw) for _, raw in records) <= _INLINE_BYTES
        messages, rejects = await self._thread.run(self._check, records, now_ms, self._oldest_ms, inline=is_small)
        for first in range(0, len(messages), _MESSAGES_A_DELIVERY):
            await self._producer.deliver(messages[first : first + _MESSAGES_A_DELIVERY], _DELIVERY_TIMEOUT_S)
        return rejects

    def _check(
        self, records: Sequence[tuple[Source, bytes]], now_ms: int, oldest_ms: dict[str, int]
    ) -> tuple[list[Message], list[Reject]]:
        read = (input_message(source, raw, self._kafka, self._settings, now_ms, oldest_ms) for source, raw in records)
        checked = [one for one in read if one is not None]
        rejects = self._kafka.topic("rejects")
        messages = [one if isinstance(one, Message) else record_message(one, rejects) for one in checked]
        return messages, [one for one in checked if isinstance(one, Reject)]
