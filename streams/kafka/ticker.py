"""What a worker does between slices: it tells the stages which partitions are caught up, and spreads their marks."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from typing import Final, NamedTuple

import psutil
from aiokafka import TopicPartition
from aiokafka.errors import IllegalStateError, KafkaError
from faust.types import TP

from models.events import NEVER, NO_TIME
from models.options import MINUTE, SECOND
from streams.kafka.assignment import Assignment
from streams.kafka.continuity import Continuity
from streams.kafka.feeder import Feeder, Work
from streams.kafka.monitoring import WorkerMetrics
from streams.kafka.partitions import OwnedPartition
from streams.kafka.slices import SliceConsumer
from streams.kafka.wire import Outgoing
from streams.stages.route import RouteStage
from streams.wall import wall_ms

TICK_S: Final = 0.25
_PROBE_TIMEOUT_S: Final = 5
_MAX_LEAD_MS: Final = 10 * MINUTE
_BACKLOG_RECORDS: Final = 5000
_STUCK_AFTER_MS: Final = 10 * SECOND


class _Probe(NamedTuple):
    """A partition is caught up as of `wall_ms` once its task has reached `offset`."""

    wall_ms: int
    offset: int
    records_end: int = NEVER
    """Set if the consumer has got there, and found no record from this offset on."""


class Ticker:
    def __init__(
        self,
        consumer: SliceConsumer,
        assignment: Assignment,
        feeder: Feeder,
        continuity: Continuity,
        metrics: WorkerMetrics,
        reclaim_after_ms: int,
        idle_after_ms: int,
    ) -> None:
        self._consumer = consumer
        self._assignment = assignment
        self._feeder = feeder
        self._continuity = continuity
        self._metrics = metrics
        self._reclaim_after_ms = reclaim_after_ms
        # Every task tells every partition of the next stage, so this is kept rare.
        self._broadcast_every_ms = min(3 * SECOND, idle_after_ms // 4)
        self._broadcast_ms = 0
        self._has_backlog = False
        self._probes: dict[TP, _Probe] = {}
        self._waiting_since: dict[TP, tuple[int, int]] = {}

    async def tick(self) -> None:
        if broadcast := wall_ms() - self._broadcast_ms >= self._broadcast_every_ms:
            self._broadcast_ms, size = wall_ms(), psutil.Process().memory_info().rss
            for held in self._assignment.owned.values():
                held.task.stage.status.owner_bytes = size
            await self._commit_group_offsets()
        # The clock waits for idle partitions' word. In a backlog, sessions would pile up between two broadcasts.
        if probed := broadcast or self._has_backlog:
            await self._probe()
        telling = defaultdict[str, dict[TP, Work]](dict)
        for partition, held in list(self._assignment.owned.items()):
            is_idle = probed and held.stage_name == "route" and self._is_caught_up(partition, held)
            tells = is_idle or (broadcast and not held.is_resting)
            if held.task.stage.has_orders or held.task.stage.is_unfinished or (held.is_untidy and not tells):
                async with self._assignment.working_on(partition) as owned:
                    if owned:
                        await owned.obey()
                        await owned.tidy()
            if tells:
                telling[held.stage_name][partition] = partial(self._broadcast, partition)
        for works in telling.values():
            await self._feeder.flush(works)
        # Had another worker taken them, a rebalance would have said so by now. So Redis itself has changed.
        fenced = self._assignment.fenced_ms
        if overdue := [name for name, fenced_ms in fenced.items() if wall_ms() - fenced_ms > self._reclaim_after_ms]:
            await self._assignment.reclaim(overdue)

    def _is_caught_up(self, partition: TP, owned: OwnedPartition) -> bool:
        return partition in self._probes and owned.task.offset >= self._probes[partition].offset

    async def _broadcast(self, partition: TP, owned: OwnedPartition) -> Outgoing:
        task, probe = owned.task, self._probes.get(partition)
        if probe and task.offset >= probe.records_end:
            # A transaction's marker takes an offset but is never delivered.
            await self._feeder.pass_gap(partition, owned, probe.offset)
        if probe and self._is_caught_up(partition, owned):
            del self._probes[partition]
            task.stage.status.progress_ms = max(task.stage.status.progress_ms, probe.wall_ms)
            if isinstance(task.stage, RouteStage):
                task.stage.caught_up(probe.wall_ms)
        elif partition in self.leaders():
            task.stage.status.progress_ms = wall_ms()
        await self._refetch_if_dropped(partition, task.offset)
        return await owned.outgoing(broadcast=True)

    async def _commit_group_offsets(self) -> None:
        """Only lag monitors read them."""
        offsets = {TopicPartition(*name): one.task.claim.offset or 0 for name, one in self._assignment.owned.items()}
        with suppress(TimeoutError, KafkaError, IllegalStateError):
            if offsets:
                await asyncio.wait_for(self._consumer.ask("commit", offsets), _PROBE_TIMEOUT_S)

    def leaders(self) -> set[TP]:
        """Clicks are small, and are read far faster than impressions. Unchecked, a backlog's would fill the memory."""
        behind = {
            partition: owned.task.stage.clock_ms
            for partition, probe in self._probes.items()
            if (owned := self._assignment.owned.get(partition))
            and owned.stage_name == "route"
            and self._consumer.fetched_to(partition) < probe.offset
            and owned.task.stage.clock_ms != NO_TIME
        }
        limit_ms = min(behind.values(), default=0) + _MAX_LEAD_MS
        return {partition for partition, at_ms in behind.items() if at_ms > limit_ms}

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
        owned, consumer, asked_ms = dict(self._assignment.owned), self._consumer, wall_ms()
        offsets = {TopicPartition(*name): one.task.offset for name, one in owned.items()}
        self._probes = {name: _Probe(*probe[:2]) for name, probe in self._probes.items() if name in owned}
        lags = Counter[str]()
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                for asked, end in (await consumer.ask("end_offsets", list(offsets)) if offsets else {}).items():
                    name = TP(*asked)
                    self._continuity.check_end(name, offsets[asked], end)
                    lags[owned[name].stage_name] += end - offsets[asked]
                    probe = self._probes.setdefault(name, _Probe(asked_ms, end))
                    unseen = max(offsets[asked], consumer.fetched_to(name)) < probe.offset
                    if unseen and await consumer.ask("position", asked) >= probe.offset:
                        self._probes[name] = probe._replace(records_end=consumer.fetched_to(name))
        except (TimeoutError, KafkaError, IllegalStateError):
            return  # The clock holds until the broker answers.
        self._has_backlog = lags["route"] > _BACKLOG_RECORDS
        self._metrics.tasks.set(len(owned))
        self._metrics.lag.clear()
        for stage, lag in lags.items():
            self._metrics.lag.labels(stage).set(lag)
