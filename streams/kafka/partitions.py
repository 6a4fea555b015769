"""One assigned partition: its task, and the steps that make each slice count exactly once."""

import asyncio
from typing import Any, Final

from models.records import Source
from streams.errors import BadRecordError
from streams.kafka.producer import Producer
from streams.kafka.slices import Slice
from streams.kafka.wire import CONTROL_HEADER, OUTBOX, decode_close, decode_envelope, messages
from streams.settings import KafkaSettings
from streams.stages.base import pack
from streams.stages.route import RouteStage
from streams.stages.task import Task
from streams.wall import wall_ms

_HEARTBEAT_MS: Final = 2000
_DELIVERY_TIMEOUT_S: Final = 120


class OwnedPartition:
    def __init__(self, task: Task[Any], kafka: KafkaSettings, producer: Producer) -> None:
        self.task = task
        self.lock = asyncio.Lock()
        """Held from a change of state to the delivery of its outputs."""
        self._stage = task.claim.task.partition("/")[0]
        self._kafka = kafka
        self._producer = producer

    async def resend(self) -> None:
        """Sends what the last owner committed but may not have delivered."""
        if outbox := self.task.claim.outbox:
            await self._producer.deliver(OUTBOX.decode(outbox), _DELIVERY_TIMEOUT_S)
            self.task.delivered()

    async def take(self, fetched: Slice) -> None:
        task = self.task
        records = [record for record in fetched.records if record.offset >= task.offset]
        if not records:
            return
        if isinstance(task.stage, RouteStage):
            _route(task.stage, records)
        else:
            task.stage.process([decode_envelope(self._stage, record.value) for record in records])
        task.offset = fetched.end
        await self.flush()

    async def flush(self, broadcast: bool = False) -> None:
        """Commits state, offset and outputs as one; then sends the outputs; then strikes them off."""
        task = self.task
        outgoing = messages(task.stage.take_output(broadcast), self._kafka)
        # A quiet task still commits now and then, which is how /healthz knows that it is alive.
        if broadcast and not outgoing and wall_ms() - task.stage.wall_ms < _HEARTBEAT_MS:
            return
        task.stage.wall_ms = wall_ms()
        task.commit(pack(outgoing) if outgoing else b"")
        if outgoing:
            await self._producer.deliver(outgoing, _DELIVERY_TIMEOUT_S)
            task.delivered()


def _route(stage: RouteStage, records: list[Any]) -> None:
    events = []
    for record in records:
        if record.headers and any(name == CONTROL_HEADER for name, _ in record.headers):
            try:
                stage.close(decode_close(record.value or b""))
                continue
            except BadRecordError:
                pass  # The stage will reject it, with its source.
        source = Source(topic=record.topic, partition=record.partition, offset=record.offset)
        events.append((record.offset, source, record.value or b""))
    stage.process(events, wall_ms())
