"""The questions that people ask of stored state, in the dashboard and on the command line."""

import heapq
from collections import Counter

from models.apps import AppState
from models.events import NO_TEXT, Impression, Text
from models.goals.learner import Query
from models.goals.query import QueryState
from models.goals.results import ResultStats
from models.goals.view import GoalView
from models.keys import app_scope, normal_query
from models.sessions.session import Session
from models.sessions.window import assemble, current
from models.tally import AppTally, Example
from models.text.terms import plain
from streams.formats.native import ResultIn
from streams.serving.funnel import Funnel, funnel
from streams.serving.inspection import Inspection, request_again, timeline
from streams.serving.query_search import QueriesReply, find_queries
from streams.serving.reports import (
    FailingReply,
    HistoryReply,
    Overview,
    QueryDetail,
    failing_queries,
    history,
    overview,
    query_detail,
    usual_results,
    with_evidence,
)
from streams.serving.service import Service, stored_session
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
        self._fetch = service.fetch
        self._topology = service.topology

    async def health(self) -> Health:
        tasks = self._topology.tasks()
        stored = await self._fetch([status_address(task) for task in tasks])
        return Health(dict(zip(tasks, map(read_status, stored), strict=True)))

    async def overview(self, app: str) -> Overview:
        counts = Counter((await self._tally(app)).counts)
        found = overview(app, await self._app_states(app), counts, self._service.wall_ms())
        found.sessions = [name for name in found.sessions if await self._session(app, name)]
        return found

    async def funnel(self, app: str, min_sessions: int) -> Funnel:
        whole = await self._tally(app)
        return funnel(Counter(whole.counts), lambda name: (whole.examples.get(name, Example()), ""), min_sessions)

    async def queries(self, app: str, search: str = "", limit: str = "", after: str = "") -> QueriesReply:
        return await find_queries(self._service, app, search, limit, after)

    async def query(self, app: str, query: str) -> QueryDetail:
        found = await self._query(app, query)
        return with_evidence(query_detail(found.state) if found.state else QueryDetail(app, normal_query(query)), found)

    async def failing(self, app: str) -> FailingReply:
        return FailingReply(failing_queries(await self._app_states(app)))

    async def history(self, app: str, query: str) -> HistoryReply:
        state = (await self._query(app, query)).state
        return history(state) if state else HistoryReply(app, normal_query(query))

    async def inspect(self, app: str, session_id: str) -> Inspection:
        # An id may really end in a space, but more often the space was pasted with it.
        session = await self._session(app, session_id) or await self._session(app, session_id.strip())
        found = Inspection(await self._service.session(app, session.id if session else session_id))
        if session is None:
            return found
        windows = assemble(session.events, self._service.settings.session)
        found.timeline, found.left_out = timeline(session, windows)
        window = current(windows)
        found.is_closed = window.closes_ms <= session.closed[0] if window else session.counters is not None
        if window:
            shown = window.searches[-1].impression
            texts = await self._texts(app, [(shown, n) for n in range(len(shown.results))])
            request = request_again(session, shown, [texts[name] for name in shown.results])
            if found.is_closed:
                # The list is ranked as it would have been just before the session closed, had that not ended.
                session.events = [one for one in session.events if one.time_ms < window.closes_ms - 1]
                request.time = window.closes_ms - 1
            found.query = shown.query
            found.ranking = await self._service.rerank(request, session)
            texts |= await self._texts(app, [(one.impression, one.position) for each in windows for one in each.clicks])
            found.titles = {name: plain(text.title) for name, text in texts.items() if text.title}
        return found

    async def _session(self, app: str, name: str) -> Session | None:
        addresses = [self._topology.session_address(app, name), self._topology.closed_session_address(app, name)]
        return stored_session(*await self._fetch(addresses))

    async def _texts(self, app: str, places: list[tuple[Impression, int]]) -> dict[str, Text]:
        """Of the results at these positions, by id."""
        hashes = {shown.results[position]: shown.texts[position] for shown, position in places}
        addresses = [item_address(app, name) if one == NO_TEXT else text_address(one) for name, one in hashes.items()]
        stored = await self._fetch(addresses) if addresses else []
        return {name: TEXT_CODEC.read(raw) or Text() for name, raw in zip(hashes, stored, strict=True)}

    async def _app_states(self, app: str) -> list[AppState]:
        stored = await self._fetch([Address("owned", str(task), app_key(app)) for task in self._topology.query_tasks()])
        return [APP_CODEC.decode(raw) for raw in stored if raw]

    async def _tally(self, app: str) -> AppTally:
        whole = AppTally()
        for raw in await self._fetch([tally_address(task, app) for task in (None, *self._topology.tasks())]):
            whole.add(TALLY_CODEC.read(raw) or AppTally())
        return whole

    async def _query(self, app: str, query: str) -> Query:
        (raw,) = await self._fetch([self._topology.query_address(app, normal_query(query))])
        return QUERY_CODEC.read(raw) or Query()


def busiest_queries(store: Store, topology: Topology, app: str, limit: int) -> list[GoalView]:
    """Those that have goals. It reads every query's, so it is for people and not for the request path."""
    stored = (raw for task in topology.query_tasks() for _, raw in store.scan(str(task), GOALS_PREFIX + app_scope(app)))
    views = (view for view in map(GOALS_CODEC.decode, stored) if view.goals)
    return heapq.nsmallest(limit, views, key=lambda view: (-view.sessions, view.query))


def one_query(store: Store, topology: Topology, app: str, query: str) -> tuple[GoalView, dict[str, ResultStats]]:
    """Its goals, and the results that it has shown."""
    view, raw = store.fetch([topology.goals_address(app, query), topology.query_address(app, query)])
    state = QUERY_CODEC.decode(raw).goals if raw else None
    if not (view and isinstance(state, QueryState)):
        return GoalView(app, query, sessions=state.sessions if state else 0), {}
    return GOALS_CODEC.decode(view), state.results.by_id


def known_results(store: Store, topology: Topology, app: str, query: str) -> list[ResultIn]:
    known = one_query(store, topology, app, query)[1]
    return [ResultIn(one.id, None, one.title, one.snippet) for one in usual_results(known)]
