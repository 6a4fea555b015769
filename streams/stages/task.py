"""A task: a stage for one partition, loaded from the store and committed to it."""

from typing import Generic, TypeVar

from streams.settings import PipelineSettings
from streams.stages.base import Stage, Status, read_status
from streams.stages.join import JoinStage
from streams.stages.queries import QueriesStage
from streams.stages.ranker import RankerStage
from streams.stages.route import RouteStage
from streams.stages.sessions import SessionsStage
from streams.stages.topology import TaskId, Topology
from streams.stores.base import Address, Claim, Store

S = TypeVar("S", bound=Stage, covariant=True)


class Task(Generic[S]):
    def __init__(self, stage: S, claim: Claim, store: Store) -> None:
        self.stage = stage
        self.claim = claim
        self.offset = claim.offset or 0
        """The next offset to read."""
        self._store = store

    def commit(self, outbox: bytes = b"") -> None:
        self._store.commit(self.claim, self.offset, self.stage.take_changes(), outbox)

    def is_current(self) -> bool:
        """Whether a commit would be accepted."""
        return self._store.holds(self.claim)

    def delivered(self) -> None:
        self._store.clear_outbox(self.claim)


class Wiring:
    """Claims and loads tasks, the same way for Faust and for the embedded runner."""

    def __init__(self, store: Store, topology: Topology, settings: PipelineSettings) -> None:
        self._store = store
        self._topology = topology
        self._settings = settings

    def route(self, task: TaskId, kind: str | None) -> Task[RouteStage]:
        claim, status = self._claim(task)
        return Task(
            RouteStage(task, self._topology, self._settings, claim.state, status, self._store, kind), claim, self._store
        )

    def join(self, task: TaskId) -> Task[JoinStage]:
        claim, status = self._claim(task)
        stage = JoinStage(task, self._topology, self._settings, claim.state, status, self._store.residents(claim.task))
        return Task(stage, claim, self._store)

    def sessions(self, task: TaskId) -> Task[SessionsStage]:
        claim, status = self._claim(task)
        residents = self._store.residents(claim.task)
        stage = SessionsStage(task, self._topology, self._settings, claim.state, status, self._store, residents)
        return Task(stage, claim, self._store)

    def queries(self, task: TaskId) -> Task[QueriesStage]:
        claim, status = self._claim(task)
        return Task(
            QueriesStage(task, self._topology, self._settings, claim.state, status, self._store), claim, self._store
        )

    def ranker(self, task: TaskId) -> Task[RankerStage]:
        claim, status = self._claim(task)
        return Task(
            RankerStage(task, self._topology, self._settings, claim.state, status, self._store), claim, self._store
        )

    def _claim(self, task: TaskId) -> tuple[Claim, Status]:
        claim = self._store.claim(str(task))
        return claim, read_status(self._store.fetch([Address("status", claim.task)])[0])
