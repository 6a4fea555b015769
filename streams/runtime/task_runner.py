"""Runs one task: gives it batches, commits its state, offset and outbox, and finds any record that stops it."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Final, NamedTuple

from models.options import DAY
from models.records import Source
from streams.errors import BadRecordError, FencedError, GoalstreamError
from streams.formats.binary import REGISTRY_START, SCHEMA_HEADERS, SchemaRegistry
from streams.kafka.messages import CONTROL_HEADER, Message, decode_end, read_headers
from streams.runtime.envelopes import OUTBOX_CODEC, EnvelopeCodec
from streams.stages.base import InnerStage, Task, describe_fault
from streams.stages.route import RouteStage
from streams.state.messages import Envelope, Routed
from streams.state.schema import pack, suspect_address
from streams.state.store import Commit, Write
from streams.wall import wall_ms

_REFRESH_MS: Final = 500
_OUTBOX_MS: Final = 100
_BEHIND_MS: Final = 2000
_BACKLOG_INTERVAL_MS: Final = 3000
# A worker can be killed at any moment, so a record is set aside only after two crashes on it.
_DEATHS_TO_SET_ASIDE: Final = 2
# Models are written whole, so learning commits rarely, and spends about a hundredth of its time on that.
_LEAST_LEARNING_INTERVAL_MS: Final = 3000
_MOST_LEARNING_INTERVAL_MS: Final = 10_000
_INTERVAL_PER_COMMIT_COST: Final = 100

log: Final = logging.getLogger(__name__)


class Batch(NamedTuple):
    """Consecutive records of one partition: all that it holds from offset `start` to before `end`."""

    partition: Any
    """Has `topic` and `partition`."""
    start: int
    end: int
    records: list[Any]
    """Each has `offset`, `key`, `value` and `headers`."""
    sent_ms: int


Send = Callable[[Sequence[Message]], Awaitable[None]]
"""Returns once Kafka has acknowledged every message."""


class RunnerContext(NamedTuple):
    """What the runners of one process share."""

    codec: EnvelopeCodec
    send: Send
    isolating: asyncio.Lock
    """Only one record is tried by itself at a time, so that a death is blamed on the right one."""
    registry: SchemaRegistry | None = None


class _Step(NamedTuple):
    """One record, to be tried by itself."""

    name: str
    run: Callable[[], Awaitable[None]]
    set_aside: Callable[[Exception], None]


class TaskRunner(ABC):
    """Callers hold `lock` from a change of state until its outputs have been sent."""

    commit_every_ms = 0

    def __init__(self, load: Callable[[], Task[Any]], context: RunnerContext) -> None:
        """`load` claims the task, and reads it from the store."""
        self.task = load()
        self.stage_name = self.task.lease.task.partition("/")[0]
        self.lock = asyncio.Lock()
        self.fenced_ms = 0
        """When a commit was refused. From then on the runner does nothing."""
        self.has_backlog = False
        """Whether this process is far behind on its input topics."""
        self.has_outbox = False
        """Whether the store holds an outbox, which the next owner would send."""
        self._load = load
        self._context = context
        self._committed_ms = 0
        self._refreshed_ms = 0
        self._batch_end = 0
        self._isolate_until = 0
        """Records before this offset are tried one at a time."""
        self._failures = 0

    @property
    def commit_is_due(self) -> bool:
        return self.task.offset != self.task.lease.offset and wall_ms() - self._committed_ms >= self.commit_every_ms

    @property
    def needs_attention(self) -> bool:
        """Whether there is work to do even if no batch comes. A busy task's next commit replaces its outbox."""
        has_old_outbox = self.has_outbox and wall_ms() - self._committed_ms >= _OUTBOX_MS
        return has_old_outbox or self.commit_is_due or self.task.stage.has_commands

    @property
    def may_broadcast(self) -> bool:
        return True

    async def take_over(self) -> None:
        """Sends what the last owner committed but may not have delivered."""
        self.task.stage.status.restarts += 1
        async with self._guarded():
            await self._resume()

    async def process(self, batch: Batch) -> None:
        """Runs the stage on a batch. The caller then commits and sends what is left of its output."""
        self._batch_end = max(self._batch_end, batch.end)
        async with self._guarded():
            await self._apply_commands()
            is_watched = self.task.stage.status.restarts > 1
            if is_watched and self._suspect():
                self._isolate_until = max(self._isolate_until, batch.end)
            if wall_ms() - self._refreshed_ms > _REFRESH_MS:
                self._refreshed_ms = wall_ms()
                self.task.stage.refresh()
            records = [record for record in batch.records if record.offset >= self.task.offset]
            if self.task.offset < self._isolate_until:
                await self._isolate(batch, records)
            elif is_watched:
                # The last owner never finished a batch. If this one dies too, the next will look for the cause.
                async with self._noting_deaths("batch"):
                    await self._process(batch, records)
                    self.task.offset = batch.end
                    await self._flush()
            else:
                await self._process(batch, records)
                self._failures = 0
            self.task.offset = batch.end
            self.task.stage.status.progress_ms = wall_ms()
            self.task.stage.status.restarts = 0

    async def prepare_commit(self, broadcast: bool) -> tuple[Commit, list[Message]] | None:
        """The commit that the caller must make, and its outbox. There is none if the task has been set back or lost."""
        async with self._guarded():
            return None if self.fenced_ms else self._prepare_commit(broadcast)
        return None

    async def take_messages(self) -> list[Message]:
        async with self._guarded():
            return [] if self.fenced_ms else self._context.codec.take_messages(self.task.stage)
        return []

    async def apply_commands(self) -> None:
        async with self._guarded():
            await self._apply_commands()

    def note_fenced(self) -> None:
        log.warning("%s: dropping what is in memory", FencedError(self.task.lease.task))
        self.fenced_ms = wall_ms()

    @abstractmethod
    async def _process(self, batch: Batch, records: list[Any]) -> None: ...

    @abstractmethod
    def _steps(self, batch: Batch, record: Any) -> Iterator[_Step]: ...

    def _prepare_commit(self, broadcast: bool) -> tuple[Commit, list[Message]]:
        messages = self._context.codec.take_messages(self.task.stage, broadcast)
        self._committed_ms = wall_ms()
        self.has_outbox = bool(messages)
        return self.task.take_commit(pack(messages) if messages else b""), messages

    def _commit(self) -> list[Message]:
        commit, messages = self._prepare_commit(broadcast=False)
        self.task.store.commit(commit)
        return messages

    async def _flush(self) -> None:
        await self._context.send(self._commit())

    async def _apply_commands(self) -> None:
        for _ in self.task.stage.apply_commands():
            await self._flush()

    async def _resume(self) -> None:
        await self._context.send(OUTBOX_CODEC.read(self.task.lease.outbox) or [])
        self.task.commit()

    async def _reload(self) -> None:
        """Memory may be half changed after an error, so the task goes back to its last commit."""
        if not self.task.store.holds(self.task.lease):
            raise FencedError(self.task.lease.task)
        self.task = self._load()
        await self._resume()

    @asynccontextmanager
    async def _guarded(self) -> AsyncIterator[None]:
        """An error that the stage has not contained takes the task back, to read its records again one at a time."""
        try:
            try:
                yield
            except GoalstreamError:
                raise
            except Exception as error:
                self._failures += 1
                if self._failures > 1:
                    raise
                log.error(
                    "%s: %s. Its records will be tried one at a time", self.task.lease.task, describe_fault(error)
                )
                self._isolate_until = self._batch_end
                await self._reload()
        except FencedError:
            self.note_fenced()

    async def _isolate(self, batch: Batch, records: list[Any]) -> None:
        """Commits after each record, and sets aside one that raises an error or that workers keep dying on."""
        for record in records:
            for step in self._steps(batch, record):
                try:
                    async with self._noting_deaths(step.name):
                        await step.run()
                        messages = self._commit()
                except Exception as error:
                    if isinstance(error, GoalstreamError) and not isinstance(error, BadRecordError):
                        raise
                    await self._reload()
                    step.set_aside(
                        error if isinstance(error, BadRecordError) else BadRecordError(describe_fault(error))
                    )
                    self.task.stage.counts["faults"] += 1
                    log.error(
                        "%s: the record at offset %d was set aside in rejects", self.task.lease.task, record.offset
                    )
                    messages = self._commit()
                    self._failures = 0
                await self._context.send(messages)

    def _suspect(self) -> str:
        return (self.task.store.fetch([suspect_address(self.task.lease.task)])[0] or b"").decode()

    @asynccontextmanager
    async def _noting_deaths(self, name: str) -> AsyncIterator[None]:
        """Leaves a note in the store, which outlasts this block only if the process dies in it."""
        key = suspect_address(self.task.lease.task).key
        async with self._context.isolating:
            suspect, _, count = self._suspect().rpartition(" ")
            deaths = int(count) if suspect == name else 0
            try:
                if deaths >= _DEATHS_TO_SET_ASIDE:
                    raise BadRecordError(f"{deaths} workers died while processing it, perhaps for lack of memory")
                self.task.store.put(Write(key, f"{name} {deaths + 1}".encode(), DAY))
                yield
            finally:
                self.task.store.put(Write(key, b""))


