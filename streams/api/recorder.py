"""Logs the lists that `/v1/rerank` serves with `record: true`, after it has answered."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import islice
from typing import Final

import msgspec
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Counter, Gauge

from models.records import Source
from streams.api.events import Intake
from streams.background import in_background
from streams.errors import BadRecordError, GoalstreamError
from streams.formats.native import MAX_RECORD_BYTES, ImpressionIn, app_of, text_of
from streams.formats.times import check_not_future, iso_ms, time_ms
from streams.serving.requests import RerankRequest
from streams.serving.rerank import RerankReply
from streams.wall import wall_ms

_MAX_WAITING_BYTES: Final = 64_000_000
_BATCH_RECORDS: Final = 100
_RETRY_S: Final = 1
_STOP_WAIT_S: Final = 5
_CAUSES: Final = ("rejected", "queue_full", "caller_gone")

log: Final = logging.getLogger(__name__)


class Recorder:
    """Impressions wait in memory until the intake has taken them, so a search never waits for Kafka or the disk."""

    def __init__(
        self, intake: Intake, future_after_ms: int, registry: CollectorRegistry, max_bytes: int = _MAX_WAITING_BYTES
    ) -> None:
        self._intake = intake
        self._future_after_ms = future_after_ms
        self._room_bytes = max_bytes
        self._waiting: deque[tuple[str, bytes]] = deque()
        """Each impression's app and JSON, oldest first. It stays here while it is being written."""
        self._changed = asyncio.Event()
        self._emptied = asyncio.Event()
        self._recorded = Counter("goalstream_recorded", "Served lists that were logged.", registry=registry)
        self._unrecorded = Counter(
            "goalstream_unrecorded", "Served lists that could not be logged.", ["cause"], registry=registry
        )
        for cause in _CAUSES:
            self._unrecorded.labels(cause)
        waiting = Gauge("goalstream_recording", "Served lists that are waiting to be logged.", registry=registry)
        waiting.set_function(self._waiting.__len__)

    def record(self, request: RerankRequest, reply: RerankReply, is_caller_waiting: bool) -> None:
        """Gives the reply its `impression`, or says in `not_recorded` why it has none. The search succeeds anyway."""
        if not is_caller_waiting:
            # The caller has timed out, so its user sees some other order.
            self._give_up(reply, "caller_gone", "the connection was closed")
            return
        impression_id = text_of(request.impression) or secrets.token_hex(12)
        try:
            raw = self._impression(impression_id, request, reply)
        except BadRecordError as error:
            self._give_up(reply, "rejected", str(error))
            return
        if len(raw) > self._room_bytes:
            self._give_up(reply, "queue_full", "too many lists are waiting to be logged")
            return
        self._room_bytes -= len(raw)
        self._waiting.append((app_of(request.app), raw))
        self._emptied.clear()
        self._changed.set()
        reply.impression = impression_id

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Writes in the background. At the end, what still waits gets a few seconds more."""
        async with in_background(self._write()):
            yield
            if self._waiting:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._emptied.wait(), _STOP_WAIT_S)
        if self._waiting:
            log.error("Stopping with %d served lists that have not been logged", len(self._waiting))

    def _give_up(self, reply: RerankReply, cause: str, reason: str) -> None:
        self._unrecorded.labels(cause).inc()
        reply.not_recorded = reason

    def _impression(self, impression_id: str, request: RerankRequest, reply: RerankReply) -> bytes:
        if not (session := text_of(request.session)):
            raise BadRecordError("`session` is empty")
        now_ms = wall_ms()
        at_ms = now_ms if request.time is None else time_ms(request.time)
        check_not_future(at_ms, now_ms + self._future_after_ms)
        offset = request.offset or 0
        first = max((request.page_start or 0) - offset, 0)
        shown = [
            replace(request.results[ranked.engine_rank - offset - 1], engine_rank=ranked.engine_rank)
            for ranked in reply.results[first:][: request.page_size]
        ]
        impression = ImpressionIn(
            app=request.app,
            user=request.user,
            id=impression_id,
            session=session,
            time=iso_ms(at_ms),
            query=request.query,
            results=msgspec.Raw(msgspec.json.encode(shown)),
            offset=offset + first,
            sort=request.sort,
            filters=request.filters,
            arm=reply.arm,
        )
        raw = msgspec.json.encode(impression)
        if len(raw) > MAX_RECORD_BYTES:
            raise BadRecordError(f"the impression has {len(raw):,} bytes; the limit is {MAX_RECORD_BYTES:,}")
        return raw

    async def _write(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            while self._waiting:
                await self._write_batch()
            self._emptied.set()

    async def _write_batch(self) -> None:
        batch = list(islice(self._waiting, _BATCH_RECORDS))
        request_id = secrets.token_hex(8)
        records = [(Source(request=request_id, index=index, app=app), raw) for index, (app, raw) in enumerate(batch)]
        try:
            rejects = await self._intake.accept(records)
        except Exception as error:
            # The intake reports its own outages. An impression that it took after all counts once when sent again.
            if not isinstance(error, GoalstreamError):
                log.exception("Could not log served lists")
            await asyncio.sleep(_RETRY_S)
            return
        rejected = sum(reject.source.request == request_id for reject in rejects)
        self._unrecorded.labels("rejected").inc(rejected)
        self._recorded.inc(len(batch) - rejected)
        for _ in batch:
            self._room_bytes += len(self._waiting.popleft()[1])
