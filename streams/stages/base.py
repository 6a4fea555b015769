"""What every stage has in common."""

import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Final, NamedTuple

import msgspec

from models.events import NO_TIME
from models.records import Record, Reject, Source
from streams.errors import BadRecordError, GoalstreamError
from streams.stages.messages import Envelope
from streams.stores.base import Changes

pack: Final = msgspec.msgpack.Encoder().encode
_RESULT_COUNTS: Final = (
    "orphan_clicks",
    "sessions",
    "feedback_sessions",
    "goal_updates",
    "drift_alerts",
    "capped_pages",
    "typing_impressions",
    "unusable_ids",
    "faults",
)


class Status(msgspec.Struct, gc=False):
    """What a task shows of itself in the store."""

    clock_ms: int = NO_TIME
    counts: dict[str, int] = {}
    committed_ms: int = 0
    """Wall time of a worker's last commit."""


_STATUS: Final = msgspec.msgpack.Decoder(Status)


def read_status(stored: bytes | None) -> Status:
    return _STATUS.decode(stored) if stored else Status()


def summary(counts: Mapping[str, int]) -> dict[str, object]:
    """Counts as users see them. The ten after `records` add up to it."""
    names = (
        "records",
        "impressions",
        "clicks",
        "dwells",
        "conversions",
        "ends",
        "items",
        "merged",
        "skipped",
        "duplicates",
        "rejected",
    )
    shown: dict[str, object] = {name: counts.get(name, 0) for name in (*names, *_RESULT_COUNTS)}
    for name, whole in (
        ("skipped_by_action", "skipped."),
        ("rejected_by_kind", "rejected."),
        ("orphans_by_cause", "orphan_clicks."),
    ):
        shown[name] = {key.removeprefix(whole): count for key, count in sorted(counts.items()) if key.startswith(whole)}
    return shown


class Output(NamedTuple):
    records: list[Record]
    envelopes: list[tuple[str, int, Envelope[Any]]]
    """Each with the stage and partition that it is for."""

    def to(self, stage: str) -> list[Envelope[Any]]:
        return [envelope for name, _, envelope in self.envelopes if name == stage]


class Stage(ABC):
    """Records and marks in; records, envelopes and changed state out."""

    def __init__(self, status: Status) -> None:
        self.counts = Counter(status.counts)
        self.wall_ms = 0
        self.first_duplicate: Source | None = None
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

    def _take_envelopes(self, broadcast: bool) -> list[tuple[str, int, Envelope[Any]]]:
        return []

    def _status(self) -> bytes:
        return pack(Status(self.clock_ms, dict(self.counts), self.wall_ms))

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

    def _reject(self, reject: Reject) -> None:
        self.counts["rejected"] += 1
        self.counts[f"rejected.{reject.kind}"] += 1
        self._records.append(reject)


def added_up(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    """One stage's count can be below 0, which adding Counters would drop."""
    total = Counter[str]()
    for some in counts:
        total.update(some)
    return +total
