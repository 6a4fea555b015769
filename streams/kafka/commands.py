"""The topic of operators' commands, which every worker reads whole."""

import asyncio
import logging
from typing import Any, Final

import msgspec
from aiokafka import TopicPartition

from streams.kafka.clients import explained
from streams.kafka.messages import Message
from streams.kafka.producer import Producer
from streams.settings import KafkaSettings
from streams.state.commands import Command, Commands, Forget

_TIMEOUT_S: Final = 30

log: Final = logging.getLogger(__name__)


class KafkaCommandLog:
    """Takes commands for the workers."""

    def __init__(self, producer: Producer, kafka: KafkaSettings, log_id: str) -> None:
        self._producer = producer
        self._kafka = kafka
        self._log_id = log_id

    async def submit(self, command: Command) -> tuple[str, int]:
        # A group that starts later reads the same events, and must forget the same.
        command.group = "" if isinstance(command, Forget) else self._kafka.group
        topic = self._kafka.topic("orders")
        offsets = await self._producer.deliver([Message(topic, None, msgspec.json.encode(command), 0)], _TIMEOUT_S)
        return self._log_id, offsets[topic, 0][0].start

    async def purge(self) -> bool:
        """Redis keeps no copy that a client could remove."""
        return True


class CommandReader:
    def __init__(self, consumer: Any, kafka: KafkaSettings, commands: Commands) -> None:
        self._consumer = consumer
        self._kafka = kafka
        self._commands = commands
        self._partition = TopicPartition(kafka.topic("orders"), 0)
        consumer.assign([self._partition])

    async def catch_up(self) -> None:
        """Before any event is read, so that none that was forgotten comes back."""
        with explained(self._kafka):
            async with asyncio.timeout(4 * _TIMEOUT_S):
                end = (await self._consumer.end_offsets([self._partition]))[self._partition]
                while await self._consumer.position(self._partition) < end:
                    await self._read()

    async def follow(self) -> None:
        with explained(self._kafka):
            while True:
                await self._read()

    async def _read(self) -> None:
        for record in (await self._consumer.getmany(timeout_ms=1000)).get(self._partition, ()):
            try:
                self._commands.add(record.offset, record.value or b"")
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                log.error("%s offset %d is not a command, and was passed over", self._partition.topic, record.offset)
