"""What every stage has in common, and the task that ties one partition of a stage to the store."""

import logging
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, Final, Generic, NamedTuple, TypeVar

from models.keys import name_key
from models.records import Record, Reject, Source
from models.tally import AppTally, Occurrence, Tally
from streams.errors import BadRecordError, GoalstreamError
from streams.formats.validate import reject
from streams.settings import PipelineSettings
from streams.state.commands import Command, Commands, Forget, Import, quick_hash
from streams.state.messages import Addressed, Envelope, Routed
from streams.state.schema import (
    MANIFEST_CODEC,
    MAX_LISTED_APPS,
    PART_CODEC,
    TALLY_CODEC,
    Checkpoint,
    Codec,
    ImportPart,
    Status,
    TaskId,
    Topology,
    buyer_key,
    manifest_key,
    pack,
    part_key,
    read_status,
    status_address,
    tally_address,
)
from streams.state.store import Address, Changes, Commit, Lease, Reader, Store, Write
from streams.state.versions import FORMAT_VERSION

T = TypeVar("T")
C = TypeVar("C", bound=Checkpoint)
R = TypeVar("R", bound=Routed)

_MAX_LINKED_SESSIONS: Final = 1000
_TALLIES_IN_MEMORY: Final = 500

log: Final = logging.getLogger(__name__)


class TaskContext(NamedTuple):
    """What a stage is made from."""

    task: TaskId
    topology: Topology
    settings: PipelineSettings
    store: Reader
    commands: Commands
    checkpoint: bytes
    status: Status

    def restore(self, kind: type[T]) -> T:
        """The task's last checkpoint, or an empty one."""
        return Codec[T](kind).read(self.checkpoint) or kind()


class Output(NamedTuple):
    records: list[Record]
    envelopes: list[Addressed[Any]]

    def to(self, stage: str) -> list[Envelope[Any]]:
        return [envelope for name, _, envelope in self.envelopes if name == stage]


class Stage(ABC):
    """Takes records and watermarks, and gives records, envelopes and changed state.

    Work that can be large is a generator. It yields whenever its output and changes should be taken and committed,
    which bounds the size of a commit.
    """

    def __init__(self, context: TaskContext) -> None:
        self.status = context.status
        self.counts = Counter(context.status.counts)
        self.tally = Tally(self.counts)
        self._task = context.task
        self._app_tallies: dict[str, AppTally] = {}
        self._name = str(context.task)
        self._partition = context.task.partition
        self._topology = context.topology
        self._settings = context.settings
        self._store = context.store
        self._commands = context.commands
        self._records: list[Record] = []

    @property
    @abstractmethod
    def clock_ms(self) -> int: ...

    @abstractmethod
    def take_changes(self) -> Changes:
        """What has changed since the last call."""

    def take_tallies(self) -> list[Write]:
        """The tallies of the apps that have changed since the last call."""
        known = self._app_tallies
        if len(known) > _TALLIES_IN_MEMORY:
            known.clear()
        addresses = {app: tally_address(self._task, app) for app in self.tally.unsaved}
        if missing := [app for app in addresses if app not in known]:
            stored = self._store.fetch([addresses[app] for app in missing])
            known |= {app: TALLY_CODEC.read(raw) or AppTally() for app, raw in zip(missing, stored, strict=True)}
        for app in addresses:
            known[app].add(self.tally.take(app, self.clock_ms))
        return [Write(address.key, pack(known[app])) for app, address in addresses.items()]

    def take_shared(self) -> list[Write]:
        """What must be in the store before the stage's envelopes are sent."""
        return []

    def take_output(self, broadcast: bool = False) -> Output:
        """What has been made since the last call. With `broadcast`, every partition hears of a changed watermark."""
        output = Output(self._records, self._take_envelopes(broadcast))
        self._records = []
        return output

    @property
    def has_commands(self) -> bool:
        return self._applied() < self._commands.end

    def apply_commands(self) -> Iterator[None]:
        """Applies the operators' commands that are new."""
        if not self.has_commands:
            return
        log_id = self._commands.log_id
        end = self._commands.end
        for imports, run in groupby(self._commands.since(self._applied()), lambda entry: isinstance(entry[1], Import)):
            offsets, commands = zip(*run, strict=True)
            yield
            if imports:
                for command in commands:
                    yield from self._import(command)
            else:
                yield from self._apply(commands)
                for command in commands:
                    if isinstance(command, Forget) and command.subject == "session":
                        self.status.linked_sessions.pop(command.key, None)
            self.status.commands = log_id, offsets[-1] + 1
        self.status.commands = log_id, end
        yield

    def refresh(self) -> None:
        """What the stage has read of other tasks' models may be out of date."""
        return

    def reject(self, error: Exception, raw: bytes, source: Source, app: str) -> None:
        """Sets a record aside in `rejects`. A fault of ours must not stop the rest, but a failing store must."""
        if isinstance(error, GoalstreamError | MemoryError) and not isinstance(error, BadRecordError):
            raise error
        if not isinstance(error, BadRecordError):
            self.counts["faults"] += 1
            error = BadRecordError(describe_fault(error))
        self._publish_reject(reject(error, raw, source, self.clock_ms, app))

    def _publish_reject(self, rejected: Reject) -> None:
        self.tally.note_reject(rejected)
        self._records.append(rejected)

    def _applied(self) -> int:
        log_id, offset = self.status.commands
        return offset if log_id == self._commands.log_id else 0

    def _apply(self, commands: Sequence[Command]) -> Iterator[None]:
        return iter(())

    def _import(self, command: Import) -> Iterator[None]:
        (manifest,) = self._store.fetch([Address("shared", key=manifest_key(command.id))])
        if manifest:
            count = MANIFEST_CODEC.decode(manifest).get(self._name, 0)
            yield from self._restore(command, (self._import_part(command, number) for number in range(count)))
        elif self._name == "ranker/0":
            log.warning("An import is no longer in the store, and was passed over: repeat it if you need it")

    def _import_part(self, command: Import, number: int) -> ImportPart:
        (raw,) = self._store.fetch([Address("shared", key=part_key(command.id, self._name, number))])
        if raw is None:
            manifest = manifest_key(command.id)
            raise GoalstreamError(f"part of an import has gone from the store: delete {manifest} and repeat it")
        return PART_CODEC.decode(raw)

    def _restore(self, command: Import, parts: Iterator[ImportPart]) -> Iterator[None]:
        return iter(())

    def _take_envelopes(self, broadcast: bool) -> list[Addressed[Any]]:
        return []

    def _packed_status(self) -> bytes:
        self.status.format = FORMAT_VERSION
        self.status.clock_ms = self.clock_ms
        self.status.counts = dict(self.counts)
        return pack(self.status)

    def _list_app(self, app: str, has_outage: bool = False) -> None:
        listed = self.status.apps
        if app in listed or len(listed) < MAX_LISTED_APPS:
            listed[app] = has_outage

    def _link_session(self, app: str, session: str, through_ms: int) -> None:
        """Other tasks know this session only by its id, so the operator is asked to forget that too."""
        key = name_key(app, session)
        if len(self.status.linked_sessions) < _MAX_LINKED_SESSIONS and ("session", key) not in self._commands.forgotten:
            buyer = buyer_key("session", session)
            self.status.linked_sessions[key] = Forget("session", key, through_ms, buyer, quick_hash(session), app=app)

    def _count_duplicate(self, app: str, source: Source) -> None:
        self.tally.note(app, "duplicates", Occurrence(source))

    def _count_skipped(self, app: str, why: str, source: Source) -> None:
        self.tally.count(app, "skipped")
        self.tally.note(app, f"skipped.{why}", Occurrence(source))


