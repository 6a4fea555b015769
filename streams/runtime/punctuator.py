"""What a worker does between batches: it finds which partitions are caught up, and broadcasts their watermarks."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Final, NamedTuple

from aiokafka import TopicPartition
from aiokafka.errors import IllegalStateError, KafkaError
from faust.types import TP

from models.events import NO_TIME
from models.options import MINUTE, SECOND
from streams.runtime import round_trips
from streams.runtime.assignment import Assignment
from streams.runtime.data_loss import DataLossGuard
from streams.runtime.faust_consumer import BatchConsumer
from streams.runtime.monitoring import WorkerMetrics
from streams.runtime.task_runner import TaskRunner
from streams.stages.route import RouteStage
from streams.wall import wall_ms

PUNCTUATE_EVERY_S: Final = 0.25
_BROADCASTS_A_SECOND: Final = 5
"""The most messages that one task spends on watermarks alone, unless `--idle-after` needs more."""
_PROBE_TIMEOUT_S: Final = 5
_MAX_LEAD_MS: Final = 10 * MINUTE
_BACKLOG_RECORDS: Final = 5000
_STUCK_AFTER_MS: Final = 10 * SECOND


class _Probe(NamedTuple):
    """A partition is caught up as of `wall_ms` once its task has reached `offset`."""

    wall_ms: int
    offset: int
    gap: range = range(0)
    """Offsets that are known to hold no record."""


class Punctuator:
    def __init__(
        self,
        consumer: BatchConsumer,
        assignment: Assignment,
        guard: DataLossGuard,
        metrics: WorkerMetrics,
        reclaim_after_ms: int,
        idle_after_ms: int,
        partitions: int,
    ) -> None:
        self._consumer = consumer
        self._assignment = assignment
        self._guard = guard
        self._metrics = metrics
        self._reclaim_after_ms = reclaim_after_ms
        # A broadcast may go to every partition of the next stage, so with more of those it is made less often.
        self._broadcast_every_ms = min(max(3 * SECOND, partitions * SECOND // _BROADCASTS_A_SECOND), idle_after_ms // 4)
        self._broadcast_ms = 0
        self._has_backlog = False
        self.is_answered = True
        """Whether the broker answered the latest probe."""
        self._probes: dict[TP, _Probe] = {}
        self._probed: set[TP] = set()
        """The partitions that the latest probe asked about. Any other is newly assigned."""
        self._waiting_since: dict[TP, tuple[int, int]] = {}

    async def punctuate(self) -> None:
        runners = dict(self._assignment.runners)
        if is_due := wall_ms() - self._broadcast_ms >= self._broadcast_every_ms:
            self._broadcast_ms = wall_ms()
            self._assignment.note_owner(runners.values())
            await self._commit_group_offsets()
        # The clock waits for idle partitions to report. In a backlog, sessions would pile up between two broadcasts.
        if has_probed := is_due or self._has_backlog or runners.keys() != self._probed:
            await self._probe()
        waiting = defaultdict[tuple[str, bool], list[TP]](list)
        for partition, runner in runners.items():
            runner.has_backlog = self._has_backlog
            is_idle = has_probed and runner.stage_name == "route" and self._is_caught_up(partition, runner)
            broadcasts = is_idle or (is_due and runner.may_broadcast)
            if broadcasts or runner.needs_attention:
                waiting[runner.stage_name, broadcasts].append(partition)
        for (_, broadcasts), partitions in waiting.items():
            await self._attend(partitions, broadcasts)
        await self._assignment.reclaim(wall_ms() - self._reclaim_after_ms)

    def leaders(self) -> set[TP]:
        """Clicks are small, and are read far faster than impressions. Unchecked, a backlog's would fill the memory."""
        behind = {
            partition: runner.task.stage.position_ms
            for partition, runner in self._assignment.runners.items()
            if runner.stage_name == "route"
            and self._may_be_behind(partition)
            and runner.task.stage.position_ms != NO_TIME
        }
        limit_ms = min(behind.values(), default=0) + _MAX_LEAD_MS
        return {partition for partition, at_ms in behind.items() if at_ms > limit_ms}

    def _may_be_behind(self, partition: TP) -> bool:
        if probe := self._probes.get(partition):
            return self._consumer.fetched_to(partition) < probe.offset
        return partition not in self._probed

    async def _attend(self, partitions: list[TP], broadcast: bool) -> None:
        """The partitions are of one stage, and their commits and watermarks each go in one request."""
        store = self._assignment.store
        async with self._assignment.locked(partitions) as held:
            for partition, runner in held.items():
                await runner.apply_commands()
                if broadcast:
                    await self._note_progress(partition, runner)
            due = [runner for runner in held.values() if broadcast or runner.commit_is_due]
            await self._assignment.send(await round_trips.commit(store, due, broadcast))
            round_trips.clear_outboxes(store, held.values())

    def _is_caught_up(self, partition: TP, runner: TaskRunner) -> bool:
        return partition in self._probes and runner.task.offset >= self._probes[partition].offset

    async def _note_progress(self, partition: TP, runner: TaskRunner) -> None:
        task = runner.task
        status = task.stage.status
        probe = self._probes.get(partition)
        if probe and task.offset in probe.gap:
            # A transaction's marker takes an offset but is never delivered.
            await self._assignment.pass_gap(partition, runner, probe.gap.stop)
        if probe and self._is_caught_up(partition, runner):
            del self._probes[partition]
            status.progress_ms = max(status.progress_ms, probe.wall_ms)
            status.restarts = 0
            if isinstance(task.stage, RouteStage):
                task.stage.caught_up(probe.wall_ms)
        elif partition in self.leaders():
            status.progress_ms = wall_ms()
        await self._refetch_if_dropped(partition, task.offset)

    async def _commit_group_offsets(self) -> None:
        """Only lag monitors read them."""
        runners = self._assignment.runners.items()
        offsets = {TopicPartition(*name): runner.task.lease.offset or 0 for name, runner in runners}
        with suppress(TimeoutError, KafkaError, IllegalStateError):
            if offsets:
                await asyncio.wait_for(self._consumer.ask("commit", offsets), _PROBE_TIMEOUT_S)

    async def _refetch_if_dropped(self, partition: TP, offset: int) -> None:
        """A batch that Faust has dropped shows as a gap before the next one, but the last of a burst has no next."""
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
        """Asks the broker itself, because the high-water mark of the last fetch goes stale when the broker is away."""
        runners = dict(self._assignment.runners)
        consumer = self._consumer
        asked_ms = wall_ms()
        offsets = {TopicPartition(*name): runner.task.offset for name, runner in runners.items()}
        self._probes = {name: _Probe(*probe[:2]) for name, probe in self._probes.items() if name in runners}
        lags = Counter[str]()
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                for asked, end in (await consumer.ask("end_offsets", list(offsets)) if offsets else {}).items():
                    name = TP(*asked)
                    self._guard.check_end(name, offsets[asked], end)
                    lags[runners[name].stage_name] += end - offsets[asked]
                    probe = self._probes.setdefault(name, _Probe(asked_ms, end))
                    if max(offsets[asked], consumer.fetched_to(name)) < probe.offset:
                        self._probes[name] = probe._replace(gap=await consumer.gap(name))
        except (TimeoutError, KafkaError, IllegalStateError):
            self.is_answered = False
            return  # The clock holds until the broker answers.
        self.is_answered = True
        self._probed = set(runners)
        self._has_backlog = lags["route"] > _BACKLOG_RECORDS
        self._metrics.note_lags(lags, len(runners))
