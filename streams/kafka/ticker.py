"""What a worker does between slices: it tells the stages which partitions are caught up, and spreads their marks."""

import asyncio
from typing import Final, NamedTuple

from aiokafka import TopicPartition
from aiokafka.errors import IllegalStateError, KafkaError
from faust.types import TP

from models.events import NO_TIME
from models.options import MINUTE, SECOND
from streams.kafka.assignment import Assignment
from streams.kafka.slices import SliceConsumer
from streams.stages.route import RouteStage
from streams.wall import wall_ms

TICK_S: Final = 0.25
_PROBE_TIMEOUT_S: Final = 5
_MAX_LEAD_MS: Final = 10 * MINUTE
_STUCK_AFTER_MS: Final = 10 * SECOND


class _Probe(NamedTuple):
    """A partition is caught up as of `wall_ms` once its task has reached `offset`."""

    wall_ms: int
    offset: int


class Ticker:
    def __init__(
        self, consumer: SliceConsumer, assignment: Assignment, reclaim_after_ms: int, idle_after_ms: int
    ) -> None:
        self._consumer = consumer
        self._assignment = assignment
        self._reclaim_after_ms = reclaim_after_ms
        # Every task tells every partition of the next stage, so this is kept rare.
        self._broadcast_every_ms = min(3 * SECOND, idle_after_ms // 4)
        self._broadcast_ms = 0
        self._probes: dict[TP, _Probe] = {}
        self._waiting_since: dict[TP, tuple[int, int]] = {}

    async def tick(self) -> None:
        self._hold_back_leaders()
        if wall_ms() - self._broadcast_ms < self._broadcast_every_ms:
            return
        self._broadcast_ms = wall_ms()
        await self._probe()
        for partition in list(self._assignment.owned):
            async with self._assignment.working_on(partition) as owned:
                if owned:
                    probe = self._probes.get(partition)
                    if probe and owned.task.offset >= probe.offset:
                        owned.task.stage.caught_up(self._probes.pop(partition).wall_ms)
                    await owned.flush(broadcast=True)
                    await self._refetch_if_dropped(partition, owned.task.offset)
        for partition, fenced_ms in list(self._assignment.fenced_ms.items()):
            # Had another worker taken it, a rebalance would have said so by now. So Redis itself has changed.
            if wall_ms() - fenced_ms > self._reclaim_after_ms:
                await self._assignment.reclaim(partition)

    def _hold_back_leaders(self) -> None:
        """Clicks are small, and are read far faster than impressions. Unchecked, a backlog's would fill the memory."""
        behind = {
            partition: owned.task.stage.clock_ms
            for partition, probe in self._probes.items()
            if (owned := self._assignment.owned.get(partition))
            and self._consumer.fetched_to(partition) < probe.offset
            and owned.task.stage.clock_ms != NO_TIME
        }
        limit_ms = min(behind.values(), default=0) + _MAX_LEAD_MS
        self._consumer.held_back = frozenset(partition for partition, at_ms in behind.items() if at_ms > limit_ms)

    async def _refetch_if_dropped(self, partition: TP, offset: int) -> None:
        """A slice that Faust has dropped shows as a gap before the next. The last of a burst has no next."""
        waiting_at, since_ms = self._waiting_since.pop(partition, (-1, 0))
        if self._consumer.fetched_to(partition) <= offset:
            return
        if waiting_at != offset:
            self._waiting_since[partition] = offset, wall_ms()
        elif wall_ms() - since_ms < _STUCK_AFTER_MS:
            self._waiting_since[partition] = offset, since_ms
        else:
            await self._consumer.rewind(partition, offset)

    async def _probe(self) -> None:
        """Asks the broker itself, because the high-water mark of the last fetch goes stale when it is away."""
        inputs = [name for name, owned in self._assignment.owned.items() if isinstance(owned.task.stage, RouteStage)]
        self._probes = {name: probe for name, probe in self._probes.items() if name in inputs}
        asked_ms, consumer = wall_ms(), self._consumer
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                for name, probe in self._probes.items():
                    # A transaction's marker takes an offset but is never delivered.
                    if await consumer.ask("position", TopicPartition(*name)) >= probe.offset:
                        self._probes[name] = _Probe(probe.wall_ms, min(probe.offset, consumer.fetched_to(name)))
                if unprobed := [TopicPartition(*name) for name in inputs if name not in self._probes]:
                    for name, end in (await consumer.ask("end_offsets", unprobed)).items():
                        self._probes[TP(*name)] = _Probe(asked_ms, end)
        except (TimeoutError, KafkaError, IllegalStateError):
            pass  # The clock holds until the broker answers.
