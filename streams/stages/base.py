"""What every stage has in common."""

import logging
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, Final, NamedTuple, TypeVar

import msgspec

from models.records import Record, Reject, Source
from streams.errors import BadRecordError, GoalstreamError
from streams.settings import PipelineSettings
from streams.stages.messages import Envelope
from streams.stages.orders import Import, Order, Orders
from streams.stages.staging import Part, staged
from streams.stages.status import Status
from streams.stages.topology import TaskId, Topology
from streams.stores.base import Changes, Reader

T = TypeVar("T")

pack: Final = msgspec.msgpack.Encoder().encode
log: Final = logging.getLogger(__name__)


class Start(NamedTuple):
    """What a stage is made from."""

    task: TaskId
    topology: Topology
    settings: PipelineSettings
    store: Reader
    orders: Orders
    state: bytes
    status: Status

    def decoded(self, kind: type[T]) -> T | None:
        return msgspec.msgpack.decode(self.state, type=kind) if self.state else None


class Output(NamedTuple):
    records: list[Record]
    envelopes: list[tuple[str, int, Envelope[Any]]]
    """Each with the stage and partition that it is for."""

    def to(self, stage: str) -> list[Envelope[Any]]:
        return [envelope for name, _, envelope in self.envelopes if name == stage]


class Stage(ABC):
    """Records and marks in; records, envelopes and changed state out."""

    def __init__(self, start: Start) -> None:
        self.status = start.status
        self.counts = Counter(start.status.counts)
        self.first_duplicate: Source | None = None
        self.pause: Callable[[], None] = lambda: None
        """Long work calls it now and then, so that a runner can put more urgent work first."""
        self._name, self._partition = str(start.task), start.task.partition
        self._topology, self._settings = start.topology, start.settings
        self._store, self._orders = start.store, start.orders
        self._records: list[Record] = []

    @property
    @abstractmethod
    def clock_ms(self) -> int: ...

    @abstractmethod
    def take_changes(self) -> Changes:
        """What has changed since the last call."""

    def take_output(self, broadcast: bool = False) -> Output:
        """What has been made since the last call. With `broadcast`, every partition hears of a changed mark."""
        records, self._records = self._records, []
        return Output(records, self._take_envelopes(broadcast))

    @property
    def has_orders(self) -> bool:
        return self._obeyed() < self._orders.end

    def obey(self) -> Iterator[None]:
        """Applies the orders that are new. Yields whenever its outputs and changes must be taken and committed."""
        if not self.has_orders:
            return
        log_id, end = self._orders.log_id, self._orders.end
        for imports, run in groupby(self._orders.since(self._obeyed()), lambda entry: isinstance(entry[1], Import)):
            entries = list(run)
            yield
            if not imports:
                self._obey([order for _, order in entries])
            for _, order in entries:
                if isinstance(order, Import):
                    if (parts := staged(self._store, order, self._name)) is not None:
                        yield from self._restore(order, parts)
                    elif self._name == "ranker/0":
                        log.warning(
                            "An import is no longer in the store, and was passed over: repeat it if you need it"
                        )
            self.status.orders = log_id, entries[-1][0] + 1
        self.status.orders = log_id, end
        yield

    @property
    def is_unfinished(self) -> bool:
        """Whether the last envelope has left work for `go_on`, so that what is done so far can be taken first."""
        return False

    def go_on(self) -> None:
        return

    def refresh(self) -> None:
        """What it has read of other tasks' models may be out of date."""
        return

    def _obeyed(self) -> int:
        log_id, offset = self.status.orders
        return offset if log_id == self._orders.log_id else 0

    def _obey(self, orders: Sequence[Order]) -> None:
        return

    def _restore(self, order: Import, parts: Iterator[Part]) -> Iterator[None]:
        return iter(())

    def _take_envelopes(self, broadcast: bool) -> list[tuple[str, int, Envelope[Any]]]:
        return []

    def _status(self) -> bytes:
        self.status.clock_ms, self.status.counts = self.clock_ms, dict(self.counts)
        return pack(self.status)

    def _fault(self, error: Exception) -> BadRecordError:
        """A fault of ours on one record must not stop the rest. A store that fails is another matter."""
        if isinstance(error, BadRecordError):
            return error
        if isinstance(error, GoalstreamError | MemoryError):
            raise error
        self.counts["faults"] += 1
        where = traceback.extract_tb(error.__traceback__)[-1]
        return BadRecordError(f"goalstream failed on it: {type(error).__name__} in {where.name}, line {where.lineno}")

    def _duplicate(self, source: Source) -> None:
        self.counts["duplicates"] += 1
        self.first_duplicate = self.first_duplicate or source

    def _skip(self, why: str) -> None:
        self.counts["skipped"] += 1
        self.counts[f"skipped.{why}"] += 1

    def _reject(self, reject: Reject) -> None:
        self.counts["rejected"] += 1
        self.counts[f"rejected.{reject.kind}"] += 1
        self._records.append(reject)
