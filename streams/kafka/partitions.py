"""One assigned partition: its task, and the steps that make each slice count exactly once."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Final

import psutil

from models.records import Source
from streams.errors import BadRecordError
from streams.kafka.producer import Producer
from streams.kafka.slices import Slice
from streams.kafka.turns import LEARNING
from streams.kafka.wire import CLIENT_HEADER, CONTROL_HEADER, OUTBOX, Message, Wire, decode_close
from streams.stages.base import pack
from streams.stages.route import RouteStage
from streams.stages.task import Task
from streams.wall import wall_ms

DELIVERY_TIMEOUT_S: Final = 120
_REFRESH_MS: Final = 500
# Serving waits only for sessions. A model is written whole, however little a page has changed it.
_COMMIT_EVERY_MS: Final = {"route": 500, "queries": 3000, "ranker": 3000}

_LEARNER: Final = ThreadPoolExecutor(1)

log: Final = logging.getLogger(__name__)


class OwnedPartition:
    """Commits state, offset and outputs as one; then the outputs are sent; then they are struck off.

    A route task's outputs are numbered by its input and can be made again, so they go before its commit.
    """

    def __init__(self, task: Task[Any], wire: Wire, producer: Producer) -> None:
        self.task = task
        self.lock = asyncio.Lock()
        """Held from a change of state to the delivery of its outputs."""
        self.stage_name = task.claim.task.partition("/")[0]
        self._wire = wire
        self._producer = producer
        self._committed_ms = self._refreshed_ms = 0
        self._has_outbox = False

    @property
    def is_untidy(self) -> bool:
        return self._has_outbox or self._commit_is_due()

    async def resend(self) -> None:
        """Sends what the last owner committed but may not have delivered."""
        if outbox := self.task.claim.outbox:
            await self._producer.deliver(OUTBOX.decode(outbox), DELIVERY_TIMEOUT_S)

    async def obey(self) -> None:
        for _ in self.task.stage.obey():
            await self.flush()

    async def take(self, fetched: Slice) -> list[Message]:
        """Gives what must be delivered before this partition is touched again."""
        return await self._run(partial(self._take, fetched))

    async def _run(self, work: Callable[[], list[Message]]) -> list[Message]:
        """A refit takes up to a second, which the sessions must not wait for."""
        return (
            await asyncio.get_running_loop().run_in_executor(_LEARNER, work) if self.stage_name in LEARNING else work()
        )

    def _take(self, fetched: Slice) -> list[Message]:
        task, records = self.task, fetched.records
        if records[0].offset < task.offset:
            records = [record for record in records if record.offset >= task.offset]
        if not records:
            return []
        if wall_ms() - self._refreshed_ms > _REFRESH_MS:
            self._refreshed_ms = wall_ms()
            task.stage.refresh()
        if isinstance(task.stage, RouteStage):
            _route(task.stage, records)
        else:
            task.stage.process([envelope for record in records if (envelope := self._envelope(record))])
        task.offset, task.stage.status.progress_ms = fetched.end, wall_ms()
        return self._outgoing() if self.stage_name == "route" or self._commit_is_due() else []

    async def flush(self, broadcast: bool = False) -> None:
        """Leaves nothing uncommitted or unsent."""
        if broadcast:
            self.task.stage.status.owner_bytes = psutil.Process().memory_info().rss
        if outgoing := await self._run(partial(self._outgoing, broadcast)):
            await self._producer.deliver(outgoing, DELIVERY_TIMEOUT_S)
        if self.stage_name == "route":
            self._commit([])
        self._strike_off()

    async def tidy(self) -> None:
        """Between slices. Under load, each commit strikes off the one before."""
        if self._commit_is_due():
            await self.flush()
        self._strike_off()

    def _commit_is_due(self) -> bool:
        waited = wall_ms() - self._committed_ms >= _COMMIT_EVERY_MS.get(self.stage_name, 0)
        return waited and self.task.offset != self.task.claim.offset

    def _outgoing(self, broadcast: bool = False) -> list[Message]:
        outgoing = self._wire.messages(self.task.stage.take_output(broadcast))
        if isinstance(self.task.stage, RouteStage):
            self.task.share(self.task.stage.take_shared())
        else:
            self._commit(outgoing)
        return outgoing

    def _commit(self, outgoing: list[Message]) -> None:
        self._committed_ms, self._has_outbox = wall_ms(), bool(outgoing)
        self.task.commit(pack(outgoing) if outgoing else b"")

    def _strike_off(self) -> None:
        if self._has_outbox:
            self._has_outbox = False
            self.task.delivered()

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