class InputRunner(TaskRunner):
    """Runs a route task, which reads users' records from an input topic."""

    commit_every_ms = 500
    task: Task[RouteStage]

    async def _process(self, batch: Batch, records: list[Any]) -> None:
        if registry := self._context.registry:
            for encoded in filter(None, map(_with_schema_id, records)):
                with suppress(BadRecordError):
                    # The first record of a schema has it fetched, and the event loop must not wait for that.
                    if not registry.knows(encoded):
                        await asyncio.to_thread(registry.as_json, encoded)
        self.task.stage.process(self._events(batch, records), wall_ms())

    def _events(self, batch: Batch, records: list[Any]) -> Iterator[tuple[int, Source, bytes]]:
        stage = self.task.stage
        topic, partition = batch.partition
        for record in records:
            source = Source(None, None, topic, partition, record.offset)
            if record.headers:
                headers = dict(record.headers)
                read_headers(headers, source)
                if CONTROL_HEADER in headers and (end := decode_end(record.value or b"")):
                    stage.end_log(end)
                    continue
            is_tombstone = record.value is None and record.key and stage.kind == "items"
            raw = record.key if is_tombstone else record.value or b""
            if (record.headers or raw.startswith(REGISTRY_START)) and (encoded := _with_schema_id(record)):
                try:
                    raw = self._from_registry(encoded)
                except BadRecordError as error:
                    stage.set_aside(source, raw, error)
                    continue
            if is_tombstone:
                stage.remove_item(raw, source)
            else:
                yield record.offset, source, raw

    def _from_registry(self, raw: bytes) -> bytes:
        if not self._context.registry:
            raise BadRecordError("the record starts as a schema registry's do: give the worker --schema-registry")
        return self._context.registry.as_json(raw)

    def _steps(self, batch: Batch, record: Any) -> Iterator[_Step]:
        async def run() -> None:
            await self._process(batch, [record])
            self.task.offset = record.offset + 1

        def set_aside(error: Exception) -> None:
            source = Source(topic=batch.partition.topic, partition=batch.partition.partition, offset=record.offset)
            read_headers(dict(record.headers or ()), source)
            self.task.stage.set_aside(source, record.value or b"", error)
            self.task.offset = record.offset + 1

        yield _Step(str(record.offset), run, set_aside)


