"""The list of an app's queries, by which they are found from part of their text.

Each queries task lists its own, in a hash table whose buckets are stored values. The table grows a bucket at a time
(linear hashing), so a change rewrites a few kilobytes however many queries there are. A query is listed only once
its text is kept, so one that was seen once costs nothing here.
"""

from collections import defaultdict
from typing import Final

from msgspec import Struct

from models.keys import SCOPE_CHARS
from streams.state.schema import INDEX_PREFIX, Codec, pack
from streams.state.store import Address, Reader, Write

# Smaller buckets are cheaper to rewrite, and a search must fetch more of them.
_BUCKET_QUERIES: Final = 128


class ListedQuery(Struct, array_like=True, gc=False):
    query: str
    sessions: int
    last_ms: int


class IndexHead(Struct, array_like=True, gc=False):
    buckets: int = 1
    last_ms: int = 0
    """Of the latest query that has been listed."""

    def bucket_of(self, query_hash: int) -> int:
        size = 1 << self.buckets.bit_length()
        number = query_hash % size
        return number if number < self.buckets else number - size // 2


Bucket = dict[int, ListedQuery]
"""By 64 bits of the query's key. An operator's command names a query by its key alone."""

HEAD_CODEC: Final = Codec[IndexHead](IndexHead)
BUCKET_CODEC: Final = Codec[Bucket](Bucket)


def head_address(task: str, scope: str) -> Address:
    return Address("owned", task, INDEX_PREFIX + scope)


def bucket_address(task: str, scope: str, number: int) -> Address:
    return Address("owned", task, f"{INDEX_PREFIX}{scope}:{number}")


class QueryIndexWriter:
    """Gathers one task's changes, and turns them into writes that are committed with the queries themselves."""

    def __init__(self, task: str, store: Reader, keep_ms: int) -> None:
        self._task = task
        self._store = store
        self._keep_ms = keep_ms
        self._changes: defaultdict[str, dict[int, ListedQuery | None]] = defaultdict(dict)

    def put(self, key: str, listed: ListedQuery | None) -> None:
        """`key` is the query's `name_key`. None takes the query off the list."""
        self._changes[key[:SCOPE_CHARS]][int(key[SCOPE_CHARS : SCOPE_CHARS + 16], 16)] = listed

    def take_writes(self) -> list[Write]:
        scopes = list(self._changes)
        heads = self._store.fetch([head_address(self._task, scope) for scope in scopes]) if scopes else []
        writes = []
        for scope, raw in zip(scopes, heads, strict=True):
            writes += self._apply(scope, HEAD_CODEC.read(raw) or IndexHead(), self._changes[scope])
        self._changes.clear()
        return writes

    def _apply(self, scope: str, head: IndexHead, changes: dict[int, ListedQuery | None]) -> list[Write]:
        buckets = self._read(scope, sorted(set(map(head.bucket_of, changes))))
        changed = set()
        for query_hash, listed in changes.items():
            number = head.bucket_of(query_hash)
            bucket = buckets[number]
            if bucket.get(query_hash) == listed:
                continue
            changed.add(number)
            if listed is None:
                del bucket[query_hash]
                continue
            is_new = query_hash not in bucket
            bucket[query_hash] = listed
            head.last_ms = max(head.last_ms, listed.last_ms)
            if is_new and len(bucket) > _BUCKET_QUERIES:
                changed.update(self._split(scope, head, buckets))
        if not changed:
            return []
        writes = [Write(head_address(self._task, scope).key, pack(head), head.last_ms, self._keep_ms)]
        oldest_ms = head.last_ms - self._keep_ms
        for number in changed:
            kept = {query_hash: one for query_hash, one in buckets[number].items() if one.last_ms > oldest_ms}
            last_ms = max([one.last_ms for one in kept.values()], default=0)
            key = bucket_address(self._task, scope, number).key
            writes.append(Write(key, pack(kept) if kept else b"", last_ms, self._keep_ms))
        return writes

    def _split(self, scope: str, head: IndexHead, buckets: dict[int, Bucket]) -> tuple[int, int]:
        """Adds a bucket, which takes half of the one whose turn it is. Returns the numbers of both."""
        new = head.buckets
        old = head.bucket_of(new)
        whole = (buckets if old in buckets else self._read(scope, [old]))[old]
        head.buckets += 1
        buckets[old] = {}
        buckets[new] = {}
        for query_hash, listed in whole.items():
            buckets[head.bucket_of(query_hash)][query_hash] = listed
        return old, new

    def _read(self, scope: str, numbers: list[int]) -> dict[int, Bucket]:
        stored = self._store.fetch([bucket_address(self._task, scope, number) for number in numbers])
        return {number: BUCKET_CODEC.read(raw) or {} for number, raw in zip(numbers, stored, strict=True)}
