"""The list of an app's queries, by which they are found from part of their text.

Each queries task lists its own, in a hash table whose buckets are stored values. The table grows a bucket at a time
(linear hashing), so a change rewrites a few kilobytes however many queries there are. The list also tells which queries
have expired. It has those with a model or click rates, so one that was seen once costs nothing here.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Final

from msgspec import Struct

from models.goals.learner import Query
from models.keys import SCOPE_CHARS
from streams.state.owned import OwnedValues
from streams.state.schema import INDEX_PREFIX, Codec, pack
from streams.state.store import Address

# Smaller buckets are cheaper to rewrite, and a search must fetch more of them.
_BUCKET_QUERIES: Final = 128
_BUCKETS_A_READ: Final = 16


class ListedQuery(Struct, array_like=True, gc=False):
    query: str
    """It is empty while its text is not kept."""
    sessions: int
    last_ms: int

    @classmethod
    def of(cls, query: Query) -> "ListedQuery":
        state = query.state
        return cls(state.view.query, state.sessions, query.last_ms) if state else cls("", 0, query.last_ms)


class IndexHead(Struct, array_like=True, gc=False):
    buckets: int = 1

    def bucket_of(self, name: str) -> int:
        size = 1 << self.buckets.bit_length()
        number = int(name[:16], 16) % size
        return number if number < self.buckets else number - size // 2


Bucket = dict[str, ListedQuery]
"""By the query's key, without its app's scope. An operator's command names a query by its key alone."""

HEAD_CODEC: Final = Codec[IndexHead](IndexHead)
BUCKET_CODEC: Final = Codec[Bucket](Bucket)


def head_address(task: str, scope: str) -> Address:
    return Address("owned", task, INDEX_PREFIX + scope)


def bucket_address(task: str, scope: str, number: int) -> Address:
    return Address("owned", task, f"{INDEX_PREFIX}{scope}:{number}")


class QueryIndexWriter:
    """Gathers one task's changes, which are committed with the queries themselves."""

    def __init__(self, values: OwnedValues) -> None:
        self._values = values
        self._changes: defaultdict[str, list[tuple[str, ListedQuery | None]]] = defaultdict(list)

    def put(self, key: str, listed: ListedQuery | None) -> None:
        """`key` is the query's `name_key`. None takes the query off the list."""
        self._changes[key[:SCOPE_CHARS]].append((key[SCOPE_CHARS:], listed))

    def unused_since(self, scope: str, time_ms: int) -> Iterator[str]:
        """The keys of an app's queries that were last used by this time."""
        self.flush()
        for first in range(0, count := self._head(scope).buckets, _BUCKETS_A_READ):
            buckets = self._read(scope, list(range(first, min(first + _BUCKETS_A_READ, count)))).values()
            yield from (scope + name for bucket in buckets for name, one in bucket.items() if one.last_ms <= time_ms)

    def flush(self) -> None:
        while self._changes:
            scope, changes = self._changes.popitem()
            head = self._head(scope)
            buckets = self._read(scope, sorted({head.bucket_of(name) for name, _ in changes}))
            for name, listed in changes:
                bucket = buckets[head.bucket_of(name)]
                bucket.pop(name, None)
                if listed:
                    bucket[name] = listed
                    if len(bucket) > _BUCKET_QUERIES:
                        self._split(scope, head, buckets)
            self._values.write(head_address("", scope).key, pack(head))
            for number, bucket in buckets.items():
                self._values.write(bucket_address("", scope, number).key, pack(bucket) if bucket else b"")

    def _split(self, scope: str, head: IndexHead, buckets: dict[int, Bucket]) -> None:
        """Adds a bucket, which takes half of the one whose turn it is."""
        new = head.buckets
        old = head.bucket_of(f"{new:x}")
        whole = (buckets if old in buckets else self._read(scope, [old]))[old]
        head.buckets += 1
        buckets[old] = {}
        buckets[new] = {}
        for name, listed in whole.items():
            buckets[head.bucket_of(name)][name] = listed

    def _head(self, scope: str) -> IndexHead:
        return HEAD_CODEC.read(*self._values.fetch([head_address("", scope).key])) or IndexHead()

    def _read(self, scope: str, numbers: list[int]) -> dict[int, Bucket]:
        stored = self._values.fetch([bucket_address("", scope, number).key for number in numbers])
        return {number: BUCKET_CODEC.read(raw) or {} for number, raw in zip(numbers, stored, strict=True)}
