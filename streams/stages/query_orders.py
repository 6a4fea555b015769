"""What operators' orders do to a queries task."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Final

from models.goals.query import QueryState
from models.goals.view import GoalView
from models.keys import app_scope, name_key
from streams.stages.orders import EditGoal, Forget, Freeze, Import, Order, Orders, Reset
from streams.stages.query_states import STORED_GOALS, STORED_QUERY, QueryStates
from streams.stages.staging import Part
from streams.stages.topology import GOALS_PREFIX, QUERY_PREFIX
from streams.stores.base import Reader

_KEYS_A_COMMIT: Final = 1000


class QueryOrders:
    def __init__(self, states: QueryStates, orders: Orders, publish: Callable[[GoalView], None]) -> None:
        self._states = states
        self._orders = orders
        self._publish = publish

    def obey(self, order: Order) -> None:
        app = self._states.app(order.app)
        match order:
            case Freeze():
                app.frozen = order.frozen
            case Forget(subject="query") | Reset():
                if (state := self._states.take_out(order.app, order.key)) and isinstance(order, Reset):
                    self._retract(state.view)
                self._states.delete(order.key)
                app.board.drop_queries(lambda query: name_key(order.app, query) == order.key)
            case Forget():
                app.board.sessions.clear()
            case EditGoal():
                if state := self._states.take_out(order.app, order.key):
                    state.view.edit(order.goal, order.label, order.hidden)
                    self._publish(state.view)
                    self._states.write_query(order.key, state)

    def restore(self, order: Import, parts: Iterator[Part], store: Reader, task: str) -> Iterator[None]:
        """Yields whenever a commit is due. Cut short, it can be done again."""
        states, scope, keys_done = self._states, app_scope(order.app), count(1)
        states.drop(lambda name: name[0] == order.app)
        replaced = {
            key.removeprefix(GOALS_PREFIX): GoalView(view.app, view.query, view.version, view.time_ms)
            for key, raw in store.scan(task, GOALS_PREFIX + scope)
            if (view := STORED_GOALS.decode(raw)).version
        }
        imported = set()
        for part in parts:
            for key, raw in part:
                if not key.startswith(QUERY_PREFIX):
                    yield
                    states.drop_app(order.app)
                    states.write(key, raw, order.learned_ms)
                elif self._take(name := key.removeprefix(QUERY_PREFIX), raw, replaced):
                    imported.add(name)
            yield
        if not order.merge:
            for name in [key.removeprefix(QUERY_PREFIX) for key, _ in store.scan(task, QUERY_PREFIX + scope)]:
                if name not in imported:
                    states.delete(name)
                    if name in replaced:
                        self._retract(replaced[name])
                    if not next(keys_done) % _KEYS_A_COMMIT:
                        yield
            states.app(order.app).board.drop_queries(lambda query: name_key(order.app, query) not in imported)
        app = states.app(order.app)
        app.imported_ms, app.seen_ms = order.learned_ms, max(app.seen_ms, order.learned_ms)

    def _take(self, key: str, raw: bytes, replaced: dict[str, GoalView]) -> bool:
        if ("query", key) in self._orders.forgotten:
            return False
        state = STORED_QUERY.decode(raw)
        if isinstance(state, QueryState):
            view = state.view
            if view.version or key in replaced:
                # Whoever reads goal-updates keeps the highest version, so a rollback must go forward.
                view.version = max(view.version, replaced.get(key, view).version) + 1
                self._publish(view)
            self._states.write_query(key, state)
        else:
            self._states.delete(key)
            self._states.write(QUERY_PREFIX + key, raw, state.last_ms)
            if key in replaced:
                self._retract(replaced[key])
        return True

    def _retract(self, view: GoalView) -> None:
        if view.version:
            self._publish(GoalView(view.app, view.query, view.version + 1, view.time_ms))