class InnerStage(Stage, Generic[R, C]):
    """A stage that earlier stages feed, through an internal topic."""

    def __init__(self, context: TaskContext, checkpoint: type[C]) -> None:
        super().__init__(context)
        self._checkpoint = context.restore(checkpoint)
        self._watermarks = self._checkpoint.watermarks

    @property
    def clock_ms(self) -> int:
        return self._watermarks.clock_ms

    @abstractmethod
    def process(self, envelopes: Iterable[Envelope[R]]) -> Iterator[None]:
        """After a yield, a new owner must be given the unfinished envelope again."""

    def has_seen(self, source: str, record: R) -> bool:
        return record.seq < self._checkpoint.deduplicator.next_seq.get(source, 0)

    def set_aside(self, source: str, record: R, error: Exception) -> None:
        """Rejects a record from the task `source`, so that it is never taken again."""
        app, raw, origin = record.quote()
        self.reject(error, raw, origin or Source(topic=source, offset=record.seq), app)
        self._checkpoint.deduplicator.next_seq[source] = record.seq + 1

    def _new_records(self, envelope: Envelope[R]) -> Iterator[R]:
        """Every record comes through here, so no stage sees a repeat, or anything that has been forgotten."""
        unseen = self._checkpoint.deduplicator.unseen(envelope)
        return filter(self._redact, unseen) if self._commands.forgotten else unseen

    def _redact(self, record: R) -> bool:
        """A stage that counts what becomes of its records adds that here."""
        return record.redact(self._commands)

    def _update_clock(self, envelope: Envelope[R]) -> bool:
        """Takes the envelope's watermark. Returns whether a log has ended."""
        idle_after_ms = self._settings.clock.idle_after_ms
        return bool(envelope.watermark and self._watermarks.update(envelope.source, envelope.watermark, idle_after_ms))

    def _next_seq(self) -> int:
        self._checkpoint.sent += 1
        return self._checkpoint.sent


def describe_fault(error: BaseException) -> str:
    """Names the place in our code. The exception's own message is left out, because it may quote a user."""
    where = traceback.extract_tb(error.__traceback__)[-1]
    return f"goalstream failed on it: {type(error).__name__} in {where.name}, line {where.lineno}"


S = TypeVar("S", bound=Stage, covariant=True)


class Task(Generic[S]):
    """One partition of one stage, as loaded from the store."""

    def __init__(self, stage: S, lease: Lease, store: Store) -> None:
        self.stage = stage
        self.lease = lease
        self.offset = lease.offset or 0
        """The next offset to read."""
        self.store = store

    def take_commit(self, outbox: bytes = b"") -> Commit:
        self.stage.status.offset = self.offset
        changes = self.stage.take_changes()
        changes.owned = [*changes.owned, *self.stage.take_tallies()]
        return Commit(self.lease, self.offset, changes, outbox)

    def commit(self) -> None:
        self.store.commit(self.take_commit())


class TaskFactory:
    """Claims and loads tasks, the same way for Faust and for the embedded pipeline."""

    def __init__(self, store: Store, topology: Topology, settings: PipelineSettings, commands: Commands) -> None:
        self.store = store
        self.topology = topology
        self._settings = settings
        self._commands = commands

    def load(self, task: TaskId, stage: Callable[[TaskContext], S]) -> Task[S]:
        lease = self.store.claim(str(task))
        status = read_status(self.store.fetch([status_address(task)])[0])
        context = TaskContext(task, self.topology, self._settings, self.store, self._commands, lease.state, status)
        return Task(stage(context), lease, self.store)
