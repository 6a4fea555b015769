"""Remembers which events a sessions task has taken, so that one sent twice counts once however late it comes."""

from array import array
from collections import OrderedDict, defaultdict
from functools import partial
from typing import Final

from models.options import MINUTE
from streams.state.schema import seen_key
from streams.state.store import Address, Reader, Write

_BUCKET_MS: Final = MINUTE
# A commit writes a bucket's last part again, so a busy bucket is cut into parts of this size.
_PART_BYTES: Final = 8000
_BUCKETS_IN_MEMORY: Final = 256

_Bucket = tuple[str, int]
"""An app, and a minute of event time."""


class SeenEvents:
    """It stores 8 bytes for each event, by app and minute. Only a late event makes it read any."""

    def __init__(self, task: str, store: Reader, keep_ms: int) -> None:
        self._task = task
        self._store = store
        self._keep_ms = keep_ms
        self._unwritten: defaultdict[_Bucket, array[int]] = defaultdict(partial(array, "Q"))
        self._members: OrderedDict[_Bucket, set[int]] = OrderedDict()
        self._last_parts: OrderedDict[_Bucket, tuple[int, bytes]] = OrderedDict()

    def add(self, app: str, mark: int, time_ms: int) -> None:
        """A mark is a hash of an event's identity and of its session."""
        bucket = app, time_ms // _BUCKET_MS
        self._unwritten[bucket].append(mark)
        if self._members and bucket in self._members:
            self._members[bucket].add(mark)

    def has(self, app: str, mark: int, time_ms: int) -> bool:
        bucket = app, time_ms // _BUCKET_MS
        if bucket not in self._members:
            self._members[bucket] = {*array("Q", b"".join(self._parts(bucket))), *self._unwritten.get(bucket, ())}
            if len(self._members) > _BUCKETS_IN_MEMORY:
                self._members.popitem(last=False)
        self._members.move_to_end(bucket)
        return mark in self._members[bucket]

    def take_writes(self) -> list[Write]:
        unknown = [bucket for bucket in self._unwritten if bucket not in self._last_parts]
        firsts = self._store.fetch([self._address(bucket, 0) for bucket in unknown]) if unknown else []
        for bucket, first in zip(unknown, firsts, strict=True):
            parts = self._parts(bucket) if first and len(first) == _PART_BYTES else [first or b""]
            self._last_parts[bucket] = len(parts) - 1, parts[-1]
        writes = []
        for bucket, marks in self._unwritten.items():
            number, last = self._last_parts.pop(bucket)
            data = last + marks.tobytes()
            parts = [data[start : start + _PART_BYTES] for start in range(0, len(data) + 1, _PART_BYTES)]
            self._last_parts[bucket] = number + len(parts) - 1, parts[-1]
            end_ms = (bucket[1] + 1) * _BUCKET_MS
            writes += [
                Write(self._address(bucket, n).key, part, end_ms, self._keep_ms) for n, part in enumerate(parts, number)
            ]
        self._unwritten.clear()
        while len(self._last_parts) > _BUCKETS_IN_MEMORY:
            self._last_parts.popitem(last=False)
        return writes

    def _parts(self, bucket: _Bucket) -> list[bytes]:
        """All but the last are full."""
        parts: list[bytes] = []
        while not parts or len(parts[-1]) == _PART_BYTES:
            parts.append(self._store.fetch([self._address(bucket, len(parts))])[0] or b"")
        return parts

    def _address(self, bucket: _Bucket, part: int) -> Address:
        return Address("owned", self._task, seen_key(*bucket, part))
