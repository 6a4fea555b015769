"""Moves a queries task's queries and apps between the store and memory."""

from collections.abc import Callable, Collection
from typing import Final

import msgspec

from models.apps import AppState
from models.goals.learner import GoalLearner, QueryName
from models.goals.mixture.click_model import ClickModelStats
from models.goals.query import FirstSight, QueryState
from models.goals.view import GoalView
from models.keys import name_key
from streams.stages.base import pack
from streams.stages.squeezed import Unsqueezer, squeeze
from streams.stages.topology import GOALS_PREFIX, QUERY_PREFIX, app_key, browsing_key
from streams.stores.base import Address, Reader, Write

STORED_QUERY: Final = Unsqueezer(msgspec.msgpack.Decoder(FirstSight | QueryState))
STORED_GOALS: Final = Unsqueezer(msgspec.msgpack.Decoder(GoalView))
STORED_APP: Final = msgspec.msgpack.Decoder(AppState)

_IN_MEMORY: Final = 500
_QUERY_BYTES: Final = 39_000
"""Redis rounds a value's size up, by a quarter at most."""


class QueryStates:
    """Loads a query when a page for it comes, and keeps only the busiest in memory."""

    def __init__(self, task: str, store: Reader, learner: GoalLearner, keep_ms: int) -> None:
        self._task = task
        self._store = store
        self._learner = learner
        self._keep_ms = keep_ms
        self._browsing_stored: dict[str, float] = {}
        self._keys: dict[QueryName, str] = {}
        """Of the queries that have been looked for since the last commit."""
        self._writes: dict[str, Write] = {}
        self.apps: dict[str, AppState] = {}
        self._changed_apps: set[str] = set()

    def app(self, app: str) -> AppState:
        """For changing."""
        if app not in self.apps:
            state, click_stats = self._fetch([app_key(app), browsing_key(app)])
            self.apps[app] = STORED_APP.decode(state) if state else AppState(app)
            stats = msgspec.msgpack.decode(click_stats, type=ClickModelStats) if click_stats else ClickModelStats()
            self._learner.click_stats[app], self._browsing_stored[app] = stats, stats.sessions
        self._changed_apps.add(app)
        return self.apps[app]

    def load(self, names: Collection[QueryName]) -> None:
        learner = self._learner
        for app in {app for app, _ in names}:
            self.app(app)
        missing = {name: name_key(*name) for name in names if name not in learner.models and name not in self._keys}
        self._keys |= missing
        for name, raw in zip(missing, self._fetch([QUERY_PREFIX + key for key in missing.values()]), strict=True):
            if raw:
                learner.load(name, STORED_QUERY.decode(raw))

    def take_out(self, app: str, key: str) -> QueryState | None:
        """A query as it was last committed or written. What memory holds of it is dropped."""
        self.drop(lambda name: name[0] == app and name_key(*name) == key)
        (raw,) = self._fetch([QUERY_PREFIX + key])
        return state if raw and isinstance(state := STORED_QUERY.decode(raw), QueryState) else None

    def drop(self, matches: Callable[[QueryName], bool]) -> None:
        """From memory."""
        learner = self._learner
        for name in filter(matches, {*learner.models, *self._keys}):
            learner.models.pop(name, None)
            learner.first_sights.pop(name, None)
            learner.changed.discard(name)
            self._keys.pop(name, None)

    def drop_app(self, app: str) -> None:
        self.drop(lambda name: name[0] == app)
        if app in self.apps:
            del self.apps[app], self._learner.click_stats[app], self._browsing_stored[app]
        self._changed_apps.discard(app)

    def delete(self, key: str) -> None:
        for prefix in (QUERY_PREFIX, GOALS_PREFIX):
            self.write(prefix + key, b"", 0)

    def write(self, key: str, value: bytes, time_ms: int) -> None:
        self._writes[key] = Write(key, value, time_ms, self._keep_ms)

    def write_query(self, key: str, state: QueryState) -> None:
        while True:
            learned, published = squeeze(state), squeeze(state.for_serving())
            if len(learned) + len(published) <= _QUERY_BYTES or not state.shrink():
                break
        self.write(QUERY_PREFIX + key, learned, state.last_ms)
        self.write(GOALS_PREFIX + key, published, state.last_ms)
        lines = self.app(state.view.app).board.lines
        if state.view.goals:
            lines[state.view.query] = state.line()
        else:
            lines.pop(state.view.query, None)

    def take_writes(self, clock_ms: int) -> list[Write]:
        learner = self._learner
        for name in learner.changed:
            key = self._keys.get(name) or name_key(*name)
            if model := learner.models.get(name):
                self.write_query(key, model.snapshot())
            else:
                first = learner.first_sights[name]
                self.write(QUERY_PREFIX + key, pack(first), first.last_ms)
        for app in self._changed_apps:
            state, click_stats = self.apps[app], learner.click_stats[app]
            state.board.trim(clock_ms, self._keep_ms)
            time_ms = max(clock_ms, state.seen_ms)
            self.write(app_key(app), pack(state), time_ms)
            if click_stats.sessions != self._browsing_stored[app]:
                self._browsing_stored[app] = click_stats.sessions
                self.write(browsing_key(app), pack(click_stats), time_ms)
        writes, self._writes = self._writes, {}
        self._free_memory()
        return list(writes.values())

    def _free_memory(self) -> None:
        learner = self._learner
        for held in (learner.changed, learner.first_sights, self._keys, self._changed_apps):
            held.clear()
        while len(learner.models) > _IN_MEMORY:
            learner.models.popitem(last=False)
        if len(self.apps) > _IN_MEMORY:
            for app in self.apps.keys() - {app for app, _ in learner.models}:
                del self.apps[app], learner.click_stats[app], self._browsing_stored[app]

    def _fetch(self, keys: list[str]) -> list[bytes | None]:
        stored = self._store.fetch([Address("owned", self._task, key) for key in keys]) if keys else []
        if self._writes:
            return [
                self._writes[key].value if key in self._writes else raw for key, raw in zip(keys, stored, strict=True)
            ]
        return stored
