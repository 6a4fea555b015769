"""Publishes events that were posted to the API."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Final

from models.records import Reject, Source
from models.tally import AppTally, Tally
from streams.background import WorkThread
from streams.errors import GoalstreamError
from streams.kafka.messages import Message, input_message, record_message
from streams.kafka.producer import Producer
from streams.serving.service import Service
from streams.settings import KafkaSettings, PipelineSettings
from streams.state.schema import TALLY_CODEC, pack, tally_address
from streams.state.status import Forgotten
from streams.state.store import Write
from streams.wall import wall_ms

_DELIVERY_TIMEOUT_S: Final = 10
_CLOCK_FRESH_MS: Final = 1000
_INLINE_BYTES: Final = 32_000
_INLINE_RECORDS: Final = 200
_TALLY_EVERY_S: Final = 1
_MOST_UNSAVED_APPS: Final = 100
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
        self._forgotten: Forgotten = {}
        self._clock_read_ms = 0
        self._thread = WorkThread("intake")
        self._tally = Tally(Counter())

    async def accept(self, records: Sequence[tuple[Source, bytes]]) -> list[Reject]:
        now_ms = wall_ms()
        if self._service and now_ms - self._clock_read_ms > _CLOCK_FRESH_MS:
            self._clock_read_ms = now_ms
            # Events are safe in Kafka whether or not Redis is up.
            with suppress(GoalstreamError):
                self._forgotten = (await self._service.sessions_health()).forgotten
        is_small = len(records) <= _INLINE_RECORDS and sum(len(raw) for _, raw in records) <= _INLINE_BYTES
        messages, rejects = await self._thread.run(self._check, records, now_ms, self._forgotten, inline=is_small)
        for first in range(0, len(messages), _MESSAGES_A_DELIVERY):
            await self._producer.deliver(messages[first : first + _MESSAGES_A_DELIVERY], _DELIVERY_TIMEOUT_S)
        await self._count(rejects)
        return rejects

    async def save_tallies(self, put: Callable[[Write], Awaitable[None]]) -> None:
        """No worker sees what is rejected here, so it is added to each app's funnel directly. No post waits for it."""
        unsaved: dict[str, AppTally] = {}
        while True:
            await asyncio.sleep(_TALLY_EVERY_S)
            unsaved = unsaved or {app: self._tally.take(app, wall_ms()) for app in list(self._tally.unsaved)}
            with suppress(GoalstreamError):
                for app, tally in list(unsaved.items()):
                    await put(Write(tally_address(None, app).key, b"", update=partial(_added, tally)))
                    del unsaved[app]

    async def _count(self, rejects: list[Reject]) -> None:
        unsaved = self._tally.unsaved
        for number, reject in enumerate(rejects, 1):
            if reject.app in unsaved or len(unsaved) < _MOST_UNSAVED_APPS:
                self._tally.note_reject(reject)
            if not number % _INLINE_RECORDS:
                await asyncio.sleep(0)

    def _check(
        self, records: Sequence[tuple[Source, bytes]], now_ms: int, forgotten: Forgotten
    ) -> tuple[list[Message], list[Reject]]:
        read = (input_message(source, raw, self._kafka, self._settings, now_ms, forgotten) for source, raw in records)
        checked = [one for one in read if one is not None]
        rejects = self._kafka.topic("rejects")
        messages = [one if isinstance(one, Message) else record_message(one, rejects) for one in checked]
        return messages, [one for one in checked if isinstance(one, Reject)]


def _added(more: AppTally, stored: bytes | None) -> bytes:
    tally = TALLY_CODEC.read(stored) or AppTally()
    tally.add(more)
    return pack(tally)
