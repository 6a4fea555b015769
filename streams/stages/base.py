"""What every stage has in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import msgspec

from models.events import NO_TIME
from models.records import Record, Reject
from streams.stages.messages import Envelope
from streams.stores.base import Changes

pack: Final = msgspec.msgpack.Encoder().encode
_RESULT_COUNTS: Final = ("orphan_clicks", "sessions", "feedback_sessions", "goal_updates", "capped_pages")


class Status(msgspec.Struct, gc=False):
    """What a task shows of itself in the store."""

    clock_ms: int = NO_TIME
    counts: dict[str, int] = {}


_STATUS: Final = msgspec.msgpack.Decoder(Status)


def read_status(stored: bytes | None) -> Status:
    return _STATUS.decode(stored) if stored else Status()


def summary(counts: Mapping[str, int]) -> dict[str, object]:
    """Counts as users see them. The eight after `records` add up to it."""
    names = ("records", "impressions", "clicks", "dwells", "conversions", "ends", "items", "duplicates", "rejected")
    shown: dict[str, object] = {name: counts.get(name, 0) for name in (*names, *_RESULT_COUNTS)}
    for name, whole in (("rejected_by_kind", "rejected."), ("orphans_by_cause", "orphan_clicks.")):
        shown[name] = {key.removeprefix(whole): count for key, count in sorted(counts.items()) if key.startswith(whole)}
    return shown


class Output(NamedTuple):
    records: list[Record]
    envelopes: list[tuple[int, Envelope[Any]]]
    """Each with the partition of the next stage that it is for."""


class Stage(ABC):
    """Records and marks in; records, envelopes and changed state out."""

    def __init__(self, status: Status) -> None:
        self.counts = Counter(status.counts)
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

    def _take_envelopes(self, broadcast: bool) -> list[tuple[int, Envelope[Any]]]:
        return []

    def _status(self) -> bytes:
        return pack(Status(self.clock_ms, dict(self.counts)))

    def _reject(self, reject: Reject) -> None:
        self.counts["rejected"] += 1
        self.counts[f"rejected.{reject.kind}"] += 1
        self._records.append(reject)
