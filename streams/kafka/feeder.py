"""Gives slices to the partitions that a worker owns, with no record skipped, and sends what comes of them."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from aiokafka import TopicPartition
from faust.types import TP

from streams.kafka.assignment import Assignment
from streams.kafka.continuity import Continuity
from streams.kafka.monitoring import WorkerMetrics
from streams.kafka.partitions import OwnedPartition
from streams.kafka.slices import Slice, SliceConsumer
from streams.kafka.turns import LEARNING
from streams.kafka.wire import Outgoing
from streams.wall import wall_ms

Work = Callable[[OwnedPartition], Awaitable[Outgoing]]


class Feeder:
    def __init__(
        self, consumer: SliceConsumer, assignment: Assignment, continuity: Continuity, metrics: WorkerMetrics
    ) -> None:
        self._consumer = consumer
        self._assignment = assignment
        self._continuity = continuity
        self._metrics = metrics

    async def take(self, stage: str, slices: list[Slice]) -> None:
        """One stage's turn. Its outputs go in one request, and those that are for this worker are taken at once."""
        started, turns, hands_on = time.perf_counter(), self._consumer.turns, stage in ("route", "join")
        works = {fetched.partition: partial(self._take_slice, fetched) for fetched in slices}
        async with self._together(works) as (outgoing, _):
            if not hands_on:
                turns.end(stage)
            await self._assignment.courier.deliver(outgoing)
        self._metrics.observe(stage, time.perf_counter() - started, slices[0].sent_ms)
        onward = self._hand_on(outgoing)
        for later in onward:
            turns.begin(later)
        if hands_on:
            turns.end(stage)
        for later, some in onward.items():
            await self.take(later, some)

    async def flush(self, works: Mapping[TP, Work]) -> None:
        """Sends what some partitions of one stage give, in one request, and leaves them committed."""
        async with self._together(works) as (outgoing, done):
            await self._assignment.courier.deliver(outgoing)
            for partition in done:
                with self._assignment.unless_fenced(partition):
                    self._assignment.owned[partition].settle()

    @asynccontextmanager
    async def _together(self, works: Mapping[TP, Work]) -> AsyncIterator[tuple[Outgoing, list[TP]]]:
        """Does the work of those partitions that are still ours, and holds them while its outputs are sent."""
        outgoing, done = Outgoing(), []
        async with AsyncExitStack() as held:
            # Two turns of one stage can overlap, so both take their locks in one order.
            for partition in sorted(works):
                if owned := await held.enter_async_context(self._assignment.working_on(partition)):
                    with self._assignment.unless_fenced(partition):
                        outgoing.add(await works[partition](owned))
                        done.append(partition)
            yield outgoing, done

    def _hand_on(self, sent: Outgoing) -> dict[str, list[Slice]]:
        """Spares the consumer what is in our trays. Gives, by stage, what is to be taken at once."""
        slices, consumer = defaultdict[str, list[Slice]](list), self._consumer
        for partition in {TP(*partition) for partition, _ in sent.envelopes} & self._assignment.owned.keys():
            owned = self._assignment.owned[partition]
            if owned.stage_name in LEARNING:
                # Fetching the last of them begins its turn.
                consumer.skip_to(partition, owned.tray.run_end(consumer.fetched_to(partition)) - 1)
            elif (end := owned.tray.run_end(owned.task.offset)) > owned.task.offset:
                consumer.skip_to(partition, end)
                slices[owned.stage_name].append(Slice(partition, end, end, [], wall_ms()))
        return slices

    async def _take_slice(self, fetched: Slice, owned: OwnedPartition) -> Outgoing:
        task, first = owned.task, fetched.records[0].offset if fetched.records else fetched.end
        if first > owned.tray.run_end(task.offset):
            if fetched.start > task.offset:
                # Faust drops queued events in a rebalance. Nothing may be skipped, so read them again.
                if fetched.partition in self._consumer.assignment():
                    await self._consumer.rewind(fetched.partition, task.offset)
                return Outgoing()
            await self.pass_gap(fetched.partition, owned, first)
        if fetched.end <= task.offset:
            return Outgoing()
        await owned.obey()
        return await owned.take(fetched)

    async def pass_gap(self, partition: TP, owned: OwnedPartition, offset: int) -> None:
        """Transactions and compaction leave gaps. So does retention, over which aiokafka jumps without a word."""
        if offset > owned.task.offset:
            first = (await self._consumer.ask("beginning_offsets", [TopicPartition(*partition)]))[partition]
            self._continuity.check_start(partition, owned.task, first)
            owned.task.offset = max(offset, owned.task.offset)
