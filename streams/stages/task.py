"""A task: a stage for one partition, loaded from the store and committed to it."""

from collections.abc import Callable
from typing import Generic, TypeVar

from streams.settings import PipelineSettings
from streams.stages.base import Stage, Start
from streams.stages.orders import Orders
from streams.stages.status import read_status
from streams.stages.topology import TaskId, Topology
from streams.stores.base import Address, Claim, Store, Write

S = TypeVar("S", bound=Stage, covariant=True)


class Task(Generic[S]):
    def __init__(self, stage: S, claim: Claim, store: Store) -> None:
        self.stage = stage
        self.claim = claim
        self.offset = claim.offset or 0
        """The next offset to read."""
        self._store = store

    def commit(self, outbox: bytes = b"") -> None:
        self.stage.status.offset = self.offset
        self._store.commit(self.claim, self.offset, self.stage.take_changes(), outbox)

    def share(self, writes: list[Write]) -> None:
        """Ahead of a commit."""
        self._store.put(*writes)

    def is_current(self) -> bool:
        """Whether a commit would be accepted."""
        return self._store.holds(self.claim)

    def delivered(self) -> None:
        self._store.clear_outbox(self.claim)


class Wiring:
    """Claims and loads tasks, the same way for Faust and for the embedded runner."""

    def __init__(self, store: Store, topology: Topology, settings: PipelineSettings, orders: Orders) -> None:
        self._store = store
        self.topology = topology
        self._settings = settings
        self._orders = orders

    def load(self, task: TaskId, stage: Callable[[Start], S]) -> Task[S]:
        claim = self._store.claim(str(task))
        status = read_status(self._store.fetch([Address("status", claim.task)])[0])
        start = Start(task, self.topology, self._settings, self._store, self._orders, claim.state, status)
        return Task(stage(start), claim, self._store)
