"""What a worker does between slices: it tells the stages which partitions are caught up, and spreads their marks."""

import asyncio
from typing import Final, NamedTuple

from aiokafka import TopicPartition
from aiokafka.errors import IllegalStateError, KafkaError
from faust.types import TP

from models.events import NO_TIME
from models.options import MINUTE
from streams.kafka.assignment import Assignment
from streams.kafka.slices import SliceConsumer
from streams.stages.route import RouteStage
from streams.wall import wall_ms

TICK_S: Final = 0.5
_PROBE_TIMEOUT_S: Final = 5
_MAX_LEAD_MS: Final = 10 * MINUTE


class _Probe(NamedTuple):
    """A partition is caught up as of `wall_ms` once its task has reached `offset`."""

    wall_ms: int
    offset: int


class Ticker:
    def __init__(self, consumer: SliceConsumer, assignment: Assignment, reclaim_after_ms: int) -> None:
        self._consumer = consumer
        self._assignment = assignment
        self._reclaim_after_ms = reclaim_after_ms
        self._probes: dict[TP, _Probe] = {}

    async def tick(self) -> None:
        assignment = self._assignment
        await self._probe()
        behind: dict[TP, int] = {}
        for partition in list(assignment.owned):
            async with assignment.working_on(partition) as owned:
                if owned is None:
                    continue
                stage, probe = owned.task.stage, self._probes.get(partition)
                if probe and owned.task.offset >= probe.offset:
                    stage.caught_up(self._probes.pop(partition).wall_ms)
                elif probe and stage.clock_ms != NO_TIME:
                    behind[partition] = stage.clock_ms
                await owned.flush(broadcast=True)
        # Clicks are small and are read far faster than impressions. Unchecked, a backlog's would all be in memory.
        slowest_ms = min(behind.values(), default=0)
        self._consumer.held_back = {name for name, at_ms in behind.items() if at_ms > slowest_ms + _MAX_LEAD_MS}
        for partition, fenced_ms in list(assignment.fenced_ms.items()):
            # Had another worker taken it, a rebalance would have said so by now. So Redis itself has changed.
            if wall_ms() - fenced_ms > self._reclaim_after_ms:
                await assignment.reclaim(partition)

    async def _probe(self) -> None:
        """Asks the broker itself, because the high-water mark of the last fetch goes stale when it is away."""
        inputs = [name for name, owned in self._assignment.owned.items() if isinstance(owned.task.stage, RouteStage)]
        probes = {name: probe for name, probe in self._probes.items() if name in inputs}
        asked_ms = wall_ms()
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                ends = (
                    await self._consumer.ask("end_offsets", [TopicPartition(*name) for name in inputs])
                    if inputs
                    else {}
                )
                for name in inputs:
                    probe = probes.setdefault(name, _Probe(asked_ms, ends[name]))
                    fetched_to = self._consumer.fetched_to.get(name, 0)
                    # A transaction's marker takes an offset but is never delivered.
                    if name in self._probes and fetched_to < probe.offset <= await self._position(name):
                        probes[name] = _Probe(probe.wall_ms, self._consumer.fetched_to.get(name, 0))
        except (TimeoutError, KafkaError, IllegalStateError):
            pass  # The clock holds until the broker answers.
        self._probes = probes

    async def _position(self, partition: TP) -> int:
        return int(await self._consumer.ask("position", TopicPartition(*partition)))
