"""The questions that a search asks of stored state, whichever store holds it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Final, TypeVar

from models.events import NEVER, Text
from models.goals.view import GoalView
from models.grouping.categories.classifier import MODEL_FORMAT, Facet, StoredFacet, facet_name
from models.keys import normal_query
from models.ranking.ranker import Popularity
from models.records import GoalUpdate, RerankSignal
from models.sessions.key_state import SessionHeader, SessionKeyState
from streams.background import WorkThread
from streams.encoders.library import Encoders
from streams.errors import BadRecordError, GoalstreamError, UnreachableError
from streams.formats.native import ResultIn, app_of, text_of
from streams.formats.validate import distinct
from streams.serving import group as grouping
from streams.serving import rerank as reranking
from streams.serving.group import GroupInputs
from streams.serving.reports import ranker_report
from streams.serving.requests import GroupRequest, RerankRequest
from streams.serving.rerank import RerankInputs, RerankList
from streams.settings import PipelineSettings
from streams.stages.encodings import prepared
from streams.stages.signals import add_boosts, read_booster, read_ranker
from streams.state.schema import (
    GOALS_CODEC,
    SESSION_CODEC,
    TEXT_CODEC,
    Topology,
    catalogue_address,
    item_address,
    popularity_key,
    read_clock,
    read_status,
    status_address,
    version_address,
)
from streams.state.status import Health
from streams.state.store import Address
from streams.state.trained import TrainedModels, decode_model

T = TypeVar("T")

_IN_FLIGHT: Final = 48
_LONGEST_QUEUE_S: Final = 0.1


class LoadShedder:
    """Keeps a search from waiting on us, whether the store is slow or this process is overloaded.

    A read that is given up on runs on: cancelling would drop its connection, and any model it was loading."""

    def __init__(self, timeout_ms: int | None) -> None:
        self._timeout_s = timeout_ms and timeout_ms / 1000
        self._running: set[asyncio.Task[Any]] = set()

    async def __call__(self, reading: Coroutine[Any, Any, T]) -> T:
        if len(self._running) >= _IN_FLIGHT:
            reading.close()
            raise UnreachableError("too many requests are waiting")
        loop, read_at = asyncio.get_running_loop(), 0.0

        async def timed() -> T:
            nonlocal read_at
            try:
                return await reading
            finally:
                read_at = loop.time()

        task = loop.create_task(timed())
        self._running.add(task)
        task.add_done_callback(self._done)
        await asyncio.wait([task], timeout=self._timeout_s)
        if not task.done() or loop.time() - read_at > (self._timeout_s or _LONGEST_QUEUE_S):
            raise UnreachableError("no answer in time")
        return task.result()

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # Nobody may be waiting any more, and asyncio would log it.


_APPS_IN_MEMORY: Final = 50
_GROUPED_INLINE: Final = 50
_LONG_LISTS_WAITING: Final = 8

Fetch = Callable[[Sequence[Address]], Awaitable[list[bytes | None]]]


class Service:
    """Only reads, and in one round trip unless a model has changed or an encoder is slow.

    If the store fails, lists come back in the engine's order: search must not break.
    """

    def __init__(
        self, fetch: Fetch, topology: Topology, settings: PipelineSettings, shedder: LoadShedder | None = None
    ) -> None:
        self._shedder = shedder
        self.fetch = fetch
        self.topology = topology
        self._settings = settings
        self._facets = TrainedModels("facet", lambda raw, _: Facet(decode_model(raw, StoredFacet, MODEL_FORMAT)))
        self._encoders = Encoders(settings.ranking.encoder)
        self._popularity: dict[str, tuple[int, Popularity]] = {}
        self._catalogued: set[str] = set()
        self._grouping_thread = WorkThread("grouping")
        self._long_lists = asyncio.Semaphore(_LONG_LISTS_WAITING)

    async def rerank(self, request: RerankRequest) -> reranking.RerankReply:
        listed = RerankList(request)
        try:
            inputs = await self._in_time(self.rerank_inputs(listed))
        except GoalstreamError:
            return listed.in_engine_order("engine", degraded=True)
        return reranking.rerank(listed, inputs, self._settings.ranking)

    async def group(self, request: GroupRequest) -> grouping.GroupReply:
        listed = distinct(request.results)
        try:
            inputs = await self._in_time(self._for_grouping(request, listed))
        except GoalstreamError:
            return grouping.ungrouped(listed)
        if not inputs.facet and (facet := facet_name(text_of(request.facet))):
            raise BadRecordError(
                f"`facet` {facet!r} has not been trained for this app: see `goalstream train categories`"
            )
        if len(listed) <= _GROUPED_INLINE:
            return grouping.group(request, listed, inputs, self._settings.goals)
        if self._long_lists.locked():
            return grouping.ungrouped(listed)
        async with self._long_lists:
            return await self._grouping_thread.run(grouping.group, request, listed, inputs, self._settings.goals)

    async def goals(self, app: str, query: str) -> GoalUpdate:
        query = normal_query(query)
        (stored,) = await self.fetch([self.topology.goals_address(app, query)])
        return _view(stored, app, query).update()

    async def session(self, app: str, session_id: str) -> RerankSignal:
        addresses = [*self._session_addresses(app, session_id), *self.topology.ranker_addresses(app)]
        raw, status, *ranker = await self.fetch(addresses)
        stored = SESSION_CODEC.read(raw)
        signal = (stored.header if stored else SessionHeader(app, session_id)).signal(read_clock(status))
        add_boosts(signal, read_booster(tuple(ranker), self._settings.ranking), self._settings.ranking.holdout)
        return signal

    async def ranker(self, app: str) -> dict[str, object]:
        stored = await self.fetch(self.topology.ranker_addresses(app))
        return ranker_report(*read_ranker(stored, self._settings.ranking), self._settings.ranking)

    async def sessions_health(self) -> Health:
        """Of the sessions tasks alone."""
        tasks = self.topology.session_tasks()
        return Health(
            dict(zip(tasks, map(read_status, await self.fetch(list(map(status_address, tasks)))), strict=True))
        )

    async def rerank_inputs(self, listed: RerankList, in_memory: RerankInputs | None = None) -> RerankInputs:
        """All that a re-rank needs. A replay passes what its stages hold `in_memory`, which is ahead of the store."""
        request = listed.request
        encoders = self._encoders
        app = app_of(request.app)
        query = normal_query(str(request.query))
        addresses = encoders.version_addresses(app)
        count = len(addresses)
        if not in_memory:
            addresses += [
                self.topology.goals_address(app, query),
                *self._session_addresses(app, text_of(request.session)),
            ]
            addresses += self.topology.ranker_addresses(app)
        bare = [
            name
            for name, result in listed.results.items()
            if not (result.url or result.domain) or (encoders.names and not (result.title or result.snippet))
        ]
        values, catalogue = await self._fetch_with_items(addresses, app, bare)
        inputs = in_memory or await self._decode_learned(app, query, values[count:])
        versions = values[:count]
        if stale := encoders.stale(app, versions):
            encoders.load(app, stale, await self.fetch([address for _, _, address in stale]))
        inputs.catalogue = catalogue
        inputs.encoders = encoders.of(app, versions)
        if wanted := inputs.wanted_encodings(listed):
            inputs.prepared = prepared(wanted, await self.fetch(list(wanted.values())), NEVER)
        return inputs

    async def _decode_learned(self, app: str, query: str, values: list[bytes | None]) -> RerankInputs:
        view, session, status, *stored_ranker = values
        ranker, mode = read_ranker(stored_ranker, self._settings.ranking)
        popularity = await self._popularity_of(app, ranker.popularity_version)
        return RerankInputs(_view(view, app, query), mode, self.opened(session), read_clock(status), ranker, popularity)

    async def _for_grouping(self, request: GroupRequest, listed: dict[str, ResultIn]) -> GroupInputs:
        app, query, facet = app_of(request.app), normal_query(str(request.query)), facet_name(text_of(request.facet))
        items = [name for name, r in listed.items() if request.within == "pagerank" or not (r.title or r.snippet)]
        addresses = [self.topology.goals_address(app, query), version_address("facet", app, facet)]
        addresses += self._session_addresses(app, text_of(request.session))
        (view, version, raw_session, status), catalogue = await self._fetch_with_items(addresses, app, items)
        if version and (address := self._facets.wanted(app, facet, version)):
            self._facets.load(app, facet, version, (await self.fetch([address]))[0])
        inputs = GroupInputs(_view(view, app, query), catalogue, facet=self._facets.get(app, facet, version))
        if session := self.opened(raw_session):
            _, counters = session.for_request(read_clock(status))
            inputs.session_clicks = counters.urls
        return inputs

    def _in_time(self, reading: Coroutine[Any, Any, T]) -> Awaitable[T]:
        return self._shedder(reading) if self._shedder else reading

    async def _popularity_of(self, app: str, version: int) -> Popularity:
        held_version, popularity = self._popularity.get(app) or (0, Popularity())
        if held_version != version:
            (raw,) = await self.fetch([self.topology.weights_address(app)._replace(key=popularity_key(app))])
            if len(self._popularity) >= _APPS_IN_MEMORY:
                self._popularity.clear()
            self._popularity[app] = version, (popularity := Popularity(raw or b""))
        return popularity

    async def _fetch_with_items(
        self, addresses: list[Address], app: str, names: list[str]
    ) -> tuple[list[bytes | None], dict[str, Text]]:
        """Items are asked for only once the app is inputs to have some."""
        items = [item_address(app, name) for name in names] if app in self._catalogued else []
        has_catalogue, *values = await self.fetch([catalogue_address(app), *addresses, *items])
        if has_catalogue and names and not items:
            self._catalogued.add(app)
            values += await self.fetch([item_address(app, name) for name in names])
        found = zip(names, values[len(addresses) :], strict=False)
        return values[: len(addresses)], {name: text for name, raw in found if (text := TEXT_CODEC.read(raw))}

    def _session_addresses(self, app: str, session_id: str) -> list[Address]:
        """The session, and the status that has its clock."""
        address = self.topology.session_address(app, session_id)
        return [address, Address("status", address.task)]

    def opened(self, raw: bytes | None) -> SessionKeyState | None:
        stored = SESSION_CODEC.read(raw)
        return SessionKeyState(self._settings.session, stored.header, stored.events) if stored else None


def _view(stored: bytes | None, app: str, query: str) -> GoalView:
    return GOALS_CODEC.decode(stored) if stored else GoalView(app, query)
