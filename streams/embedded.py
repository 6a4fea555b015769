"""The whole pipeline in one process, on SQLite."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Final

from filelock import FileLock, Timeout

from models.pages import Page
from models.records import Record, Source
from streams.errors import GoalstreamError
from streams.serving.service import Service
from streams.settings import PipelineSettings
from streams.stages.join import JoinStage
from streams.stages.messages import ClosedPage
from streams.stages.orders import Orders
from streams.stages.queries import QueriesStage
from streams.stages.ranker import RankerStage
from streams.stages.route import RouteStage
from streams.stages.sessions import SessionsStage
from streams.stages.status import added_up
from streams.stages.task import Wiring
from streams.stages.topology import EMBEDDED
from streams.stages.watermarks import Close
from streams.stores.base import Address
from streams.stores.sqlite import SqliteStore

_RECORDS_BETWEEN_WEIGHTS: Final = 2000
_QUERIES_BETWEEN_COMMITS: Final = 5000


class InUseError(GoalstreamError):
    pass


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise GoalstreamError(f"cannot use {folder}: {error.strerror}") from None


@contextmanager
def open_store(folder: Path | None) -> Iterator[SqliteStore]:
    """The store in a folder, for one writer at a time. With no folder, a temporary store."""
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
        yield store


class Pipeline:
    """Drives the stages that Faust drives in production, handing envelopes straight from one to the next.

    Work is done inside `transaction`, which commits every stage or none.
    """

    def __init__(self, store: SqliteStore, settings: PipelineSettings, learns: bool = True) -> None:
        """Unless it `learns`, pages go no further than `on_page`."""
        self.settings = settings
        self.on_page: Callable[[Page], None] | None = None
        self._learns = learns
        self._weights_due = 0
        self.store = store
        self.service = Service(self._fetch, EMBEDDED, settings)
        self._orders = Orders()
        self._wiring = Wiring(store, EMBEDDED, settings, self._orders)
        self._ahead_of_store = False
        self._load()

    @property
    def counts(self) -> Counter[str]:
        return added_up(task.stage.counts for task in (self.route, self.join, self.sessions, self.queries))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._ahead_of_store:
            self._load()
        self._ahead_of_store = True
        with self.store.transaction():
            obeyed = self._obey()
            yield
            self.join.commit()
            self.sessions.commit()
            self.ranker.commit()
            self._commit_queries()
        self._ahead_of_store = False
        if obeyed:
            self.store.scrub()

    def has_orders(self) -> bool:
        """Whether the next transaction has new ones to obey."""
        return bool(self.store.orders(self._orders.end))

    def take_pending(self) -> list[Record]:
        """The outputs of orders."""
        return self._pass_on()

    def feed(self, records: Sequence[tuple[Source, bytes]], wall_ms: int) -> list[Record]:
        numbered = [(offset, source, raw) for offset, (source, raw) in enumerate(records, self.route.offset)]
        self.route.stage.process(numbered, wall_ms)
        self.route.offset += len(records)
        return self._pass_on()

    def tick(self, wall_ms: int) -> list[Record]:
        """No input is waiting at this wall time."""
        self.route.stage.caught_up(wall_ms)
        return self._pass_on()

    def close(self, through_ms: int, keep: Callable[[list[Record]], None] = lambda _: None) -> None:
        """The log ends here: closes what is open, and gives `keep` the outputs, a part at a time."""
        self.route.stage.close(Close(self.route.offset + 1, through_ms))
        keep(self._pass_on())
        while self.sessions.stage.is_unfinished:
            self.sessions.stage.go_on()
            keep(self._pass_on())

    def _pass_on(self) -> list[Record]:
        of_route = self.route.stage.take_output(broadcast=True)
        self.route.commit()  # The later stages read its text from the store.
        self.join.stage.process(of_route.to("join"))
        of_join = self.join.stage.take_output(broadcast=True)
        self.sessions.stage.refresh()
        self.sessions.stage.process([*of_join.to("sessions"), *of_route.to("sessions")])
        of_sessions = self.sessions.stage.take_output(broadcast=True)
        if self.on_page:
            for closed in (closed for envelope in of_sessions.to("queries") for closed in envelope.records):
                if isinstance(closed, ClosedPage):
                    self.on_page(closed.page)
        self.queries.stage.process(of_sessions.to("queries") if self._learns else ())
        of_queries = self.queries.stage.take_output(broadcast=True)
        self.ranker.stage.process(of_queries.to("ranker"))
        if len(self.join.stage.changed) > _QUERIES_BETWEEN_COMMITS:
            self.join.commit()
        if self.ranker.stage.changed and self.route.offset >= self._weights_due:
            self.ranker.commit()  # The sessions stage reads the weights for its boosts from the store.
            self._weights_due = self.route.offset + _RECORDS_BETWEEN_WEIGHTS
        # At the end of a log, the queries in memory are brought up to date, so none must leave it before.
        if self.queries.stage.uncommitted > _QUERIES_BETWEEN_COMMITS and not self.sessions.stage.is_unfinished:
            self._commit_queries()
        return [*of_route.records, *of_join.records, *of_sessions.records, *of_queries.records]

    def _obey(self) -> bool:
        for number, raw in self.store.orders(self._orders.end):
            self._orders.add(number, raw)
        obeyed = False
        for task in (self.route, self.join, self.sessions, self.queries, self.ranker):
            for _ in task.stage.obey():
                task.commit()
                obeyed = True
        return obeyed

    def _commit_queries(self) -> None:
        self.queries.commit()
        self.store.expire(self.queries.stage.clock_ms)

    def _load(self) -> None:
        route, join, sessions, queries, ranker = EMBEDDED.tasks()
        with self.store.transaction():
            self.route = self._wiring.load(route, RouteStage)
            self.join = self._wiring.load(join, JoinStage)
            self.sessions = self._wiring.load(sessions, SessionsStage)
            self.queries = self._wiring.load(queries, QueriesStage)
            self.ranker = self._wiring.load(ranker, RankerStage)

    async def _fetch(self, addresses: Sequence[Address]) -> list[bytes | None]:
        return self.store.fetch(addresses)
