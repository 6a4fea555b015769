"""The questions that a search asks of stored state, whichever store holds it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import lru_cache
from typing import Any, Final, TypeVar

from cachetools import LRUCache

from models.events import NEVER, Text
from models.goals.view import GoalView
from models.grouping.categories.classifier import MODEL_FORMAT, Facet, StoredFacet, facet_name
from models.keys import normal_query, rates_name
from models.ranking.features import considered
from models.ranking.ranker import RankerState
from models.ranking.rates import RateTable
from models.records import GoalUpdate, RerankSignal
from models.sessions.session import Session, join
from streams.background import WorkThread
from streams.encoders.library import Encoders
from streams.errors import BadRecordError, GoalstreamError, UnreachableError
from streams.formats.native import ResultIn, app_of, text_of
from streams.formats.validate import distinct
from streams.formats.values import person
from streams.serving import group as grouping
from streams.serving import rerank as reranking
from streams.serving.group import GroupInputs
from streams.serving.reports import ranker_report
from streams.serving.requests import GroupRequest, RerankRequest
from streams.serving.rerank import RerankInputs, RerankList
from streams.settings import PipelineSettings
from streams.stages.encodings import prepared, wanted_encodings
from streams.stages.signals import add_boosts, read_booster, read_ranker
from streams.state.archive import record_in
from streams.state.schema import (
    BUYER_CODEC,
    GOALS_CODEC,
    RANKER_CODEC,
    RATES_CODEC,
    RATES_PREFIX,
    SESSION_CODEC,
    Topology,
    app_rates_key,
    buyer_key,
    catalogue_address,
    item_address,
    ranker_key,
    read_clock,
    read_item,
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
        loop = asyncio.get_running_loop()
        read_at = 0.0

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
_NO_RATES: Final = RateTable()

# A busy query's goals and rates are read again and again. What these return is shared, and must not be changed.
_decoded_rates: Final = lru_cache(maxsize=256)(lambda raw: RateTable(RATES_CODEC.decode(raw)))
_decoded_goals: Final = lru_cache(maxsize=256)(GOALS_CODEC.decode)

Fetch = Callable[[Sequence[Address]], Awaitable[list[bytes | None]]]


class Service:
    """Only reads, in one round trip. A changed model, a slow encoder or the fields of earlier results take another.

    If the store fails, lists come back in the engine's order: search must not break.
    """

    def __init__(
        self,
        fetch: Fetch,
        topology: Topology,
        settings: PipelineSettings,
        wall_ms: Callable[[], int],
        shedder: LoadShedder | None = None,
    ) -> None:
        self.wall_ms = wall_ms
        self._shedder = shedder
        self.fetch = fetch
        self.topology = topology
        self.settings = settings
        self._facets = TrainedModels("facet", lambda raw, _: Facet(decode_model(raw, StoredFacet, MODEL_FORMAT)))
        self._encoders = Encoders(settings.ranking.encoder)
        self._app_rates = LRUCache[str, tuple[int, RateTable]](_APPS_IN_MEMORY)
        self._catalogued: set[str] = set()
        self._grouping_thread = WorkThread("grouping")
        self._long_lists = asyncio.Semaphore(_LONG_LISTS_WAITING)

    async def rerank(self, request: RerankRequest, session: Session | None = None) -> reranking.RerankReply:
        """A `session` takes the place of the stored one."""
        listed = RerankList(request)
        try:
            inputs = await self._in_time(self._for_reranking(listed, session))
        except GoalstreamError:
            return listed.in_engine_order("engine", degraded=True)
        return reranking.rerank(listed, inputs, self.settings.ranking)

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
        if len(listed) <= _GROUPED_INLINE or not self._shedder:
            return grouping.group(request, listed, inputs, self.settings.goals)
        if self._long_lists.locked():
            return grouping.ungrouped(listed)
        async with self._long_lists:
            return await self._grouping_thread.run(grouping.group, request, listed, inputs, self.settings.goals)

    async def goals(self, app: str, query: str) -> GoalUpdate:
        query = normal_query(query)
        (stored,) = await self.fetch([self.topology.goals_address(app, query)])
        return _view(stored, app, query).update()

    async def session(self, app: str, session_id: str) -> RerankSignal:
        addresses = [self.topology.closed_session_address(app, session_id), *self._session_addresses(app, session_id)]
        closed, raw, status, *ranker = await self.fetch([*addresses, *self.topology.ranker_addresses(app)])
        session = stored_session(raw, closed) or Session(app, session_id)
        signal = session.signal(read_clock(status))
        booster = read_booster(tuple(ranker), self.settings.ranking)
        add_boosts(signal, session.user_before(), booster, self.settings.ranking.holdout)
        return signal

    async def ranker(self, app: str) -> dict[str, object]:
        addresses = self.topology.ranker_addresses(app)
        raw, *stored = await self.fetch([addresses[0]._replace(key=ranker_key(app)), *addresses])
        _, mode = read_ranker(tuple(stored), self.settings.ranking)
        return ranker_report(RANKER_CODEC.read(raw) or RankerState.empty(), mode, self.settings.ranking)

    async def sessions_health(self) -> Health:
        """Of the sessions tasks alone."""
        tasks = self.topology.session_tasks()
        return Health(
            dict(zip(tasks, map(read_status, await self.fetch(list(map(status_address, tasks)))), strict=True))
        )

    async def _for_reranking(self, listed: RerankList, session: Session | None) -> RerankInputs:
        app = listed.app
        encoders = self._encoders
        topology = self.topology
        addresses = [
            topology.goals_address(app, listed.query),
            topology.goals_address(app, rates_name(listed.query, listed.filters), RATES_PREFIX),
            *self._session_addresses(app, text_of(listed.request.session)),
            *topology.ranker_addresses(app),
        ]
        count = len(addresses)
        if user := person(listed.request.user):
            addresses.append(topology.weights_address(app)._replace(key=buyer_key("user", user)))
        addresses += encoders.version_addresses(app)
        values, catalogue = await self._fetch_with_items(addresses, app, list(listed.results))
        raw_goals, raw_rates, raw_session, status, *raw_ranker = values[:count]
        ranker, mode = read_ranker(tuple(raw_ranker), self.settings.ranking)
        inputs = RerankInputs(mode, ranker, await self._rates_of(app, ranker.rates_version), catalogue=catalogue)
        if session := session or SESSION_CODEC.read(raw_session):
            made_ms = listed.made_ms(max(read_clock(status), session.latest_ms()), self.wall_ms())
            inputs.history, inputs.counters = session.for_request(self.settings.session, made_ms)
            inputs.encodings = session.encodings
        if user and (buyer := (BUYER_CODEC.read(values[count]) or {}).get(app)):
            inputs.liked = buyer.liked_before(listed.made_ms(read_clock(status), self.wall_ms()))
        if raw_goals and (inputs.history or inputs.liked or listed.request.cover_goals):
            inputs.goals = _decoded_goals(raw_goals)
        if raw_rates:
            inputs.rates = _decoded_rates(raw_rates)
        if any(item.fields for item in catalogue.values()):
            earlier = {name for past in inputs.history for name in considered(past)} - listed.results.keys()
            if earlier:
                _, inputs.earlier_items = await self._fetch_with_items([], app, list(earlier))
        versions = values[count + bool(user) :]
        if stale := encoders.stale(app, versions):
            encoders.load(app, stale, await self.fetch([address for _, _, address in stale]))
        inputs.encoders = encoders.of(app, versions)
        if any(encoder.slow for encoder in inputs.encoders):
            wanted = wanted_encodings(app, inputs.encoders, listed.query, listed.readables(catalogue))
            inputs.prepared = prepared(wanted, await self.fetch(list(wanted.values())), NEVER) if wanted else {}
        return inputs

    async def _for_grouping(self, request: GroupRequest, listed: dict[str, ResultIn]) -> GroupInputs:
        app = app_of(request.app)
        query = normal_query(str(request.query))
        facet = facet_name(text_of(request.facet))
        items = [name for name, r in listed.items() if request.within == "pagerank" or not (r.title or r.snippet)]
        addresses = [self.topology.goals_address(app, query), version_address("facet", app, facet)]
        addresses += self._session_addresses(app, text_of(request.session))
        (view, version, raw_session, status), catalogue = await self._fetch_with_items(addresses, app, items)
        if version and (address := self._facets.wanted(app, facet, version)):
            self._facets.load(app, facet, version, (await self.fetch([address]))[0])
        inputs = GroupInputs(_view(view, app, query), catalogue, facet=self._facets.get(app, facet, version))
        if session := SESSION_CODEC.read(raw_session):
            _, counters = session.for_request(self.settings.session, read_clock(status))
            inputs.session_clicks = counters.urls
        return inputs

    def _in_time(self, reading: Coroutine[Any, Any, T]) -> Awaitable[T]:
        return self._shedder(reading) if self._shedder else reading

    async def _rates_of(self, app: str, version: int) -> RateTable:
        held_version, rates = self._app_rates.get(app) or (0, _NO_RATES)
        if held_version != version:
            (raw,) = await self.fetch([self.topology.weights_address(app)._replace(key=app_rates_key(app))])
            rates = RateTable(RATES_CODEC.read(raw))
            self._app_rates[app] = version, rates
        return rates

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
        return values[: len(addresses)], {name: read_item(raw) for name, raw in found if raw}

    def _session_addresses(self, app: str, session_id: str) -> list[Address]:
        """The session, and the status that has its clock."""
        address = self.topology.session_address(app, session_id)
        return [address, Address("status", address.task)]


def stored_session(raw: bytes | None, closed: bytes | None) -> Session | None:
    """All that is kept of a session id, from its open record and the archive's."""
    return join(*map(SESSION_CODEC.read, (raw, record_in(closed))))


def _view(stored: bytes | None, app: str, query: str) -> GoalView:
    return GOALS_CODEC.decode(stored) if stored else GoalView(app, query)
