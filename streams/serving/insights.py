"""The questions that people ask of stored state, in the dashboard and on the command line."""

import heapq
from collections import Counter

from models.events import NO_TEXT, Text
from models.goals.query import QueryState
from models.goals.results import ResultStats
from models.goals.view import GoalView
from models.keys import app_scope, normal_query
from models.tally import AppTally, Example
from streams.formats.native import ResultIn
from streams.serving.funnel import Funnel, funnel
from streams.serving.inspection import Inspection, request_again, timeline
from streams.serving.reports import HistoryReply, Overview, QueryDetail, history, overview, query_detail
from streams.serving.service import Service
from streams.state.schema import (
    APP_CODEC,
    GOALS_CODEC,
    GOALS_PREFIX,
    QUERY_CODEC,
    TALLY_CODEC,
    TEXT_CODEC,
    Topology,
    app_key,
    item_address,
    read_status,
    status_address,
    tally_address,
    text_address,
)
from streams.state.status import Health
from streams.state.store import Address, Store


class Insights:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._fetch, self._topology = service.fetch, service.topology

    async def health(self) -> Health:
        tasks = self._topology.tasks()
        stored = await self._fetch([status_address(task) for task in tasks])
        return Health(dict(zip(tasks, map(read_status, stored), strict=True)))

    async def overview(self, app: str) -> Overview:
        stored = await self._fetch([Address("owned", str(task), app_key(app)) for task in self._topology.query_tasks()])
        return overview(app, [APP_CODEC.decode(raw) for raw in stored if raw])

    async def funnel(self, app: str, min_sessions: int) -> Funnel:
        whole = AppTally()
        for raw in await self._fetch([tally_address(task, app) for task in (None, *self._topology.tasks())]):
            whole.add(TALLY_CODEC.read(raw) or AppTally())
        return funnel(Counter(whole.counts), lambda name: (whole.examples.get(name, Example()), ""), min_sessions)

    async def query(self, app: str, query: str) -> QueryDetail:
        state = await self._query_state(app, query)
        return query_detail(state) if state else QueryDetail(app, normal_query(query))

    async def history(self, app: str, query: str) -> HistoryReply:
        state = await self._query_state(app, query)
        return history(state) if state else HistoryReply(app, normal_query(query))

    async def inspect(self, app: str, session_id: str) -> Inspection:
        found = Inspection(await self._service.session(app, session_id))
        session = self._service.opened((await self._fetch([self._topology.session_address(app, session_id)]))[0])
        if session is None:
            return found
        found.timeline = timeline(session)
        if window := session.timeline.current():
            shown = window.impressions[-1].impression
            pairs = zip(shown.results, shown.texts, strict=True)
            stored = await self._fetch([item_address(app, n) if t == NO_TEXT else text_address(t) for n, t in pairs])
            texts = [TEXT_CODEC.read(raw) or Text() for raw in stored]
            found.query, found.ranking = shown.query, await self._service.rerank(request_again(session, shown, texts))
            found.titles = {name: text.title for name, text in zip(shown.results, texts, strict=True) if text.title}
        return found

    async def _query_state(self, app: str, query: str) -> QueryState | None:
        (raw,) = await self._fetch([self._topology.query_address(app, normal_query(query))])
        return state if raw and isinstance(state := QUERY_CODEC.decode(raw), QueryState) else None


def busiest_queries(store: Store, topology: Topology, app: str, limit: int) -> list[GoalView]:
    """Those that have goals. It reads every query's, so it is for people and not for the request path."""
    stored = (raw for task in topology.query_tasks() for _, raw in store.scan(str(task), GOALS_PREFIX + app_scope(app)))
    views = (view for view in map(GOALS_CODEC.decode, stored) if view.goals)
    return heapq.nsmallest(limit, views, key=lambda view: (-view.sessions, view.query))


def one_query(store: Store, topology: Topology, app: str, query: str) -> tuple[GoalView, dict[str, ResultStats]]:
    """Its goals, and the results that it has shown."""
    view, raw = store.fetch([topology.goals_address(app, query), topology.query_address(app, query)])
    state = QUERY_CODEC.read(raw)
    if not (view and isinstance(state, QueryState)):
        return GoalView(app, query, sessions=state.sessions if state else 0), {}
    return GOALS_CODEC.decode(view), state.results.by_id


def known_results(store: Store, topology: Topology, app: str, query: str) -> list[ResultIn]:
    """In the order of the attention that they have had, which stands for the engine's."""
    known = one_query(store, topology, app, query)[1]
    return [
        ResultIn(name, None, known[name].title, known[name].snippet)
        for name in sorted(known, key=lambda n: -known[n].examinations)
    ]