def _with_schema_id(record: Any) -> bytes:
    """A record's value, or else its key, with the id of its schema in front. It is empty if it names no schema."""
    raw: bytes = (record.key if record.value is None else record.value) or b""
    named = dict(record.headers or ()).get(SCHEMA_HEADERS[record.value is None])
    return named + raw if named else raw * raw.startswith(REGISTRY_START)


class InnerRunner(TaskRunner):
    """Runs a task that reads envelopes from an internal topic."""

    task: Task[InnerStage[Any, Any]]

    async def _process(self, batch: Batch, records: list[Any]) -> None:
        self._pace_commits(batch)
        await self._run(self._envelopes(records))

    def _pace_commits(self, batch: Batch) -> None:
        """In a backlog nobody waits for a commit, and a session that changes many times between two is written once."""
        is_behind = wall_ms() - batch.sent_ms > _BEHIND_MS or self.has_backlog
        self.commit_every_ms = _BACKLOG_INTERVAL_MS * is_behind

    async def _run(self, envelopes: Iterator[Envelope[Any]]) -> None:
        for _ in self.task.stage.process(envelopes):
            await self._flush()

    def _envelopes(self, records: list[Any]) -> Iterator[Envelope[Any]]:
        """The offset stays at an envelope until the stage has finished it, because a commit may come in the middle."""
        for record in records:
            self.task.offset = record.offset
            try:
                if envelope := self._context.codec.decode(self.stage_name, record.value or b""):
                    yield envelope
            except BadRecordError:
                self.task.stage.counts["faults"] += 1
                name = self.task.lease.task
                log.error("Offset %d of the topic for %s is not ours, and was passed over", record.offset, name)

    def _steps(self, batch: Batch, record: Any) -> Iterator[_Step]:
        for envelope in self._envelopes([record]):
            source = envelope.source
            for routed in envelope.records:
                if not self.task.stage.has_seen(source, routed):
                    run = partial(self._run, iter([Envelope(source, None, [routed])]))
                    yield _Step(f"{source} {routed.seq}", run, partial(self._set_aside, source, routed))
            # A watermark is no record, so an error in what it closes must stop the task.
            yield _Step(source, partial(self._finish, record.offset, Envelope(source, envelope.watermark, [])), _raise)

    async def _finish(self, offset: int, last_part: Envelope[Any]) -> None:
        await self._run(iter([last_part]))
        self.task.offset = offset + 1

    def _set_aside(self, source: str, routed: Routed, error: Exception) -> None:
        self.task.stage.set_aside(source, routed, error)


class LearningRunner(InnerRunner):
    """Runs a queries or ranker task. A model is written whole, however little has changed, so commits are spaced."""

    commit_every_ms = _LEAST_LEARNING_INTERVAL_MS

    @property
    def may_broadcast(self) -> bool:
        """A broadcast needs a commit, which may cost too much to make for that alone."""
        return self.commit_every_ms <= max(_LEAST_LEARNING_INTERVAL_MS, wall_ms() - self._committed_ms)

    def _pace_commits(self, batch: Batch) -> None:
        return

    def _prepare_commit(self, broadcast: bool) -> tuple[Commit, list[Message]]:
        started_s = time.thread_time()
        prepared = super()._prepare_commit(broadcast)
        interval_ms = round((time.thread_time() - started_s) * 1000 * _INTERVAL_PER_COMMIT_COST)
        self.commit_every_ms = min(max(interval_ms, _LEAST_LEARNING_INTERVAL_MS), _MOST_LEARNING_INTERVAL_MS)
        return prepared


def _raise(error: Exception) -> None:
    raise GoalstreamError(f"a task cannot go on from its stored state: {error}")
