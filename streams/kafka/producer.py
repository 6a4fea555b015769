"""The asynchronous producer that workers and the API send with."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Final

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaConnectionError, KafkaError, KafkaTimeoutError, UnknownTopicOrPartitionError
from xxhash import xxh32_intdigest

from streams.errors import GoalstreamError
from streams.kafka.clients import connection, explained, stopped
from streams.kafka.messages import Message
from streams.settings import KafkaSettings
from streams.wall import wall_ms

_BATCH_BYTES: Final = 900_000
"""A batch fits a topic with Kafka's default limit. A larger message goes alone, and only the broker judges it."""
_REQUEST_BYTES: Final = 8_000_000
"""aiokafka puts all of a broker's waiting batches in one request, and a broker hangs up on one of over 100 MB."""
_REFUSAL_SHOWN_S: Final = 60
"""Without further traffic nothing tells whether a topic still refuses, so a refusal is reported for this long."""

_Partition = tuple[str, int]


class Producer:
    """It fills batches itself: aiokafka's `send` costs more for each record than all the rest of its handling.

    aiokafka uses up the sequence numbers of a batch that it drops or the broker refuses, and the broker then refuses
    all later ones for that partition. A producer that `recovers` replaces such a client. Any other producer fails for
    good at its first failure, because workers' receivers would take a later message as proof of the earlier ones.
    """

    def __init__(self, settings: KafkaSettings, recovers: bool) -> None:
        self._settings = settings
        self._recovers = recovers
        self._client: Any = None
        self._connecting = asyncio.Lock()
        self._stopping: set[asyncio.Task[None]] = set()
        self._fatal: GoalstreamError | None = None
        self._overdue: dict[asyncio.Future[Any], str] = {}
        """The topic of each batch that is still unacknowledged after its delivery has timed out."""
        self._refusals: dict[str, tuple[float, str]] = {}
        """When and why each topic last refused a batch, unless it has accepted one since."""

    async def deliver(self, messages: Sequence[Message], timeout_s: float) -> dict[_Partition, list[range]]:
        """Returns each partition's offsets, a range for each batch, when every in-sync replica has them all.

        The timeout is needed because aiokafka retries for as long as it believes that a partition has a leader.
        """
        if self._fatal:
            raise self._fatal
        try:
            with explained(self._settings):
                async with asyncio.timeout(timeout_s):
                    return await self._deliver(await self.connect(), messages)
        except GoalstreamError as error:
            if not self._recovers:
                self._fatal = error
            raise

    def failure(self) -> str | None:
        """Why messages cannot be delivered at present, if they cannot."""
        if self._overdue:
            return f"Kafka at {self._settings.kafka} does not acknowledge writes to {min(self._overdue.values())}"
        since_s = time.monotonic() - _REFUSAL_SHOWN_S
        return next((reason for at_s, reason in self._refusals.values() if at_s > since_s), None)

    async def connect(self) -> Any:
        async with self._connecting:
            if self._client is None:
                # Receivers drop whatever is below a high-water mark, so retries must not reorder: hence idempotence.
                client = AIOKafkaProducer(
                    **connection(self._settings), enable_idempotence=True, max_batch_size=_BATCH_BYTES
                )
                try:
                    await client.start()
                except BaseException:
                    self._retire(client)
                    raise
                self._client = client
            return self._client

    async def close(self) -> None:
        if self._client:
            self._retire(self._client)
        await asyncio.gather(*map(stopped, self._stopping))

    async def _deliver(self, client: Any, messages: Sequence[Message]) -> dict[_Partition, list[range]]:
        offsets = defaultdict[_Partition, list[range]](list)
        unsent = {place: _batches(client, some) for place, some in (await self._by_partition(client, messages)).items()}
        # A partition's next batch waits for the one before, so that none is stored after one that was refused.
        while unsent:
            sent = []
            room = _REQUEST_BYTES
            try:
                for place, batches in list(unsent.items()):
                    if (batch := next(batches, None)) is None:
                        del unsent[place]
                        continue
                    topic, partition = place
                    with self._writing_to(client, topic):
                        ack = await client.send_batch(batch, topic, partition=partition)
                    ack.add_done_callback(partial(self._settled, client, topic))
                    sent.append((place, batch.record_count(), ack))
                    if (room := room - batch.size()) <= 0:
                        break
                for place, count, ack in sent:
                    with self._writing_to(client, place[0]):
                        # The shield keeps the outcome of a batch observable after a timeout.
                        first = (ack.result() if ack.done() else await asyncio.shield(ack)).offset
                    offsets[place].append(range(first, first + count))
            except asyncio.CancelledError:
                self._overdue |= {ack: topic for (topic, _), _, ack in sent if not ack.done()}
                raise
        return offsets

    async def _by_partition(self, client: Any, messages: Sequence[Message]) -> dict[_Partition, list[Message]]:
        counts = {}
        for topic in {message.topic for message in messages}:
            with self._writing_to(client, topic):
                counts[topic] = len(await client.partitions_for(topic))
        grouped: defaultdict[_Partition, list[Message]] = defaultdict(list)
        for message in messages:
            if (partition := message.partition) is None:
                partition = xxh32_intdigest(message.key or message.value) % counts[message.topic]
            grouped[message.topic, partition].append(message)
        return grouped

    @contextmanager
    def _writing_to(self, client: Any, topic: str) -> Iterator[None]:
        try:
            yield
        except (KafkaConnectionError, KafkaTimeoutError):
            raise
        except KafkaError as error:
            raise GoalstreamError(self._refused(client, topic, error)) from None

    def _settled(self, client: Any, topic: str, ack: asyncio.Future[Any]) -> None:
        self._overdue.pop(ack, None)
        if ack.cancelled():
            return
        if error := ack.exception():
            self._refused(client, topic, error)
        else:
            self._refusals.pop(topic, None)

    def _refused(self, client: Any, topic: str, error: BaseException) -> str:
        reason = f"Kafka at {self._settings.kafka} refused a write to the topic {topic}: {error}"
        if isinstance(error, UnknownTopicOrPartitionError):
            # aiokafka also raises this when its request for the topic's metadata goes unanswered.
            reason = f"Kafka at {self._settings.kafka} has not answered, or has no topic {topic}"
        self._refusals[topic] = (time.monotonic(), reason)
        if self._recovers and client is self._client:
            self._retire(client)
        return reason

    def _retire(self, client: Any) -> None:
        """The client stops once the batches that it still holds have been acknowledged or dropped."""
        self._client = None
        stopping = asyncio.create_task(client.stop())
        self._stopping.add(stopping)
        stopping.add_done_callback(self._stopping.discard)


def _batches(client: Any, messages: list[Message]) -> Iterator[Any]:
    batch = client.create_batch()
    now_ms = wall_ms()
    for one in messages:
        while batch.append(timestamp=now_ms, key=one.key, value=one.value, headers=[*one.headers]) is None:
            yield batch
            batch = client.create_batch()
    yield batch


@asynccontextmanager
async def open_producer(settings: KafkaSettings, *, recovers: bool = False) -> AsyncIterator[Producer]:
    producer = Producer(settings, recovers)
    try:
        with explained(settings):
            await producer.connect()
        yield producer
    finally:
        await producer.close()
