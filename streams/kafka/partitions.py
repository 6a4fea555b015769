"""One assigned partition: its task, and the steps that make each slice count exactly once."""

import asyncio
import logging
from typing import Any, Final

from models.records import Source
from streams.errors import BadRecordError
from streams.kafka.producer import Producer
from streams.kafka.slices import Slice
from streams.kafka.wire import CLIENT_HEADER, CONTROL_HEADER, OUTBOX, Wire, decode_close
from streams.memory import resident_bytes
from streams.stages.base import pack
from streams.stages.route import RouteStage
from streams.stages.task import Task
from streams.wall import wall_ms

_HEARTBEAT_MS: Final = 2000
_DELIVERY_TIMEOUT_S: Final = 120
# A model is written whole, however little a page has changed it, and nobody is waiting for it.
_COMMIT_EVERY_MS: Final = {"queries": 2000, "ranker": 2000}

log: Final = logging.getLogger(__name__)


class OwnedPartition:
    def __init__(self, task: Task[Any], wire: Wire, producer: Producer) -> None:
        self.task = task
        self.lock = asyncio.Lock()
        """Held from a change of state to the delivery of its outputs."""
        self.stage_name = task.claim.task.partition("/")[0]
        self._wire = wire
        self._producer = producer
        self._committed_ms = 0

    @property
    def commit_is_due(self) -> bool:
        waited = wall_ms() - self._committed_ms >= _COMMIT_EVERY_MS.get(self.stage_name, 0)
        return waited and self.task.offset != self.task.claim.offset

    async def resend(self) -> None:
        """Sends what the last owner committed but may not have delivered."""
        if outbox := self.task.claim.outbox:
            await self._producer.deliver(OUTBOX.decode(outbox), _DELIVERY_TIMEOUT_S)
            self.task.delivered()

    async def obey(self) -> None:
        for _ in self.task.stage.obey():
            await self.flush()

    async def take(self, fetched: Slice) -> None:
        task, records = self.task, fetched.records
        if records[0].offset < task.offset:
            records = [record for record in records if record.offset >= task.offset]
        if not records:
            return
        await self.obey()
        if isinstance(task.stage, RouteStage):
            _route(task.stage, records)
        else:
            task.stage.process([envelope for record in records if (envelope := self._envelope(record))])
        task.offset, task.stage.status.progress_ms = fetched.end, wall_ms()
        if self.commit_is_due:
            await self.flush()

    async def flush(self, broadcast: bool = False) -> None:
        """Commits state, offset and outputs as one; then sends the outputs; then strikes them off."""
        task = self.task
        outgoing = self._wire.messages(task.stage.take_output(broadcast))
        # A quiet task still commits now and then, which is how /healthz knows that it is alive.
        if broadcast and not outgoing and wall_ms() - self._committed_ms < _HEARTBEAT_MS:
            return
        if broadcast:
            task.stage.status.owner_bytes = resident_bytes()
        self._committed_ms = wall_ms()
        task.commit(pack(outgoing) if outgoing else b"")
        if outgoing:
            await self._producer.deliver(outgoing, _DELIVERY_TIMEOUT_S)
            task.delivered()

    def _envelope(self, record: Any) -> Any:
        try:
            return self._wire.envelope(self.stage_name, record.value or b"")
        except BadRecordError:
            self.task.stage.counts["faults"] += 1
            log.error(
                "%s partition %d offset %d is not ours, and was passed over",
                record.topic,
                record.partition,
                record.offset,
            )
            return None


def _route(stage: RouteStage, records: list[Any]) -> None:
    events = []
    for record in records:
        source = Source(None, None, record.topic, record.partition, record.offset)
        if record.headers:
            headers = dict(record.headers)
            source.client = (headers.get(CLIENT_HEADER) or b"").hex()[:32] or None
            if CONTROL_HEADER in headers:
                try:
                    stage.close(decode_close(record.value or b""))
                    continue
                except BadRecordError:
                    pass  # The stage will reject it, with its source.
        events.append((record.offset, source, record.value or b""))
    stage.process(events, wall_ms())
