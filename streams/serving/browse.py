"""Looks through what has been learned."""

import heapq

from models.goals.query import QueryState
from models.goals.results import ResultStats
from models.goals.view import GoalView
from models.keys import app_scope
from streams.formats.native import ResultIn
from streams.stages.query_states import STORED_GOALS, STORED_QUERY
from streams.stages.topology import GOALS_PREFIX, Topology
from streams.stores.base import Store


def busiest_queries(store: Store, topology: Topology, app: str, limit: int) -> list[GoalView]:
    """Those that have goals. It reads every query's, so it is for people and not for the request path."""
    stored = (raw for task in topology.query_tasks() for _, raw in store.scan(str(task), GOALS_PREFIX + app_scope(app)))
    views = (view for view in map(STORED_GOALS.decode, stored) if view.goals)
    return heapq.nsmallest(limit, views, key=lambda view: (-view.sessions, view.query))


def one_query(store: Store, topology: Topology, app: str, query: str) -> tuple[GoalView, dict[str, ResultStats]]:
    """Its goals, and the results that it has shown."""
    view, raw = store.fetch([topology.goals_address(app, query), topology.query_address(app, query)])
    state = raw and STORED_QUERY.decode(raw)
    if not (view and isinstance(state, QueryState)):
        return GoalView(app, query, sessions=int(bool(state))), {}
    return STORED_GOALS.decode(view), state.results.by_id


def known_results(store: Store, topology: Topology, app: str, query: str) -> list[ResultIn]:
    """In the order of the attention that they have had, which stands for the engine's."""
    known = one_query(store, topology, app, query)[1]
    return [
        ResultIn(name, None, known[name].title, known[name].snippet)
        for name in sorted(known, key=lambda n: -known[n].examinations)
    ]
