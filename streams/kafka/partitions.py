"""One assigned partition: its task, and the steps that make each slice count exactly once."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

from models.records import Source
from streams.errors import BadRecordError
from streams.kafka.courier import Courier, Tray
from streams.kafka.slices import Slice
from streams.kafka.wire import CONTROL_HEADER, OUTBOX, Outgoing, Wire, decode_close, read_headers
from streams.stages.base import pack
from streams.stages.messages import Envelope
from streams.stages.route import RouteStage
from streams.stages.task import Task
from streams.wall import wall_ms

_REFRESH_MS: Final = 500
_LEAST_REST_MS: Final = 3000
_MOST_REST_MS: Final = 10_000
_REST_A_COMMIT: Final = 100
_LEARNER: Final = ThreadPoolExecutor(1)

log: Final = logging.getLogger(__name__)


class OwnedPartition(ABC):
    commit_every_ms = 0

    def __init__(self, task: Task[Any], wire: Wire, courier: Courier) -> None:
        self.task = task
        self.lock = asyncio.Lock()
        """Held from a change of state to the delivery of its outputs."""
        self.stage_name = task.claim.task.partition("/")[0]
        self.tray = Tray()
        self._wire = wire
        self._courier = courier
        self._committed_ms = 0

    @property
    def is_untidy(self) -> bool:
        return self._commit_is_due()

    @property
    def is_resting(self) -> bool:
        """Whether a commit would cost too much to make one just for a broadcast."""
        return False

    @abstractmethod
    async def take(self, fetched: Slice) -> Outgoing:
        """Gives what must be delivered before this partition is touched again."""

    @abstractmethod
    async def outgoing(self, broadcast: bool = False) -> Outgoing:
        """All that is unsent. Once that is delivered, `settle` leaves nothing uncommitted."""

    @abstractmethod
    def settle(self) -> None: ...

    async def flush(self) -> None:
        await self._courier.deliver(await self.outgoing())
        self.settle()

    async def take_over(self) -> None:
        """Sends what the last owner committed but may not have delivered."""
        if outbox := self.task.claim.outbox:
            await self._courier.deliver(Outgoing(OUTBOX.decode(outbox)))
        self.task.commit()

    async def obey(self) -> None:
        for _ in self.task.stage.obey():
            await self.flush()

    async def tidy(self) -> None:
        """Between slices."""
        if self._commit_is_due():
            await self.flush()

    def _commit_is_due(self) -> bool:
        return self.task.offset != self.task.claim.offset and wall_ms() - self._committed_ms >= self.commit_every_ms

    def _commit(self, outbox: bytes = b"") -> None:
        self._committed_ms = wall_ms()
        self.task.commit(outbox)


class InputPartition(OwnedPartition):
    """Its outputs are numbered by its input and can be made again, so they go before its commit."""

    commit_every_ms = 500
    task: Task[RouteStage]

    async def take(self, fetched: Slice) -> Outgoing:
        stage = self.task.stage
        stage.process(self._events(fetched), wall_ms())
        self.task.offset, stage.status.progress_ms = fetched.end, wall_ms()
        return await self.outgoing()

    def _events(self, fetched: Slice) -> Iterator[tuple[int, Source, bytes]]:
        (topic, partition), first = fetched.partition, self.task.offset
        for record in fetched.records:
            if (offset := record.offset) < first:
                continue
            source = Source(None, None, topic, partition, offset)
            if record.headers:
                headers = dict(record.headers)
                read_headers(headers, source)
                if CONTROL_HEADER in headers:
                    try:
                        self.task.stage.close(decode_close(record.value or b""))
                        continue
                    except BadRecordError:
                        pass  # The stage will reject it, with its source.
            yield offset, source, record.value or b""

    async def outgoing(self, broadcast: bool = False) -> Outgoing:
        self.task.share(self.task.stage.take_shared())
        return self._wire.outgoing(self.task.stage.take_output(broadcast))

    def settle(self) -> None:
        self._commit()


class StagePartition(OwnedPartition):
    """Commits state, offset and outputs as one; then the outputs are sent; then they are struck off."""

    _has_outbox = False
    _refreshed_ms = 0

    @property
    def is_untidy(self) -> bool:
        return self._has_outbox or super().is_untidy

    async def take(self, fetched: Slice) -> Outgoing:
        task, kept = self.task, self.tray.take_before(fetched.end)
        if wall_ms() - self._refreshed_ms > _REFRESH_MS:
            self._refreshed_ms = wall_ms()
            task.stage.refresh()
        unread = {record.offset: record for record in fetched.records} | kept
        await self._process(sorted(pair for pair in unread.items() if pair[0] >= task.offset))
        task.offset, task.stage.status.progress_ms = fetched.end, wall_ms()
        return await self.outgoing() if self._commit_is_due() else Outgoing()

    async def outgoing(self, broadcast: bool = False) -> Outgoing:
        return self._commit_outgoing(broadcast)

    def settle(self) -> None:
        if self._has_outbox:
            self._has_outbox = False
            self.task.delivered()

    async def tidy(self) -> None:
        """Under load, each commit strikes off the one before."""
        await super().tidy()
        await self._finish()
        self.settle()

    async def _process(self, numbered: list[tuple[int, Any]]) -> None:
        task, waiting = self.task, deque(numbered)

        def until_unfinished() -> Iterator[Envelope[Any]]:
            while waiting and not task.stage.is_unfinished:
                offset, record = waiting.popleft()
                task.offset = offset + 1
                yield from self._opened(record)

        while waiting:
            task.stage.process(until_unfinished())
            await self._finish()

    async def _finish(self) -> None:
        """The end of a log is committed in steps, however many sessions it closes."""
        while self.task.stage.is_unfinished:
            self.task.stage.go_on()
            await self.flush()

    def _commit_outgoing(self, broadcast: bool) -> Outgoing:
        outgoing = self._wire.outgoing(self.task.stage.take_output(broadcast))
        self._has_outbox = bool(outgoing.messages)
        self._commit(pack(outgoing.messages) if outgoing.messages else b"")
        return outgoing

    def _opened(self, record: Any) -> list[Envelope[Any]]:
        if isinstance(record, Envelope):
            return [record]
        try:
            envelope = self._wire.envelope(self.stage_name, record.value or b"")
        except BadRecordError:
            self.task.stage.counts["faults"] += 1
            log.error(
                "Offset %d of the topic for %s is not ours, and was passed over", record.offset, self.task.claim.task
            )
            return []
        return [envelope] if envelope else []


class LearningPartition(StagePartition):
    """Works on a thread of its own: a refit takes up to a second, which the sessions must not wait for."""

    commit_every_ms = _LEAST_REST_MS

    @property
    def is_resting(self) -> bool:
        return self.commit_every_ms > max(_LEAST_REST_MS, wall_ms() - self._committed_ms)

    async def outgoing(self, broadcast: bool = False) -> Outgoing:
        def commit() -> Outgoing:
            started_s, outgoing = time.thread_time(), self._commit_outgoing(broadcast)
            # A model is written whole, however little a page has changed it. So the more there are, the rarer that is.
            rest_ms = round((time.thread_time() - started_s) * 1000 * _REST_A_COMMIT)
            self.commit_every_ms = min(max(rest_ms, _LEAST_REST_MS), _MOST_REST_MS)
            return outgoing

        return await asyncio.wrap_future(_LEARNER.submit(commit))

    async def _process(self, numbered: list[tuple[int, Any]]) -> None:
        envelopes = (envelope for _, record in numbered for envelope in self._opened(record))
        await asyncio.wrap_future(_LEARNER.submit(self.task.stage.process, envelopes))
