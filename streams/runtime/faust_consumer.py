"""Sets Faust up, and holds every override of its and aiokafka's private methods. Both are pinned for this file's sake.

Faust spends about 100 µs on each event that it delivers, so here an event is all that one fetch gave a stage: a list
of batches. Positions come from the store, not from the consumer group, whose offsets only inform lag monitors.
"""

import asyncio
import gzip
import logging
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Final, cast

import faust
import uvloop
from aiokafka import ConsumerRecord
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.errors import IllegalStateError, KafkaTimeoutError
from aiokafka.record._crecords import default_records
from faust.transport.drivers import aiokafka as driver
from faust.types import TP
from mode.threads import WorkerThread

from streams.kafka.clients import stopped, tls_context
from streams.runtime.task_runner import Batch
from streams.settings import KafkaSettings

# aiokafka starts no fetch while records this young wait. One for the quiet partitions would hold up the next.
_PICK_UP_S: Final = 0.005
# A broker ends this wait as soon as it has a record.
_IDLE_WAIT_S: Final = 0.25
# What one fetch should give of one partition, once it is unpacked, and the least that is asked for.
_BATCH_BYTES: Final = 2_000_000
_FIRST_FETCH_BYTES: Final = 64_000
# Faust can drop an event, and then no agent reports it as done.
_LONGEST_BATCH_S: Final = 5
_ANSWER_S: Final = 90
# Each partition in a fetch has a cost. So while others are busy, a topic that has been silent this long is asked for
# only this often.
_SILENT_S: Final = 60
_ASK_SILENT_EVERY_S: Final = 0.5


class _DaemonThread(WorkerThread):
    """A consumer that cannot reach Kafka may never finish stopping, and must not keep the process alive."""

    def start(self) -> None:
        self.daemon = True
        super().start()


class _Thread(driver.AIOKafkaConsumerThread):
    """Batches and seeks on the consumer's own thread, so that no fetch can slip between a seek and its bookkeeping."""

    Worker = _DaemonThread

    def __post_init__(self) -> None:
        super().__post_init__()
        self.fetched_to: dict[TP, int] = {}
        self._fetch_bytes = _FIRST_FETCH_BYTES
        self.was_busy = False

    async def rewind(self, partition: TP, offset: int) -> None:
        self._ensure_consumer().seek(driver.ensure_aiokafka_TP(partition), offset)
        self.fetched_to[partition] = offset

    async def gap(self, partition: TP) -> range:
        position = await self._ensure_consumer().position(driver.ensure_aiokafka_TP(partition))
        # From the start of a rebalance until its seeks, nothing is known of what lies before the position.
        return range(self.fetched_to.get(partition, position), position)

    async def on_thread_stop(self) -> None:
        await stopped(super().on_thread_stop())

    async def on_partitions_revoked(self, revoked: set[TP]) -> None:
        await super().on_partitions_revoked(revoked)
        self.fetched_to.clear()

    async def on_partitions_assigned(self, assigned: set[TP], generation_id: int = 0) -> None:
        # The positions are now the group's offsets, whatever has been fetched or sought since the rebalance began.
        self.fetched_to.clear()
        await super().on_partitions_assigned(assigned, generation_id)

    def _create_worker_consumer(self, transport: driver.Transport) -> Any:
        consumer = super()._create_worker_consumer(transport)
        consumer._isolation_level = "read_committed"
        return consumer

    async def _fetch_records(self, consumer: Any, active_partitions: set[TP], *_: Any, **__: Any) -> Any:
        # Only what is asked for is fetched, and only then: what aiokafka fetches ahead is stale by the time it is used.
        fetcher = consumer._fetcher
        fetcher._prefetch_backoff = _PICK_UP_S
        # A broker holds a fetch for quiet partitions open, and the next must wait. So the wait is short when busy.
        # aiokafka asks again whenever a wait ends, and a few such fetches are enough to show that a burst is over.
        wait_s, timeout_s = (_PICK_UP_S, 4 * _PICK_UP_S) if self.was_busy else (_IDLE_WAIT_S, _IDLE_WAIT_S)
        fetcher._fetch_max_wait_ms = round(wait_s * 1000)
        fetcher._max_partition_fetch_bytes = self._fetch_bytes
        consumer.resume(*[partition for partition in consumer.assignment() if partition in active_partitions])
        fetched = await super()._fetch_records(consumer, active_partitions, timeout_s)
        consumer.pause(*consumer.assignment())
        self.was_busy = bool(fetched)
        self._size_fetches(max((sum(len(one.value or b"") for one in some) for some in fetched.values()), default=0))
        by_stage = defaultdict[str, list[Batch]](list)
        for (topic, number), records in fetched.items():
            partition = TP(topic, number)
            first = records[0]
            start = min(self.fetched_to.get(partition, first.offset), first.offset)
            end = self.fetched_to[partition] = records[-1].offset + 1
            stage = cast(BatchConsumer, self.consumer).stage_of[topic]
            by_stage[stage].append(Batch(partition, start, end, records, first.timestamp))
        return {batches[0].partition: [_as_one_record(batches)] for batches in by_stage.values()}

    def _size_fetches(self, largest_bytes: int) -> None:
        """Kafka counts compressed bytes, and a megabyte of those can unpack to twenty."""
        if largest_bytes:
            wanted = self._fetch_bytes * min(_BATCH_BYTES / largest_bytes, 1.2)
            self._fetch_bytes = round(min(max(wanted, _FIRST_FETCH_BYTES), _BATCH_BYTES))


