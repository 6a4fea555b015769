"""The questions that can be asked of stored state, whichever store holds it."""

from collections import Counter
from typing import Final

import msgspec

from models.categories.model import MODEL_FORMAT, Facet, StoredFacet, facet_name
from models.events import NO_TIME
from models.goals.view import GoalView
from models.keys import normal_query
from models.records import GoalUpdate, RerankSignal
from models.session.session import Session, SessionState, signal
from streams.errors import BadRecordError, GoalstreamError
from streams.formats.native import app_of, text_of
from streams.formats.validate import distinct
from streams.serving.group import GroupReply, Known, group, ungrouped
from streams.serving.requests import GroupRequest, RerankRequest
from streams.serving.rerank import RerankReply, rerank
from streams.serving.trained import Fetch, TrainedModels, decode_model, version_address
from streams.settings import PipelineSettings
from streams.stages.base import Status, read_status
from streams.stages.sessions import STORED_SESSION
from streams.stages.texts import item_address, read_text
from streams.stages.topology import Topology
from streams.stores.base import Address

STORED_GOALS: Final = msgspec.msgpack.Decoder(GoalView)


class Service:
    """Only reads. If the store fails, lists come back in the engine's order: search must not break."""

    def __init__(self, fetch: Fetch, topology: Topology, settings: PipelineSettings) -> None:
        self._fetch = fetch
        self._topology = topology
        self._settings = settings
        self._facets = TrainedModels("facet", fetch, _load_facet)

    async def rerank(self, request: RerankRequest) -> RerankReply:
        try:
            session, clock_ms = await self._session(app_of(request.app), text_of(request.session))
        except GoalstreamError:
            return rerank(request, None, NO_TIME, degraded=True)
        return rerank(request, session, clock_ms)

    async def group(self, request: GroupRequest) -> GroupReply:
        app, query, listed = app_of(request.app), normal_query(str(request.query)), distinct(request.results)
        facet, session_id = facet_name(text_of(request.facet)), text_of(request.session)
        items = [name for name, r in listed.items() if request.within == "pagerank" or not (r.title or r.snippet)]
        addresses = [self._topology.goals_address(app, query), version_address("facet", app, facet)]
        addresses += [*self._session_addresses(app, session_id), *(item_address(app, name) for name in items)]
        try:
            view, facet_version, raw_session, status, *catalogue = await self._fetch(addresses)
            known = Known(_view(view, app, query), facet=await self._facets.get(app, facet, facet_version))
        except GoalstreamError:
            return ungrouped(listed)
        if facet and not known.facet:
            raise BadRecordError(
                f"`facet` {facet!r} has not been trained for this app: run `goalstream train categories`"
            )
        known.catalogue = {name: text for name, raw in zip(items, catalogue, strict=True) if (text := read_text(raw))}
        session = self._open(raw_session)
        if counters := session and session.counters_for_request(read_status(status).clock_ms):
            known.session_clicks = counters.urls
        return group(request, listed, known, self._settings.goals)

    async def goals(self, app: str, query: str) -> GoalUpdate:
        query = normal_query(query)
        (stored,) = await self._fetch([self._topology.goals_address(app, query)])
        return _view(stored, app, query).update()

    async def session(self, app: str, session_id: str) -> RerankSignal:
        session, clock_ms = await self._session(app, session_id)
        return signal(session.state if session else SessionState(app, session_id), clock_ms)

    async def status(self) -> Status:
        """The slowest session partition's clock, and every task's counts added up."""
        tasks = self._topology.tasks()
        statuses = list(map(read_status, await self._fetch([Address("status", str(task)) for task in tasks])))
        counts = sum((Counter(status.counts) for status in statuses), Counter[str]())
        clocks = [status.clock_ms for task, status in zip(tasks, statuses, strict=True) if task.stage == "sessions"]
        return Status(min(clocks), dict(counts))

    async def _session(self, app: str, session_id: str) -> tuple[Session | None, int]:
        raw, status = await self._fetch(self._session_addresses(app, session_id))
        return self._open(raw), read_status(status).clock_ms

    def _session_addresses(self, app: str, session_id: str) -> list[Address]:
        """The session, and the status that has its clock."""
        address = self._topology.session_address(app, session_id)
        return [address, Address("status", address.task)]

    def _open(self, raw: bytes | None) -> Session | None:
        stored = STORED_SESSION.decode(raw) if raw else None
        return Session(self._settings.session, stored.state, stored.events) if stored else None


def _load_facet(raw: bytes) -> Facet:
    return Facet(decode_model(raw, StoredFacet, MODEL_FORMAT))


def _view(stored: bytes | None, app: str, query: str) -> GoalView:
    return STORED_GOALS.decode(stored) if stored else GoalView(app, query)
