"""Keeps what has closed in the store, where a late event can find it, until its time is up or its room is needed.

Each record has a key of its own. Each app also has a queue of *buckets*, which list the records that were archived
together, so that the oldest can be dropped and a forgotten name found without reading the rest.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Final, Generic, NamedTuple, TypeVar

from msgspec import Struct, field, msgpack

from models.events import NEVER, NO_TIME
from models.keys import app_scope
from models.options import HOUR
from models.spans import SILENCE_MS, Spans
from streams.state.commands import quick_hash
from streams.state.owned import OwnedValues

T = TypeVar("T")

_BUCKET_RECORDS: Final = 500
_BUCKETS_A_READ: Final = 200
_NUMBER_BYTES: Final = 4
# Redis spends about this much on a key, beyond its value.
_KEY_BYTES: Final = 120


class BucketQueue(Struct, array_like=True, gc=False):
    first: int = 0
    end: int = 0
    first_ms: int = NO_TIME
    """When the first bucket's last record closed."""
    active: Spans = field(default_factory=Spans)
    """When the app has had traffic."""


class ArchiveState(Struct, array_like=True, gc=False):
    """It is part of the task's checkpoint."""

    queues: dict[str, BucketQueue] = {}
    size: int = 0
    through_ms: int = NO_TIME
    """An event from this time on can belong to a record here only by naming one of its lists."""


class _Bucket(Struct, array_like=True, gc=False):
    closed_ms: int
    hints: bytes
    """The `quick_hash` of each user, session and query in its records."""
    keys: list[str]


_decode_bucket: Final = msgpack.Decoder(_Bucket).decode


class RecordKind(NamedTuple, Generic[T]):
    encode: Callable[[T], bytes]
    decode: Callable[[bytes], T]
    merge: Callable[[T, T], T]
    """Takes a record and an earlier one under the same key."""
    names: Callable[[T], list[str]]
    """Those by which it can be forgotten."""


class _Encoded(Struct, gc=False):
    closed_ms: int
    raw: bytes
    names: list[str]


def record_key(key: str) -> str:
    return f"z:{key}"


def record_in(stored: bytes | None) -> bytes | None:
    """A stored value is the number of its bucket, and then the record."""
    return stored and stored[_NUMBER_BYTES:]