def _as_one_record(batches: list[Batch]) -> Any:
    first = batches[0]
    return ConsumerRecord(*first.partition, first.end - 1, first.sent_ms, 0, None, batches, None, -1, -1, ())


class BatchConsumer(driver.Consumer):
    """Fetches only when the agents have finished the last fetch, so records wait in Kafka and not in a queue."""

    _thread: _Thread

    stage_of: Mapping[str, str]
    """By topic."""
    fetch_every_s: float
    """The least time between two fetches. A batch has fixed costs, which a few events would not be worth."""
    positions: Callable[[set[TP]], Awaitable[dict[TP, int]]]
    """Loads the assigned partitions' tasks, and says where each must be read from."""
    leaders: Callable[[], set[TP]]
    """The partitions that must wait for the others to catch up."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._unfinished = 0
        self._all_finished = asyncio.Event()
        self._next_fetch_s = 0.0
        self._has_routed = False
        self._heard_s = defaultdict[str, float](lambda: -math.inf)
        """When each topic last gave a record."""
        self._all_asked_s = -math.inf

    def finished(self) -> None:
        """An agent is done with one event."""
        self._unfinished -= 1
        if self._unfinished <= 0:
            self._all_finished.set()

    def fetched_to(self, partition: TP) -> int:
        return self._thread.fetched_to.get(partition, 0)

    async def gap(self, partition: TP) -> range:
        """The offsets that the consumer has passed since its last record or seek, which therefore hold no record."""
        return cast(range, await self._thread.call_thread(self._thread.gap, partition))

    async def ask(self, method: str, *arguments: object) -> Any:
        """Calls a method of aiokafka's consumer, on the thread that it lives in."""
        try:
            async with asyncio.timeout(_ANSWER_S):
                return await self._thread.call_thread(getattr(self._thread._ensure_consumer(), method), *arguments)
        except TimeoutError:
            raise KafkaTimeoutError(f"no answer to {method} in {_ANSWER_S} s") from None

    async def rewind(self, partition: TP, offset: int) -> None:
        # A rebalance may have taken the partition meanwhile, and will then make its own seeks.
        with suppress(IllegalStateError):
            await self._thread.call_thread(self._thread.rewind, partition, offset)
        self._read_offset.pop(partition, None)

    async def seek_to_committed(self) -> Mapping[TP, int]:
        # Faust calls this last in a rebalance. A seek made in any of its signals would be undone here.
        self._all_finished.set()
        offsets = await self.positions(self.assignment())
        for partition, offset in offsets.items():
            await self.rewind(partition, offset)
        return offsets

    def on_buffer_full(self, tp: TP) -> None:
        """The full queue is back-pressure enough. Faust would also pause the partition and sleep for a second."""

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust would log an error for every partition that is merely quiet."""

    def _new_consumer_thread(self) -> _Thread:
        return _Thread(self, loop=self.loop, beacon=self.beacon, thread_loop=uvloop.new_event_loop())

    async def _getmany(self, active_partitions: set[TP] | None, timeout: float) -> Any:
        if self._unfinished > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_BATCH_S):
                    await self._all_finished.wait()
        wanted = (active_partitions or set()) - self.leaders()
        left_s = self._next_fetch_s - self.loop.time()
        if self._has_routed and left_s > 2 * _PICK_UP_S:
            # What the route stage has just sent on is fetched at once, so that a click waits for one turn only.
            wanted = {partition for partition in wanted if self.stage_of[partition.topic] != "route"}
        else:
            await asyncio.sleep(left_s)
            self._next_fetch_s = self.loop.time() + self.fetch_every_s
            wanted = self._worth_asking(wanted)
        # To aiokafka, no partitions means all of them.
        fetched = await super()._getmany(wanted, timeout) if wanted else {}
        topics = (batch.partition.topic for (record,) in fetched.values() for batch in record.value)
        self._heard_s.update(dict.fromkeys(topics, self.loop.time()))
        self._has_routed = any(self.stage_of[topic] == "route" for topic, _ in fetched)
        self._unfinished = len(fetched)
        self._all_finished.clear()
        return fetched

    def _worth_asking(self, partitions: set[TP]) -> set[TP]:
        now_s = self.loop.time()
        if self._thread.was_busy and now_s < self._all_asked_s + _ASK_SILENT_EVERY_S:
            return {partition for partition in partitions if now_s < self._heard_s[partition.topic] + _SILENT_S}
        self._all_asked_s = now_s
        return partitions

    async def _add_gap(self, tp: TP, offset_from: int, offset_to: int) -> None:
        """The offsets between two batches' last records are not a gap."""

    def _new_offset(self, tp: TP) -> int | None:
        # Faust has not seen most partitions' records, so the punctuator commits the group's offsets.
        self._acked[tp].clear()
        self._acked_index[tp].clear()
        return None


