"""Finds an app's queries by part of their text, busiest first, a page at a time."""

import asyncio
from collections.abc import AsyncIterator
from typing import Final

from msgspec import Struct

from models.keys import app_scope, normal_query
from models.records import GoalShare
from streams.errors import BadRecordError
from streams.serving.service import Service
from streams.state.query_index import BUCKET_CODEC, HEAD_CODEC, ListedQuery, bucket_address, head_address
from streams.state.schema import GOALS_CODEC

DEFAULT_LIMIT: Final = 50
_MAX_LIMIT: Final = 1000
# Searches are answered between reads, and one read takes about a millisecond.
_BUCKETS_A_READ: Final = 32

_Place = tuple[int, str]
"""Sorts queries as they are listed: the negated count of sessions, and then the text."""


class FoundQuery(Struct, gc=False):
    query: str
    sessions: int
    last: int
    """When it was last searched for."""
    goals: list[GoalShare]


class QueriesReply(Struct, gc=False):
    app: str
    total: int
    """How many queries match, on all pages together."""
    queries: list[FoundQuery]
    next: str | None
    """Give this as `after` for the next page. It is null on the last."""


async def find_queries(service: Service, app: str, search: str, limit: str, after: str) -> QueriesReply:
    """The last three arguments are as the request gave them."""
    words = normal_query(search).split()
    count = _limit(limit)
    start = _place_after(after)
    total = 0
    best: dict[_Place, ListedQuery] = {}
    fewest = 0
    async for matches in _matches(service, app, words):
        total += len(matches)
        for one in matches:
            if one.sessions >= fewest and (place := (-one.sessions, one.query)) > start:
                best[place] = one
        if len(best) > 2 * count:
            best = {place: best[place] for place in sorted(best)[: count + 1]}
            fewest = -max(best)[0]
    page = [best[place] for place in sorted(best)[:count]]
    views = await service.fetch([service.topology.goals_address(app, one.query) for one in page]) if page else []
    # A query may have been deleted since its bucket was read.
    found = [_found(one, raw) for one, raw in zip(page, views, strict=True) if raw]
    following = f"{page[-1].sessions}:{page[-1].query}" if len(best) > count else None
    return QueriesReply(app, total - len(page) + len(found), found, following)


async def _matches(service: Service, app: str, words: list[str]) -> AsyncIterator[list[ListedQuery]]:
    encoded = [word.encode(errors="replace") for word in words]
    async for raw in _buckets(service, app):
        # Text is stored as it is, so most buckets need no decoding.
        if all(word in raw for word in encoded):
            matches = [one for one in BUCKET_CODEC.decode(raw).values() if one.query]
            for word in words:
                matches = [one for one in matches if word in one.query]
            yield matches


async def _buckets(service: Service, app: str) -> AsyncIterator[bytes]:
    scope = app_scope(app)
    for task in map(str, service.topology.query_tasks()):
        first = 0
        while True:
            # The head is read each time, because a split moves queries to a new last bucket.
            addresses = [bucket_address(task, scope, first + number) for number in range(_BUCKETS_A_READ)]
            *stored, raw_head = await service.fetch([*addresses, head_address(task, scope)])
            for raw in filter(None, stored):
                yield raw
            first += _BUCKETS_A_READ
            if not raw_head or first >= HEAD_CODEC.decode(raw_head).buckets:
                break
            await asyncio.sleep(0)


def _found(listed: ListedQuery, raw_view: bytes) -> FoundQuery:
    goals = [GoalShare(goal.id, goal.label, goal.share) for goal in GOALS_CODEC.decode(raw_view).goals]
    return FoundQuery(listed.query, listed.sessions, listed.last_ms, goals)


def _limit(given: str) -> int:
    if not given:
        return DEFAULT_LIMIT
    if not (_is_count(given) and 1 <= int(given) <= _MAX_LIMIT):
        raise BadRecordError(f"`limit` must be a whole number from 1 to {_MAX_LIMIT}")
    return int(given)


def _place_after(given: str) -> _Place:
    if not given:
        return -(2**63), ""
    sessions, colon, query = given.partition(":")
    if not (colon and _is_count(sessions)):
        raise BadRecordError("`after` must be the `next` of an earlier reply")
    return -int(sessions), query


def _is_count(text: str) -> bool:
    return text.isdecimal() and len(text) < 19