class Archive(Generic[T]):
    def __init__(self, values: OwnedValues, state: ArchiveState, kind: RecordKind[T], keep_ms: int) -> None:
        self._values = values
        self._state = state
        self._kind = kind
        self._keep_ms = keep_ms
        self._unwritten: defaultdict[str, dict[str, _Encoded]] = defaultdict(dict)

    def put(self, app: str, key: str, record: T, closed_ms: int, through_ms: int) -> None:
        """The next `flush` stores the record, which an event before `through_ms` could be part of."""
        self._state.through_ms = max(self._state.through_ms, through_ms)
        self._unwritten[app][key] = self._encoded(closed_ms, record)

    def take(self, keys: Sequence[str]) -> list[T | None]:
        """Takes records out."""
        self.flush()
        found = self._read(keys)
        for key in found:
            self._values.delete(record_key(key))
        return list(map(found.get, keys))

    def flush(self) -> None:
        while self._unwritten:
            app, unwritten = self._unwritten.popitem()
            queue = self._state.queues.setdefault(app, BucketQueue())
            for key, earlier in self._read(list(unwritten)).items():
                whole = self._kind.merge(self._kind.decode(unwritten[key].raw), earlier)
                unwritten[key] = self._encoded(unwritten[key].closed_ms, whole)
            for one in unwritten.values():
                queue.active.add(one.closed_ms, one.closed_ms, min(SILENCE_MS, self._keep_ms))
            records = enumerate(sorted(unwritten.items(), key=lambda pair: pair[1].closed_ms))
            for _, run in groupby(records, lambda one: (one[0] // _BUCKET_RECORDS, one[1][1].closed_ms // HOUR)):
                some = dict(map(itemgetter(1), run))
                closed_ms = max(one.closed_ms for one in some.values())
                if queue.first == queue.end:
                    queue.first_ms = closed_ms
                self._write_bucket(app, queue.end, closed_ms, some)
                queue.end += 1

    def drop_oldest(self, most_bytes: int) -> Iterator[tuple[str, list[T]]]:
        """Gives the app and the records of each bucket that it drops. The caller may commit between any two."""
        self.flush()
        queues = self._state.queues
        for app, queue in list(queues.items()):
            while app in queues and queue.active.elapsed_ms(queue.first_ms, NEVER) > self._keep_ms:
                yield self._drop_first(app)
        while queues and self._state.size > most_bytes:
            yield self._drop_first(min(queues, key=lambda app: queues[app].first_ms))

    def rewrite(self, hints: Collection[int | None], keeps: Callable[[T], bool]) -> Iterator[None]:
        """Gives `keeps` the records that may hold one of these names, to change or refuse. A hint of None fits all."""
        self.flush()
        wanted = set(hints)
        for app, queue in list(self._state.queues.items()) if wanted else ():
            for first in range(queue.first, queue.end, _BUCKETS_A_READ):
                numbers = range(first, min(first + _BUCKETS_A_READ, queue.end))
                stored = self._values.fetch([_bucket_key(app, number) for number in numbers])
                for number, raw in zip(numbers, stored, strict=True):
                    if raw and (None in wanted or not wanted.isdisjoint(array("I", _decode_bucket(raw).hints))):
                        closed_ms, records = self._take_bucket(app, number)
                        kept = {key: self._encoded(closed_ms, one) for key, one in records if keeps(one)}
                        self._write_bucket(app, number, closed_ms, kept)
                        yield

    def oldest_ms(self) -> int:
        """When the oldest records that it has closed."""
        return min((queue.first_ms for queue in self._state.queues.values()), default=NEVER)

    def _drop_first(self, app: str) -> tuple[str, list[T]]:
        queue = self._state.queues[app]
        _, records = self._take_bucket(app, queue.first)
        queue.first += 1
        if queue.first == queue.end:
            del self._state.queues[app]
        elif raw := self._values.fetch([_bucket_key(app, queue.first)])[0]:
            queue.first_ms = _decode_bucket(raw).closed_ms
        return app, [record for _, record in records]

    def _take_bucket(self, app: str, number: int) -> tuple[int, list[tuple[str, T]]]:
        """A record that has been reopened since is in a later bucket now, or in none."""
        (raw,) = self._values.fetch([bucket_key := _bucket_key(app, number)])
        bucket = _decode_bucket(raw) if raw else _Bucket(NO_TIME, b"", [])
        found = self._read(bucket.keys, number.to_bytes(_NUMBER_BYTES))
        for key in (bucket_key, *map(record_key, found)):
            self._values.delete(key)
        self._state.size -= len(raw) + _KEY_BYTES if raw else 0
        return bucket.closed_ms, list(found.items())

    def _encoded(self, closed_ms: int, record: T) -> _Encoded:
        return _Encoded(closed_ms, self._kind.encode(record), self._kind.names(record))

    def _write_bucket(self, app: str, number: int, closed_ms: int, records: dict[str, _Encoded]) -> None:
        start = number.to_bytes(_NUMBER_BYTES)
        values = {record_key(key): start + record.raw for key, record in records.items()}
        hints = array("I", map(quick_hash, {name for record in records.values() for name in record.names}))
        values[_bucket_key(app, number)] = msgpack.encode(_Bucket(closed_ms, hints.tobytes(), list(records)))
        for key, value in values.items():
            self._values.write(key, value)
            self._state.size += len(value) + _KEY_BYTES

    def _read(self, keys: Sequence[str], start: bytes = b"") -> dict[str, T]:
        """The caller deletes or replaces what this gives, so it no longer counts towards the size."""
        found = {}
        for key, raw in zip(keys, self._values.fetch(list(map(record_key, keys))), strict=True):
            if raw and raw.startswith(start):
                self._state.size -= len(raw) + _KEY_BYTES
                found[key] = self._kind.decode(raw[_NUMBER_BYTES:])
        return found


def _bucket_key(app: str, number: int) -> str:
    return f"y:{app_scope(app)}:{number}"
