"""Moves a queries task's queries and apps between the store and memory."""

from collections.abc import Callable, Collection, Iterator
from typing import Final

from models.apps import AppState
from models.goals.app import AppStats
from models.goals.learner import RARE_QUERY_MS, GoalLearner, Query, QueryName
from models.keys import app_scope, name_key
from models.options import DAY
from models.ranking.rates import Fading
from streams.settings import PipelineSettings
from streams.state.owned import OwnedValues
from streams.state.query_index import ListedQuery, QueryIndexWriter
from streams.state.schema import (
    APP_CODEC,
    APP_PREFIX,
    CLICK_STATS_CODEC,
    GOALS_PREFIX,
    QUERY_CODEC,
    QUERY_PREFIX,
    RATES_PREFIX,
    Status,
    app_key,
    click_stats_key,
    compress,
    pack,
)
from streams.state.store import Reader, Write

_IN_MEMORY: Final = 500
# A task keeps at most about this many queries that have not come again, which take 150 MB of Redis.
_RARE_QUERIES: Final = 500_000
# A query may take 128 KB in Redis, which rounds a value's size up by as much as a quarter.
_QUERY_BYTES: Final = 100_000
# The list of an app's queries is read this many times in a retention period, to delete the expired ones.
_SWEEPS: Final = 100


