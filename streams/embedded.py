"""The whole pipeline in one process, on SQLite."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Final

from filelock import FileLock, Timeout

from models.events import Impression, Revision
from models.impressions import ClosedImpression
from models.records import Record, Source
from models.spans import SILENCE_MS
from models.watermarks import EndOfInput
from streams.errors import GoalstreamError
from streams.serving.service import Service
from streams.settings import PipelineSettings
from streams.stages.base import Stage, Task, TaskFactory
from streams.stages.join import JoinStage
from streams.stages.queries import QueriesStage
from streams.stages.ranker import RankerStage
from streams.stages.route import RouteStage
from streams.stages.sessions import SessionsStage
from streams.stages.texts import drop_used_texts
from streams.state.commands import Commands, Forget
from streams.state.messages import Envelope, RoutedEvent, RoutedImpression
from streams.state.migrations import upgrade
from streams.state.schema import EMBEDDED, Topology
from streams.state.sqlite import SqliteStore
from streams.state.status import added_up
from streams.state.store import Address, Store, Write
from streams.state.versions import FORMAT_VERSION
from streams.wall import wall_ms

_RECORDS_BETWEEN_WEIGHTS: Final = 2000
_UNCOMMITTED: Final = 5000
"""How many changed queries or searches a replay keeps in memory before it writes them."""
_UNWRITTEN_BYTES: Final = 4_000_000
_REWRITE_DUE: Final = Address("shared", key="rewrite-due")
"""It is committed with a forget, so that the file is rewritten even if the process dies straight afterwards."""


class InUseError(GoalstreamError):
    pass


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise GoalstreamError(f"cannot use {folder}: {error.strerror}") from None


@contextmanager
def open_store(folder: Path | None, settings: PipelineSettings | None = None) -> Iterator[SqliteStore]:
    """The store in a folder, for one writer at a time. With no folder, a temporary store.

    A store of an earlier format is upgraded, and its open sessions are then read by these `settings`.
    """
    with ExitStack() as cleanup:
        if folder:
            make_folder(folder)
            try:
                cleanup.enter_context(FileLock(folder / "lock", timeout=0))
            except Timeout:
                raise InUseError(f"{folder} is in use by another goalstream process") from None
            except OSError as error:
                raise GoalstreamError(f"cannot use {folder}: {error.strerror}") from None
        store = SqliteStore(folder)
        cleanup.callback(store.close)
        if store.format < FORMAT_VERSION:
            with store.transaction():
                upgrade(store, EMBEDDED, settings or PipelineSettings())
        yield store


@contextmanager
def open_reader(folder: Path | None, settings: PipelineSettings | None = None) -> Iterator[SqliteStore]:
    """Like `open_store`, but it holds no lock, so it works beside a running server."""
    with closing(SqliteStore(folder)) as store:
        if store.format < FORMAT_VERSION:
            with open_store(folder, settings):
                pass  # Only a writer, which takes the lock, can upgrade it.
        yield store


def service_on(store: Store, topology: Topology, settings: PipelineSettings) -> Service:
    """For one caller, who can wait for the store."""

    async def fetch(addresses: Sequence[Address]) -> list[bytes | None]:
        return store.fetch(addresses)

    return Service(fetch, topology, settings, wall_ms)


class Pipeline:
    """Drives the stages that Faust drives in production, handing envelopes straight from one to the next.

    Work is done inside `transaction`, which commits every stage or none.
    """

    def __init__(self, store: SqliteStore, settings: PipelineSettings, learns: bool = True) -> None:
        """Unless it `learns`, closed impressions go no further than `on_closed`."""
        self.settings = settings
        self.store = store
        self.service = service_on(store, EMBEDDED, settings)
        self.on_closed: Callable[[ClosedImpression], None] | None = None
        self.needs_purge = True
        """A reader may have kept erased data in the files, even during an earlier run."""
        self._learns = learns
        self._weights_due = 0
        self._on_search: Callable[[ClosedImpression], None] | None = None
        self._commands = Commands()
        self._factory = TaskFactory(store, EMBEDDED, settings, self._commands)
        self._is_ahead_of_store = False
        self._load()

    @property
    def counts(self) -> Counter[str]:
        return added_up(task.stage.counts for task in self.tasks())

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._is_ahead_of_store:
            self._load()
        self._is_ahead_of_store = True
        heard_ms = self.route.stage.heard_ms
        with self.store.transaction():
            self._apply_commands()
            yield
            self.join.commit()
            self.sessions.commit()
            self.ranker.commit()
            self.queries.commit()
            if (silence_ms := self.route.stage.heard_ms - heard_ms) > 0:
                self.store.expire(silence_ms if heard_ms and silence_ms > SILENCE_MS else 0)
                drop_used_texts(self.store, EMBEDDED, self.settings, self.store.wall_ms())
        self._is_ahead_of_store = False
        if self.store.fetch([_REWRITE_DUE])[0]:
            self.store.rewrite()
            self.store.put(Write(_REWRITE_DUE.key, b""))
            self.needs_purge = True
        if self.needs_purge:
            self.needs_purge = not self.store.purge()

    def watch_searches(self, on_search: Callable[[ClosedImpression], None]) -> None:
        """Calls back for each new impression, once all that closed before it has been learned from."""
        self._on_search = on_search

    def has_commands(self) -> bool:
        """Whether the next transaction has new ones to apply."""
        return bool(self.store.commands(self._commands.end)) or self.queries.stage.has_commands

    def take_pending(self) -> list[Record]:
        """The outputs of commands."""
        return self._all_output()

    def feed(self, records: Sequence[tuple[Source, bytes]], wall_ms: int) -> list[Record]:
        numbered = [(offset, source, raw) for offset, (source, raw) in enumerate(records, self.route.offset)]
        self.route.stage.process(numbered, wall_ms)
        self.route.offset += len(records)
        return self._all_output()

    def tick(self, wall_ms: int) -> list[Record]:
        """No input is waiting at this wall time."""
        self.route.stage.caught_up(wall_ms)
        return self._all_output()

    def close(self, through_ms: int, keep: Callable[[list[Record]], None] = lambda _: None) -> None:
        """The log ends here: closes what is open, and gives `keep` the outputs, a part at a time."""
        self.route.stage.end_log(EndOfInput(self.route.offset + 1, through_ms))
        for records in self._pass_on():
            keep(records)

    def _all_output(self) -> list[Record]:
        records = list(chain.from_iterable(self._pass_on()))
        if self.queries.stage.uncommitted > _UNCOMMITTED:
            self.queries.commit()
        return records

    def _pass_on(self) -> Iterator[list[Record]]:
        """Runs the route stage's output through the rest."""
        of_route = self.route.stage.take_output(broadcast=True)
        self.route.commit()  # The later stages read its text from the store.
        _exhaust(self.join.stage.process(of_route.to("join")))
        of_join = self.join.stage.take_output(broadcast=True)
        if len(self.join.stage.changed) > _UNCOMMITTED:
            self.join.commit()
        yield of_route.records + of_join.records
        sessions = self.sessions.stage
        sessions.refresh()
        for envelope in (*of_join.to("sessions"), *of_route.to("sessions")):
            for part in _up_to_each_search(envelope) if self._on_search else (envelope,):
                for _ in sessions.process([part]):
                    yield self._learn()
                if self._on_search and part.watermark is None:
                    yield self._learn() if sessions.has_sent_impressions else []
                    self._report_searches(part.records[-1], self._on_search)
        yield self._learn()

    def _report_searches(self, routed: RoutedEvent, on_search: Callable[[ClosedImpression], None]) -> None:
        for shown in routed.event.impressions if type(routed.event) is Revision else [routed.event]:
            if type(shown) is Impression and (
                search := self.sessions.stage.as_requested(routed.app, routed.session, shown)
            ):
                on_search(search)

    def _learn(self) -> list[Record]:
        """Runs the sessions stage's output through the learning stages."""
        of_sessions = self.sessions.stage.take_output(broadcast=True)
        envelopes = of_sessions.to("queries")
        # A commit would also write every open session, and most of those will have closed before the last one.
        if (archived := self.sessions.stage.table.values).unwritten_bytes > _UNWRITTEN_BYTES:
            self.store.write(self.sessions.lease.task, archived.take_writes())
        if self.on_closed:
            for routed in (routed for envelope in envelopes for routed in envelope.records):
                if isinstance(routed, RoutedImpression):
                    self.on_closed(routed.impression)
        # Nothing is committed here, because the end of a log brings up to date only the queries that are in memory.
        _exhaust(self.queries.stage.process(envelopes if self._learns else ()))
        of_queries = self.queries.stage.take_output(broadcast=True)
        for _ in self.ranker.stage.process(of_queries.to("ranker")):
            self.ranker.commit()
        if self.ranker.stage.changed and self.route.offset >= self._weights_due:
            self.ranker.commit()  # The sessions stage reads the weights for its boosts from the store.
            self._weights_due = self.route.offset + _RECORDS_BETWEEN_WEIGHTS
        return of_sessions.records + of_queries.records + self.ranker.stage.take_output().records

    def _apply_commands(self) -> None:
        for number, raw in self.store.commands(self._commands.end):
            self._commands.add(number, raw)
        unapplied = self._commands.since(self.sessions.stage.status.commands[1])
        if any(isinstance(command, Forget) for _, command in unapplied):
            self.store.put(Write(_REWRITE_DUE.key, b"1"))
        for task in self.tasks():
            for _ in task.stage.apply_commands():
                task.commit()
                self.needs_purge = True

    def tasks(self) -> list[Task[Stage]]:
        return [self.route, self.join, self.sessions, self.queries, self.ranker]

    def _load(self) -> None:
        route, join, sessions, queries, ranker = EMBEDDED.tasks()
        with self.store.transaction():
            self.route = self._factory.load(route, RouteStage)
            self.join = self._factory.load(join, JoinStage)
            self.sessions = self._factory.load(sessions, SessionsStage)
            self.queries = self._factory.load(queries, QueriesStage)
            self.ranker = self._factory.load(ranker, RankerStage)


def _up_to_each_search(envelope: Envelope[RoutedEvent]) -> Iterator[Envelope[RoutedEvent]]:
    """Each part ends with a search, but for the last, which has the watermark."""
    first = 0
    for end, routed in enumerate(envelope.records, 1):
        if type(routed.event) in (Impression, Revision):
            yield Envelope(envelope.source, None, envelope.records[first:end])
            first = end
    yield Envelope(envelope.source, envelope.watermark, envelope.records[first:])


def _exhaust(steps: Iterator[None]) -> None:
    for _ in steps:
        pass
