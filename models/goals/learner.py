"""Learns many queries' goals, from impressions as they close."""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Final

from models.goals.app import AppStats
from models.goals.query import AppWide, Arrival, QueryModel, QueryState, RareQuery
from models.goals.results import TextLookup
from models.goals.settings import GoalSettings
from models.impressions import ClosedImpression
from models.options import DAY
from models.ranking.encoders.base import Encoder
from models.spans import ALWAYS, Spans

QueryName = tuple[str, str]
"""An app and a query."""
RARE_QUERY_MS: Final = 14 * DAY
"""A query that one person has clicked on waits this long for a second."""


class GoalLearner:
    """Holds the queries that are in memory, least recently used first."""

    def __init__(
        self,
        settings: GoalSettings,
        retention_ms: int,
        counts: Counter[str] | None = None,
        encoder_of: Callable[[str], Encoder | None] = lambda _: None,
        run_length: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self._settings = settings
        self._encoder_of = encoder_of
        self._run_length = run_length
        self._retention_ms = retention_ms
        self._counts = Counter[str]() if counts is None else counts
        self.models: OrderedDict[QueryName, QueryModel] = OrderedDict()
        self.rare: dict[QueryName, RareQuery] = {}
        self.click_stats: defaultdict[str, AppStats] = defaultdict(AppStats)
        self.active: dict[str, Spans] = {}
        """When each app has had traffic, if that is not always."""
        self.changed: set[QueryName] = set()
        self.only_counts = False
        """For `check`, which needs to know what each query would learn from, and not its goals."""

    def load(self, name: QueryName, stored: RareQuery | QueryState) -> None:
        if isinstance(stored, RareQuery):
            self.rare[name] = stored
        else:
            self.models[name] = QueryModel(self._settings, self._app(name[0]), stored)

    def learn(self, closed: ClosedImpression, arrival: Arrival, look_up: TextLookup) -> QueryModel | None:
        """Takes a trainable impression. Returns its query's model if the published goals have changed."""
        name = closed.app, closed.impression.query
        time_ms = arrival.time_ms
        model = self._model(name, closed, time_ms, look_up)
        if model is None:
            return None
        self.changed.add(name)
        self.models.move_to_end(name)
        if not model.admits(closed, arrival.paced_ms):
            self._counts["capped_pages"] += 1
            return None
        if self.only_counts:
            model.state.learned += bool(closed.clicks)
            model.state.last_ms = max(model.state.last_ms, time_ms)
            return None
        return model if model.learn(closed, arrival, look_up) else None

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

    def _model(self, name: QueryName, closed: ClosedImpression, time_ms: int, look_up: TextLookup) -> QueryModel | None:
        # A store drops expired state in its own time. What is learned must not depend on when.
        elapsed_ms = self.active.get(closed.app, ALWAYS).elapsed_ms
        model = self.models.get(name)
        if model and elapsed_ms(model.state.last_ms, time_ms) < self._retention_ms:
            return model
        if not closed.clicks:
            return None
        self.models.pop(name, None)
        rare = self.rare.get(name)
        if rare is None or elapsed_ms(rare.last_ms, time_ms) >= min(self._retention_ms, RARE_QUERY_MS):
            self.rare[name] = RareQuery.of(closed, time_ms)
        elif rare.is_shared_with(closed):
            self.models[name] = QueryModel.start(self._settings, self._app(closed.app), rare, closed, look_up)
            del self.rare[name]
            return self.models[name]
        elif not rare.add(closed, time_ms):
            self._counts["capped_pages"] += 1
        self.changed.add(name)
        return None