class QueryCache:
    """Loads a query when an impression for it comes, and keeps only the busiest in memory."""

    def __init__(
        self, task: str, store: Reader, learner: GoalLearner, settings: PipelineSettings, status: Status
    ) -> None:
        self._task = task
        self._store = store
        self._learner = learner
        self._keep_ms = settings.retention.query_retention_ms
        self._half_life_ms = settings.goals.goal_half_life_ms
        self._status = status
        self._stored_counts: dict[str, tuple[float, ...]] = {}
        """By app. Its statistics are written only when one of these counts has moved."""
        self._keys: dict[QueryName, str] = {}
        """Of the queries that have been looked for since the last commit."""
        self.values = OwnedValues(task, store)
        self._index = QueryIndexWriter(self.values)
        self._apps: dict[str, AppState] = {}
        self._changed_apps: set[str] = set()

    def app(self, app: str) -> AppState:
        """The app's state, which the next commit will write."""
        if app not in self._apps:
            state, click_stats = self.values.fetch([app_key(app), click_stats_key(app)])
            self._apps[app] = APP_CODEC.read(state) or AppState(app, frozen=self._status.freezes_new_apps)
            self._learner.active[app] = self._apps[app].active
            stats = self._learner.click_stats[app] = CLICK_STATS_CODEC.read(click_stats) or AppStats()
            self._stored_counts[app] = stats.version()
        self._changed_apps.add(app)
        return self._apps[app]

    def fading(self, app: str) -> Fading:
        active = self.app(app).active
        return Fading(self._learner.click_stats[app].ranking_propensity(), self._half_life_ms, active)

    def every_app(self) -> Iterator[AppState]:
        """This scans the store, so it is for operators' commands only."""
        stored = {APP_CODEC.decode(raw).app for _, raw in self._store.scan(self._task, APP_PREFIX)}
        return map(self.app, sorted(stored | self._apps.keys()))

    def load(self, names: Collection[QueryName]) -> None:
        learner = self._learner
        for app in {app for app, _ in names}:
            self.app(app)
        missing = {name: name_key(*name) for name in names if name not in learner.queries and name not in self._keys}
        self._keys |= missing
        for name, raw in zip(missing, self.values.fetch([QUERY_PREFIX + key for key in missing.values()]), strict=True):
            if raw:
                learner.load(name, QUERY_CODEC.decode(raw))

    def take_out(self, app: str, key: str) -> Query:
        """A query as it was last committed or written. What memory holds of it is dropped."""
        self.drop(lambda name: name[0] == app and name_key(*name) == key)
        return QUERY_CODEC.read(*self.values.fetch([QUERY_PREFIX + key])) or Query()

    def drop(self, matches: Callable[[QueryName], bool]) -> None:
        """Drops queries from memory, and leaves the store as it is."""
        learner = self._learner
        for name in filter(matches, {*learner.queries, *self._keys}):
            learner.queries.pop(name, None)
            learner.models.pop(name, None)
            learner.changed.discard(name)
            self._keys.pop(name, None)

    def drop_app(self, app: str) -> None:
        self.drop(lambda name: name[0] == app)
        if app in self._apps:
            self._unload(app)
        self._changed_apps.discard(app)

    def delete(self, key: str) -> None:
        for prefix in (QUERY_PREFIX, GOALS_PREFIX, RATES_PREFIX):
            self.values.delete(prefix + key)
        self._index.put(key, None)

    def expired(self) -> set[str]:
        """The keys of the queries that have gone unused for too much of their app's traffic. It must follow `flush`."""
        keys: set[str] = set()
        for app in map(self._apps.__getitem__, self._changed_apps):
            if (oldest_ms := app.active.start_of_last(self._keep_ms)) > max(app.swept_ms, 0) + self._keep_ms // _SWEEPS:
                keys.update(self._index.unused_since(app_scope(app.app), oldest_ms))
                app.swept_ms = oldest_ms
        return keys

    def write(self, app: str, key: str, query: Query, rare_ms: int = RARE_QUERY_MS) -> None:
        """Writes a query's record, and the goals and rates that servers read. One that has neither goes by itself."""
        state = query.state
        if not (state or query.evidence or query.rates.has_come_again):
            self.values.write(QUERY_PREFIX + key, pack(query), rare_ms)
            return
        rates = pack(query.rates.with_tick(self.fading(app))) if query.rates.has_come_again else b""
        while True:
            learned = compress(pack(query))
            published = compress(pack(state.for_serving())) if state else b""
            if not state or len(learned) + len(published) <= _QUERY_BYTES or not state.shrink():
                break
        for prefix, value in ((QUERY_PREFIX, learned), (GOALS_PREFIX, published), (RATES_PREFIX, rates)):
            self.values.write(prefix + key, value)
        self._index.put(key, ListedQuery.of(query))
        if line := query.line():
            self.app(app).summary.lines[line.query] = line

    def flush(self, new_a_day: float) -> None:
        """`new_a_day` is the task's rate of new queries. The higher it is, the sooner rare queries go."""
        learner = self._learner
        rare_ms = min(self._keep_ms, RARE_QUERY_MS, round(_RARE_QUERIES * DAY / max(new_a_day, 1)))
        for name in learner.changed:
            if model := learner.models.get(name):
                model.snapshot()
            self.write(name[0], self._keys.get(name) or name_key(*name), learner.queries[name], rare_ms)

    def take_writes(self, clock_ms: int) -> list[Write]:
        for app in self._changed_apps:
            self._write_app(self._apps[app], clock_ms)
        self._index.flush()
        self._free_memory()
        return self.values.take_writes()

    def _write_app(self, state: AppState, clock_ms: int) -> None:
        lost = {one.query: one.lost for one in state.failing(state.outcomes, state.seen_ms)}
        # The clock may be another app's, so it is not let run far ahead of this one's own events.
        state.summary.trim(min(clock_ms, state.seen_ms + DAY), state.active.start_of_last(self._keep_ms), lost)
        self.values.write(app_key(state.app), pack(state))
        click_stats = self._learner.click_stats[state.app]
        if (counts := click_stats.version()) != self._stored_counts[state.app]:
            self._stored_counts[state.app] = counts
            self.values.write(click_stats_key(state.app), pack(click_stats))

    def _free_memory(self) -> None:
        learner = self._learner
        for held in (learner.changed, self._keys, self._changed_apps):
            held.clear()
        while len(learner.models) > _IN_MEMORY:
            learner.models.popitem(last=False)
        learner.queries = {name: learner.queries[name] for name in learner.models}
        if len(self._apps) > _IN_MEMORY:
            for app in self._apps.keys() - {app for app, _ in learner.models}:
                self._unload(app)

    def _unload(self, app: str) -> None:
        del self._apps[app], self._learner.click_stats[app], self._learner.active[app], self._stored_counts[app]