def use_batch_consumer() -> None:
    logging.getLogger(__name__).setLevel(logging.ERROR)  # Faust logs its chatter under each subclass's module.
    driver.Transport.Consumer = BatchConsumer
    # Records come as they were parsed, without `topic` and `partition`. Copying each would cost more than that.
    PartitionRecords._consumer_record = lambda _, __, record: record
    # aiokafka opens each batch as a file, and live a batch has a record or two.
    default_records.gzip_decode = gzip.decompress


def new_app(kafka: KafkaSettings, group: str, takeover_after_ms: int, datadir: str) -> faust.App:
    session_s = takeover_after_ms / 1000
    context = tls_context(kafka)
    credentials: Any = context
    if kafka.uses_sasl:
        credentials = faust.SASLCredentials(
            username=kafka.kafka_user,
            password=kafka.kafka_password,
            ssl_context=context,
            mechanism=kafka.kafka_sasl.upper(),
        )
    app = faust.App(
        group,
        broker=[f"kafka://{server}" for server in kafka.servers],
        broker_client_id="goalstream",
        broker_credentials=credentials,
        broker_session_timeout=session_s,
        broker_heartbeat_interval=min(session_s / 4, 1),
        broker_request_timeout=max(90, session_s),
        # aiokafka makes its first fetch unasked, and Faust's default size would bring a backlog's clicks all at once.
        consumer_max_fetch_size=_FIRST_FETCH_BYTES,
        datadir=datadir,
        key_serializer="raw",
        value_serializer="raw",
        stream_buffer_maxsize=2,
        stream_recovery_delay=0,
        stream_wait_empty=False,
        table_standby_replicas=0,
        topic_allow_declare=False,
        topic_disable_leader=True,
        web_bind="127.0.0.1",
        web_enabled=False,
        loop=asyncio.get_running_loop(),
    )
    app.finalize()
    return app
