"""Every override of Faust's and aiokafka's private methods. Both are pinned for this file's sake.

Faust spends about 100 µs on each event that it delivers, so here an event is all that one fetch gave a stage.
Positions come from the store, not from the consumer group, whose offsets only inform lag monitors.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Final, NamedTuple, cast

from aiokafka import ConsumerRecord
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.errors import IllegalStateError
from faust.transport.drivers import aiokafka as driver
from faust.types import TP

from streams.kafka.turns import LEARNING_TURN_S, Turns

_FETCH_WAIT_MS: Final = 25
_PICK_UP_S: Final = 0.005
"""aiokafka starts no fetch while records this young wait. One for the quiet partitions would hold up the next."""


class Slice(NamedTuple):
    """Consecutive records of one partition: all that it holds from offset `start` to before `end`."""

    partition: TP
    start: int
    end: int
    records: list[Any]
    """Each has `offset`, `value` and `headers`."""
    sent_ms: int


class _Thread(driver.AIOKafkaConsumerThread):
    """Slices and seeks on the consumer's own thread, so that no fetch can slip between a seek and its bookkeeping."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.fetched_to: dict[TP, int] = {}
        self.skips: dict[TP, int] = {}

    async def rewind(self, partition: TP, offset: int) -> None:
        self._ensure_consumer().seek(driver.ensure_aiokafka_TP(partition), offset)
        self.fetched_to[partition] = offset
        self.skips.pop(partition, None)

    async def on_partitions_revoked(self, revoked: set[TP]) -> None:
        await super().on_partitions_revoked(revoked)
        self.fetched_to.clear()
        self.skips.clear()

    def _create_worker_consumer(self, transport: driver.Transport) -> Any:
        consumer = super()._create_worker_consumer(transport)
        # Faust's fixed 1.5 s would stall busy partitions behind a fetch for quiet ones.
        consumer._fetch_max_wait_ms = _FETCH_WAIT_MS
        consumer._isolation_level = "read_committed"
        return consumer

    async def _fetch_records(self, consumer: Any, active_partitions: set[TP], *args: Any, **kwargs: Any) -> Any:
        # Only what is asked for is fetched, and only then: what aiokafka fetches ahead is stale by the time it is used.
        consumer._fetcher._prefetch_backoff = _PICK_UP_S
        assigned = consumer.assignment()
        while self.skips:
            partition, offset = self.skips.popitem()
            if partition in assigned and offset > self.fetched_to.get(partition, offset):
                consumer.seek(driver.ensure_aiokafka_TP(partition), offset)
                self.fetched_to[partition] = offset
        consumer.resume(*[partition for partition in assigned if partition in active_partitions])
        fetched = await super()._fetch_records(consumer, active_partitions, *args, **kwargs)
        consumer.pause(*consumer.assignment())
        rounds = defaultdict[str, list[Slice]](list)
        for (topic, number), records in fetched.items():
            partition, first, end = TP(topic, number), records[0].offset, records[-1].offset + 1
            start, self.fetched_to[partition] = min(self.fetched_to.get(partition, first), first), end
            rounds[cast(SliceConsumer, self.consumer).turns.stage_of[topic]].append(
                Slice(partition, start, end, records, records[0].timestamp)
            )
        # Each stage's slices travel as one record.
        return {
            one.partition: [ConsumerRecord(*one.partition, one.end - 1, one.sent_ms, 0, None, some, None, -1, -1, ())]
            for some in rounds.values()
            for one in some[:1]
        }


class SliceConsumer(driver.Consumer):
    _thread: _Thread

    positions: Callable[[set[TP]], Awaitable[dict[TP, int]]]
    """Loads the assigned partitions' tasks, and says where each must be read from."""
    turns: Turns
    leaders: Callable[[], set[TP]]
    """The partitions that must wait for the others to catch up."""

    def fetched_to(self, partition: TP) -> int:
        return self._thread.fetched_to.get(partition, 0)

    def skip_to(self, partition: TP, offset: int) -> None:
        """From the next fetch on."""
        self._thread.skips[partition] = offset

    async def ask(self, method: str, *arguments: object) -> Any:
        """Calls a method of aiokafka's consumer, on the thread that it lives in."""
        return await self._thread.call_thread(getattr(self._thread._ensure_consumer(), method), *arguments)

    async def rewind(self, partition: TP, offset: int) -> None:
        # A rebalance may have taken the partition meanwhile, and will then make its own seeks.
        with suppress(IllegalStateError):
            await self._thread.call_thread(self._thread.rewind, partition, offset)
        self._read_offset.pop(partition, None)

    async def seek_to_committed(self) -> Mapping[TP, int]:
        # Faust calls this last in a rebalance. A seek made in any of its signals would be undone here.
        self.turns.reset()
        offsets = await self.positions(self.assignment())
        for partition, offset in offsets.items():
            await self.rewind(partition, offset)
        return offsets

    def on_buffer_full(self, tp: TP) -> None:
        """The full queue is back-pressure enough. Faust would also pause the partition and sleep for a second."""

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust would log an error for every partition that is merely quiet."""

    def _new_consumer_thread(self) -> _Thread:
        return _Thread(self, loop=self.loop, beacon=self.beacon)

    async def _getmany(self, active_partitions: set[TP] | None, timeout: float) -> Any:
        wanted = await self.turns.wanted(active_partitions or set()) - self.leaders()
        if not wanted:  # To aiokafka, no partitions means all of them.
            await asyncio.sleep(_FETCH_WAIT_MS / 1000)
            return {}
        fetched = await super()._getmany(wanted, min(timeout, LEARNING_TURN_S))
        for partition in fetched:
            self.turns.begin(self.turns.stage_of[partition.topic])
        return fetched

    async def _add_gap(self, tp: TP, offset_from: int, offset_to: int) -> None:
        """The offsets between two slices' last records are not a gap."""

    def _new_offset(self, tp: TP) -> int | None:
        # Faust has not seen most partitions' records, so the ticker commits the group's offsets.
        self._acked[tp].clear()
        self._acked_index[tp].clear()
        return None


def install() -> None:
    logging.getLogger(__name__).setLevel(logging.ERROR)  # Faust logs its chatter under each subclass's module.
    driver.Transport.Consumer = SliceConsumer
    # Records come as they were parsed, without `topic` and `partition`. Copying each would cost more than that.
    PartitionRecords._consumer_record = lambda _, __, record: record
