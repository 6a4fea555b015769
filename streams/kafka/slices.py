"""Every override of Faust's and aiokafka's private methods. Both are pinned for this file's sake.

Faust spends about 150 µs on each event that it delivers, so here an event is a whole slice of fetched records.
Positions come from the store, not from the consumer group, whose offsets only inform lag monitors.
"""

import dataclasses
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Final, NamedTuple

from aiokafka.errors import IllegalStateError
from faust.transport.drivers import aiokafka as driver
from faust.types import TP

_SLICE_RECORDS: Final = 1000
_FETCH_WAIT_MS: Final = 25


class Slice(NamedTuple):
    """Consecutive records of one partition: all that it holds from offset `start` to before `end`."""

    partition: TP
    start: int
    end: int
    records: list[Any]


class _Thread(driver.AIOKafkaConsumerThread):
    """Slices and seeks on the consumer's own thread, so that no fetch can slip between a seek and its bookkeeping."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.fetched_to: dict[TP, int] = {}

    async def rewind(self, partition: TP, offset: int) -> None:
        self._ensure_consumer().seek(driver.ensure_aiokafka_TP(partition), offset)
        self.fetched_to[partition] = offset

    async def on_partitions_revoked(self, revoked: set[TP]) -> None:
        await super().on_partitions_revoked(revoked)
        self.fetched_to.clear()

    def _create_worker_consumer(self, transport: driver.Transport) -> Any:
        consumer = super()._create_worker_consumer(transport)
        # Faust's fixed 1.5 s would stall busy partitions behind a fetch for quiet ones.
        consumer._fetch_max_wait_ms = _FETCH_WAIT_MS
        consumer._isolation_level = "read_committed"
        return consumer

    async def _fetch_records(self, *args: Any, **kwargs: Any) -> Any:
        fetched = await super()._fetch_records(*args, **kwargs)
        return {partition: self._sliced(TP(*partition), records) for partition, records in fetched.items()}

    def _sliced(self, partition: TP, records: list[Any]) -> list[Any]:
        events = []
        for first in range(0, len(records), _SLICE_RECORDS):
            some = records[first : first + _SLICE_RECORDS]
            start, end = min(self.fetched_to.get(partition, some[0].offset), some[0].offset), some[-1].offset + 1
            self.fetched_to[partition] = end
            events.append(dataclasses.replace(some[-1], key=None, value=Slice(partition, start, end, some)))
        return events


class SliceConsumer(driver.Consumer):
    _thread: _Thread

    positions: Callable[[set[TP]], Awaitable[dict[TP, int]]]
    """Loads the assigned partitions' tasks, and says where each must be read from."""
    held_back: frozenset[TP] = frozenset()

    def fetched_to(self, partition: TP) -> int:
        return self._thread.fetched_to.get(partition, 0)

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
        # To aiokafka, no partitions means all of them.
        return await super()._getmany((active_partitions or set()) - self.held_back or active_partitions, timeout)

    async def _add_gap(self, tp: TP, offset_from: int, offset_to: int) -> None:
        """The offsets between two slices' last records are not a gap."""

    def _new_offset(self, tp: TP) -> int | None:
        # One agent takes a partition's slices in order, so the last acknowledged one covers the rest.
        acked = self._acked[tp]
        offset = max(acked) + 1 if acked else None
        acked.clear()
        self._acked_index[tp].clear()
        return offset


def install() -> None:
    logging.getLogger(__name__).setLevel(logging.ERROR)  # Faust logs its chatter under each subclass's module.
    driver.Transport.Consumer = SliceConsumer
