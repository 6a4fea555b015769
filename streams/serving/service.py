"""The questions that can be asked of stored state, whichever store holds it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Final, TypeVar

from models.events import NEVER, Text
from models.goals.view import GoalView
from models.grouping.categories.classifier import MODEL_FORMAT, Facet, StoredFacet, facet_name
from models.keys import normal_query
from models.ranking.ranker import Popularity
from models.records import GoalUpdate, RerankSignal
from models.session.session import Session, SessionState, signal
from streams.background import WorkThread
from streams.encoders.library import Encoders
from streams.errors import BadRecordError, GoalstreamError
from streams.formats.native import ResultIn, app_of, text_of
from streams.formats.validate import distinct
from streams.serving import group as grouping
from streams.serving import rerank as reranking
from streams.serving.hurry import Hurry
from streams.serving.report import ranker_report
from streams.serving.requests import GroupRequest, RerankRequest
from streams.settings import PipelineSettings
from streams.stages.encodings import prepared
from streams.stages.query_states import STORED_GOALS
from streams.stages.sessions import STORED_SESSION
from streams.stages.signals import add_boosts, booster_for, ranker_addresses, read_ranker
from streams.stages.status import read_clock
from streams.stages.texts import catalogue_address, item_address, read_text
from streams.stages.topology import Topology, popularity_key
from streams.stores.base import Address
from streams.stores.trained import TrainedModels, decode_model, version_address

T = TypeVar("T")
_APPS_IN_MEMORY: Final = 50
_GROUPED_INLINE: Final = 50
_LONG_LISTS_WAITING: Final = 8

Fetch = Callable[[Sequence[Address]], Awaitable[list[bytes | None]]]


class Service:
    """Only reads, and in one round trip unless a model has changed or an encoder is slow.

    If the store fails, lists come back in the engine's order: search must not break.
    """

    def __init__(
        self, fetch: Fetch, topology: Topology, settings: PipelineSettings, hurry: Hurry | None = None
    ) -> None:
        self._hurry = hurry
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
        listed = reranking.Listed(request)
        try:
            known = await self._in_time(self._for_reranking(listed))
        except GoalstreamError:
            return listed.in_engine_order("engine", degraded=True)
        return reranking.rerank(listed, known, self._settings.ranking)

    async def group(self, request: GroupRequest) -> grouping.GroupReply:
        listed = distinct(request.results)
        try:
            known = await self._in_time(self._for_grouping(request, listed))
        except GoalstreamError:
            return grouping.ungrouped(listed)
        if not known.facet and (facet := facet_name(text_of(request.facet))):
            raise BadRecordError(
                f"`facet` {facet!r} has not been trained for this app: see `goalstream train categories`"
            )
        if len(listed) <= _GROUPED_INLINE:
            return grouping.group(request, listed, known, self._settings.goals)
        if self._long_lists.locked():
            return grouping.ungrouped(listed)
        async with self._long_lists:
            return await self._grouping_thread.run(grouping.group, request, listed, known, self._settings.goals)

    async def goals(self, app: str, query: str) -> GoalUpdate:
        query = normal_query(query)
        (stored,) = await self.fetch([self.topology.goals_address(app, query)])
        return _view(stored, app, query).update()

    async def session(self, app: str, session_id: str) -> RerankSignal:
        addresses = [*self._session_addresses(app, session_id), *ranker_addresses(self.topology, app)]
        raw, status, weights, switch = await self.fetch(addresses)
        session, ranking = self.opened(raw), self._settings.ranking
        found = signal(session.state if session else SessionState(app, session_id), read_clock(status))
        add_boosts(found, booster_for(*read_ranker(weights, switch, ranking)), ranking.holdout)
        return found

    async def ranker(self, app: str) -> dict[str, object]:
        weights, switch = await self.fetch(ranker_addresses(self.topology, app))
        return ranker_report(*read_ranker(weights, switch, self._settings.ranking), self._settings.ranking)

    async def clock_ms(self) -> int:
        """The slowest session partition's."""
        return min(
            map(read_clock, await self.fetch([Address("status", str(t)) for t in self.topology.session_tasks()]))
        )

    async def _for_reranking(self, listed: reranking.Listed) -> reranking.Known:
        request, encoders = listed.request, self._encoders
        app, query = app_of(request.app), normal_query(str(request.query))
        addresses = [self.topology.goals_address(app, query), *self._session_addresses(app, text_of(request.session))]
        addresses += [*ranker_addresses(self.topology, app), *encoders.version_addresses(app)]
        bare = [
            n
            for n, r in listed.results.items()
            if not (r.url or r.domain) or (encoders.names and not (r.title or r.snippet))
        ]
        (view, session, status, weights, switch, *versions), catalogue = await self._fetch_with_items(
            addresses, app, bare
        )
        if stale := encoders.stale(app, versions):
            encoders.load(app, stale, await self.fetch([address for _, _, address in stale]))
        ranker, mode = read_ranker(weights, switch, self._settings.ranking)
        known = reranking.Known(
            _view(view, app, query),
            mode,
            self.opened(session),
            read_clock(status),
            ranker,
            await self._popularity_of(app, ranker.popularity_version),
            catalogue,
            encoders.of(app, versions),
        )
        if wanted := known.wanted_encodings(listed):
            known.prepared = prepared(wanted, await self.fetch(list(wanted.values())), NEVER)
        return known

    async def _for_grouping(self, request: GroupRequest, listed: dict[str, ResultIn]) -> grouping.Known:
        app, query, facet = app_of(request.app), normal_query(str(request.query)), facet_name(text_of(request.facet))
        items = [name for name, r in listed.items() if request.within == "pagerank" or not (r.title or r.snippet)]
        addresses = [self.topology.goals_address(app, query), version_address("facet", app, facet)]
        addresses += self._session_addresses(app, text_of(request.session))
        (view, version, raw_session, status), catalogue = await self._fetch_with_items(addresses, app, items)
        if version and (address := self._facets.wanted(app, facet, version)):
            self._facets.load(app, facet, version, (await self.fetch([address]))[0])
        known = grouping.Known(_view(view, app, query), catalogue, facet=self._facets.get(app, facet, version))
        session = self.opened(raw_session)
        if counters := session and session.counters_for_request(read_clock(status)):
            known.session_clicks = counters.urls
        return known

    def _in_time(self, reading: Coroutine[Any, Any, T]) -> Awaitable[T]:
        return self._hurry(reading) if self._hurry else reading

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
        """Items are asked for only once the app is known to have some."""
        items = [item_address(app, name) for name in names] if app in self._catalogued else []
        has_catalogue, *values = await self.fetch([catalogue_address(app), *addresses, *items])
        if has_catalogue and names and not items:
            self._catalogued.add(app)
            values += await self.fetch([item_address(app, name) for name in names])
        found = zip(names, values[len(addresses) :], strict=False)
        return values[: len(addresses)], {name: text for name, raw in found if (text := read_text(raw))}

    def _session_addresses(self, app: str, session_id: str) -> list[Address]:
        """The session, and the status that has its clock."""
        address = self.topology.session_address(app, session_id)
        return [address, Address("status", address.task)]

    def opened(self, raw: bytes | None) -> Session | None:
        stored = STORED_SESSION.decode(raw) if raw else None
        return Session(self._settings.session, stored.state, stored.events) if stored else None


def _view(stored: bytes | None, app: str, query: str) -> GoalView:
    return STORED_GOALS.decode(stored) if stored else GoalView(app, query)
