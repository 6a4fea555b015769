"""Holds many queries' records, admits impressions to them, and learns their goals."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Final

from msgspec import Struct, field

from models.apps import QueryLine
from models.events import NO_TIME, Text
from models.failing import Demand, Evidence
from models.goals.app import AppStats
from models.goals.query import AppWide, Arrival, QueryModel, QueryState, RareQuery
from models.goals.results import TextLookup
from models.goals.settings import GoalSettings
from models.impressions import ClosedImpression, has_clicked_for
from models.options import DAY
from models.quota import Quota
from models.ranking.encoders.base import Encoder
from models.ranking.rates import QueryRates
from models.spans import ALWAYS, Spans

QueryName = tuple[str, str]
"""An app and a `rates_name`, which is the query if there is one."""
RARE_QUERY_MS: Final = 14 * DAY
"""A query that one person has clicked on waits this long for a second."""


class Query(Struct, tag=2, array_like=True):
    """All that is stored of a query, or of a browse page, which has rates and no goals."""

    goals: RareQuery | QueryState | None = None
    rates: QueryRates = field(default_factory=QueryRates)
    quota: Quota = field(default_factory=Quota)
    unclicked: Quota | None = None
    """Impressions without a click lower a goal's click rates, so they have a quota too."""
    last_ms: int = NO_TIME
    demand: Demand | None = None

    @property
    def state(self) -> QueryState | None:
        return self.goals if isinstance(self.goals, QueryState) else None

    @property
    def evidence(self) -> Evidence | None:
        return self.demand.evidence if self.demand else None

    def line(self) -> QueryLine | None:
        """For an overview, if its text is kept."""
        line = self.state.line() if self.state else None
        if self.demand and self.evidence:
            line = line or QueryLine(self.evidence.query, 0, [], 0, self.last_ms, self.last_ms)
            line.outcomes = self.demand.outcomes
        return line


class GoalLearner:
    """Holds the queries that are in memory, and the models of those that have one, least recently used first."""

    def __init__(
        self,
        settings: GoalSettings,
        retention_ms: int,
        encoder_of: Callable[[str], Encoder | None] = lambda _: None,
        run_length: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self._settings = settings
        self._encoder_of = encoder_of
        self._run_length = run_length
        self._retention_ms = retention_ms
        self.queries: dict[QueryName, Query] = {}
        self.models: OrderedDict[QueryName, QueryModel] = OrderedDict()
        self.click_stats: defaultdict[str, AppStats] = defaultdict(AppStats)
        self.active: dict[str, Spans] = {}
        """When each app has had traffic, if that is not always."""
        self.changed: set[QueryName] = set()
        self.only_counts = False
        """For `check`, which needs to know what each query would learn from, and not its goals."""

    def load(self, name: QueryName, query: Query) -> None:
        self.queries[name] = query
        if state := query.state:
            self.models[name] = QueryModel(self._settings, self._app(name[0]), state)

    def admit(self, name: QueryName, closed: ClosedImpression, arrival: Arrival) -> Query | None:
        """The query's record, if the impression may teach its goals, its rates and the ranker."""
        query = self._query(name)
        quota = query.quota
        if not closed.clicks:
            quota = query.unclicked = query.unclicked or Quota()
        self.changed.add(name)
        query.last_ms = max(query.last_ms, arrival.time_ms)
        if quota.admits((closed.session, closed.user, closed.client), arrival.paced_ms):
            return query
        if closed.clicks and query.goals and closed.is_trainable():
            query.goals.sessions += 1
        return None

    def learn(self, closed: ClosedImpression, arrival: Arrival, look_up: TextLookup) -> QueryModel | None:
        """Takes a trainable impression. Returns its query's model if the published goals have changed."""
        name = closed.app, closed.impression.query
        query = self._query(name)
        model = self._model(name, query, closed, arrival.time_ms, _no_text if self.only_counts else look_up)
        if model is None:
            return None
        self.models.move_to_end(name)
        if self.only_counts:
            model.state.sessions += bool(closed.clicks)
            model.state.learned += bool(closed.clicks)
            model.state.last_ms = max(model.state.last_ms, arrival.time_ms)
            return None
        return model if model.learn(closed, arrival, look_up, _is_repeat(query, closed, arrival.paced_ms)) else None

    def finish(self) -> Iterator[QueryModel]:
        """A log has ended: brings every query up to date, and yields those whose published goals have changed."""
        for name, model in () if self.only_counts else sorted(self.models.items()):
            self.changed.add(name)
            if model.check(final=True):
                yield model

    def _app(self, app: str) -> AppWide:
        return AppWide(
            self.click_stats[app], lambda: self._encoder_of(app), self._run_length, self.active.get(app, ALWAYS)
        )

    def _query(self, name: QueryName) -> Query:
        return self.queries.get(name) or self.queries.setdefault(name, Query())

    def _model(
        self, name: QueryName, query: Query, closed: ClosedImpression, time_ms: int, look_up: TextLookup
    ) -> QueryModel | None:
        goals = query.goals
        keep_ms = min(self._retention_ms, RARE_QUERY_MS) if type(goals) is RareQuery else self._retention_ms
        # A store drops expired state in its own time. What is learned must not depend on when.
        if goals and time_ms - goals.last_ms >= keep_ms:
            goals = goals if self.active.get(closed.app, ALWAYS).elapsed_ms(goals.last_ms, time_ms) < keep_ms else None
        if isinstance(goals, QueryState):
            return self.models[name]
        if not closed.clicks:
            return None
        if goals is None:
            self.models.pop(name, None)
            query.goals = RareQuery.of(closed, time_ms)
        elif goals.is_shared_with(closed):
            self.models[name] = QueryModel.start(self._settings, self._app(closed.app), goals, closed, look_up)
            query.goals = self.models[name].state
        else:
            goals.add(closed, time_ms)
        return self.models.get(name)


def _no_text(positions: Sequence[int]) -> dict[int, Text]:
    return {}


def _is_repeat(query: Query, closed: ClosedImpression, paced_ms: int) -> bool:
    """One person's impressions all have the same goal, and drift tests must not take them for a crowd's."""
    if closed.history and has_clicked_for(closed.impression.query, closed.history):
        return True
    who = closed.session, closed.user, closed.client
    return bool(closed.user or closed.client) and query.quota.is_returning(who, paced_ms)
