"""Looks through what has been learned."""

import heapq

import msgspec

from models.goals.query import FirstSight, QueryState
from models.goals.results import KnownResult
from models.goals.view import GoalView
from streams.formats.native import ResultIn
from streams.serving.service import STORED_GOALS
from streams.stages.topology import GOALS_PREFIX, Topology, query_key
from streams.stores.base import Store


def busiest_queries(store: Store, topology: Topology, app: str, limit: int) -> list[GoalView]:
    """Those that have goals. It reads every query's, so it is for people and not for the request path."""
    stored = (raw for task in topology.query_tasks() for raw in store.scan(str(task), GOALS_PREFIX))
    views = (view for view in map(STORED_GOALS.decode, stored) if view.app == app and view.goals)
    return heapq.nsmallest(limit, views, key=lambda view: (-view.sessions, view.query))


def one_query(store: Store, topology: Topology, app: str, query: str) -> tuple[GoalView, dict[str, KnownResult]]:
    """Its goals, and the results that it has shown."""
    address = topology.goals_address(app, query)
    view, raw = store.fetch([address, address._replace(key=query_key(app, query))])
    state = raw and msgspec.msgpack.Decoder(FirstSight | QueryState).decode(raw)
    if not (view and isinstance(state, QueryState)):
        return GoalView(app, query, sessions=int(bool(state))), {}
    return STORED_GOALS.decode(view), state.results.by_id


def known_results(store: Store, topology: Topology, app: str, query: str) -> list[ResultIn]:
    """In the order of the attention that they have had, which stands for the engine's."""
    known = one_query(store, topology, app, query)[1]
    return [
        ResultIn(name, None, known[name].title, known[name].snippet)
        for name in sorted(known, key=lambda n: -known[n].looks)
    ]
