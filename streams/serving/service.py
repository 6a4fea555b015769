"""The questions that can be asked of stored state, whichever store holds it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Final

import msgspec

from models.categories.model import MODEL_FORMAT, Facet, StoredFacet, facet_name
from models.events import NEVER, Text
from models.goals.query import QueryState
from models.goals.view import GoalView
from models.keys import normal_query
from models.ranking.popularity import Popularity
from models.records import GoalUpdate, RerankSignal
from models.session.session import Session, SessionState, signal
from streams.encoders.library import Encoders
from streams.errors import BadRecordError, GoalstreamError
from streams.formats.native import app_of, text_of
from streams.formats.validate import distinct
from streams.serving import group as grouping
from streams.serving import rerank as reranking
from streams.serving.history import HistoryReply, history
from streams.serving.report import ranker_report
from streams.serving.requests import GroupRequest, RerankRequest
from streams.settings import PipelineSettings
from streams.stages.base import Status, added_up, read_status
from streams.stages.encodings import prepared
from streams.stages.queries import STORED_QUERY
from streams.stages.sessions import STORED_SESSION
from streams.stages.signals import add_boosts, booster_for, ranker_addresses, read_ranker
from streams.stages.texts import catalogue_address, item_address, read_text
from streams.stages.topology import Topology, popularity_key, query_key
from streams.stores.base import Address
from streams.stores.trained import TrainedModels, decode_model, version_address

STORED_GOALS: Final = msgspec.msgpack.Decoder(GoalView)
_APPS_IN_MEMORY: Final = 50

Fetch = Callable[[Sequence[Address]], Awaitable[list[bytes | None]]]


class Service:
    """Only reads, and in one round trip unless a model has changed or an encoder is slow.

    If the store fails, lists come back in the engine's order: search must not break.
    """

    def __init__(self, fetch: Fetch, topology: Topology, settings: PipelineSettings) -> None:
        self._fetch = fetch
        self._topology = topology
        self._settings = settings
        self._facets = TrainedModels("facet", lambda raw, _: Facet(decode_model(raw, StoredFacet, MODEL_FORMAT)))
        self._encoders = Encoders(settings.ranking.encoder)
        self._popularity: dict[str, tuple[int, Popularity]] = {}
        self._catalogued: set[str] = set()

    async def rerank(self, request: RerankRequest) -> reranking.RerankReply:
        listed = reranking.Listed(request)
        try:
            known = await self._for_reranking(listed)
        except GoalstreamError:
            return listed.in_engine_order("engine", degraded=True)
        return reranking.rerank(listed, known, self._settings.ranking)

    async def group(self, request: GroupRequest) -> grouping.GroupReply:
        app, query, listed = app_of(request.app), normal_query(str(request.query)), distinct(request.results)
        facet = facet_name(text_of(request.facet))
        items = [name for name, r in listed.items() if request.within == "pagerank" or not (r.title or r.snippet)]
        addresses = [self._topology.goals_address(app, query), version_address("facet", app, facet)]
        addresses += self._session_addresses(app, text_of(request.session))
        try:
            (view, version, raw_session, status), catalogue = await self._fetch_with_items(addresses, app, items)
            if version and (address := self._facets.wanted(app, facet, version)):
                self._facets.load(app, facet, version, (await self._fetch([address]))[0])
        except GoalstreamError:
            return grouping.ungrouped(listed)
        known = grouping.Known(_view(view, app, query), catalogue, facet=self._facets.get(app, facet, version))
        if facet and not known.facet:
            raise BadRecordError(
                f"`facet` {facet!r} has not been trained for this app: see `goalstream train categories`"
            )
        session = self._open(raw_session)
        if counters := session and session.counters_for_request(read_status(status).clock_ms):
            known.session_clicks = counters.urls
        return grouping.group(request, listed, known, self._settings.goals)

    async def goals(self, app: str, query: str) -> GoalUpdate:
        query = normal_query(query)
        (stored,) = await self._fetch([self._topology.goals_address(app, query)])
        return _view(stored, app, query).update()

    async def history(self, app: str, query: str) -> HistoryReply:
        query = normal_query(query)
        (stored,) = await self._fetch([self._topology.goals_address(app, query)._replace(key=query_key(app, query))])
        state = stored and STORED_QUERY.decode(stored)
        return history(state) if isinstance(state, QueryState) else HistoryReply(app, query)

    async def session(self, app: str, session_id: str) -> RerankSignal:
        addresses = [*self._session_addresses(app, session_id), *ranker_addresses(self._topology, app)]
        raw, status, weights, switch = await self._fetch(addresses)
        session, ranking = self._open(raw), self._settings.ranking
        found = signal(session.state if session else SessionState(app, session_id), read_status(status).clock_ms)
        add_boosts(found, booster_for(*read_ranker(weights, switch, ranking)), ranking.holdout)
        return found

    async def ranker(self, app: str) -> dict[str, object]:
        weights, switch = await self._fetch(ranker_addresses(self._topology, app))
        return ranker_report(*read_ranker(weights, switch, self._settings.ranking), self._settings.ranking)

    async def status(self) -> Status:
        """The slowest session partition's clock, every task's counts added up, and the stalest task's last commit."""
        tasks = self._topology.tasks()
        statuses = list(map(read_status, await self._fetch([Address("status", str(task)) for task in tasks])))
        counts = added_up(status.counts for status in statuses)
        clocks = [status.clock_ms for task, status in zip(tasks, statuses, strict=True) if task.stage == "sessions"]
        return Status(min(clocks), dict(counts), min((s.committed_ms for s in statuses if s.committed_ms), default=0))

    async def _for_reranking(self, listed: reranking.Listed) -> reranking.Known:
        request, encoders = listed.request, self._encoders
        app, query = app_of(request.app), normal_query(str(request.query))
        addresses = [self._topology.goals_address(app, query), *self._session_addresses(app, text_of(request.session))]
        addresses += [*ranker_addresses(self._topology, app), *encoders.version_addresses(app)]
        bare = [
            n
            for n, r in listed.results.items()
            if not (r.url or r.domain) or (encoders.names and not (r.title or r.snippet))
        ]
        (view, session, status, weights, switch, *versions), catalogue = await self._fetch_with_items(
            addresses, app, bare
        )
        if stale := encoders.stale(app, versions):
            encoders.load(app, stale, await self._fetch([address for _, _, address in stale]))
        ranker, mode = read_ranker(weights, switch, self._settings.ranking)
        known = reranking.Known(
            _view(view, app, query),
            mode,
            self._open(session),
            read_status(status).clock_ms,
            ranker,
            await self._popularity_of(app, ranker.popularity_version),
            catalogue,
            encoders.of(app, versions),
        )
        if wanted := known.wanted_encodings(listed):
            known.prepared = prepared(wanted, await self._fetch(list(wanted.values())), NEVER)
        return known

    async def _popularity_of(self, app: str, version: int) -> Popularity:
        held_version, popularity = self._popularity.get(app) or (0, Popularity())
        if held_version != version:
            (raw,) = await self._fetch([self._topology.weights_address(app)._replace(key=popularity_key(app))])
            if len(self._popularity) >= _APPS_IN_MEMORY:
                self._popularity.clear()
            self._popularity[app] = version, (popularity := Popularity(raw or b""))
        return popularity

    async def _fetch_with_items(
        self, addresses: list[Address], app: str, names: list[str]
    ) -> tuple[list[bytes | None], dict[str, Text]]:
        """Items are asked for only once the app is known to have some."""
        items = [item_address(app, name) for name in names] if app in self._catalogued else []
        has_catalogue, *values = await self._fetch([catalogue_address(app), *addresses, *items])
        if has_catalogue and names and not items:
            self._catalogued.add(app)
            values += await self._fetch([item_address(app, name) for name in names])
        found = zip(names, values[len(addresses) :], strict=False)
        return values[: len(addresses)], {name: text for name, raw in found if (text := read_text(raw))}

    def _session_addresses(self, app: str, session_id: str) -> list[Address]:
        """The session, and the status that has its clock."""
        address = self._topology.session_address(app, session_id)
        return [address, Address("status", address.task)]

    def _open(self, raw: bytes | None) -> Session | None:
        stored = STORED_SESSION.decode(raw) if raw else None
        return Session(self._settings.session, stored.state, stored.events) if stored else None


def _view(stored: bytes | None, app: str, query: str) -> GoalView:
    return STORED_GOALS.decode(stored) if stored else GoalView(app, query)
