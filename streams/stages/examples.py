"""The ranker's part of the queries stage: the features of a query's impressions."""

from typing import Final

import numpy as np

from models.events import NO_TEXT, Text
from models.goals.learner import GoalLearner
from models.goals.query import Arrival
from models.impressions import ClosedImpression, RankerUse
from models.ranking.encoders.base import EncoderInput
from models.ranking.examples import Example, example
from models.ranking.features import FEATURES, Described, Listing, Situation, considered, engine_ranks, merged_fields
from models.ranking.rates import QueryRates, RateTable
from models.ranking.semantic import SemanticInputs, all_features
from models.sessions.counters import Counters
from streams.encoders.library import Encoders
from streams.settings import PipelineSettings
from streams.stages.encodings import read_prepared, wanted_encodings
from streams.stages.query_cache import QueryCache
from streams.stages.texts import TextReader
from streams.state.schema import buyer_key
from streams.state.store import Reader

_NO_TEXT: Final = Text()
_UNTRIED: Final = FEATURES["engine_rank_if_untried"].start


class ExampleMaker:
    def __init__(
        self, cache: QueryCache, learner: GoalLearner, store: Reader, settings: PipelineSettings, texts: TextReader
    ) -> None:
        self._cache = cache
        self._learner = learner
        self._store = store
        self._settings = settings
        self._texts = texts

    def take(self, closed: ClosedImpression, rates: QueryRates, arrival: Arrival) -> Example | None:
        """Counts a clicked impression, and makes its example if it has been chosen as one."""
        results = closed.impression.results
        if not rates.admits(results, closed.clicks, arrival.paced_ms):
            return None
        fading = self._cache.fading(closed.app)
        made = None
        # `check` learns no weights, and needs an example only to credit a later conversion to it.
        may_convert = closed.user or closed.is_followed
        # The features come first, or the query's rates would give the answer away.
        if closed.ranker_use is RankerUse.EXAMPLE and (may_convert or not self._learner.only_counts):
            if rates.has_come_again:
                rates.end_tick(fading)
            situation, described = self.describe(closed)
            # In the engine's own order, what a position is worth cannot be told from how good its results are.
            ranks = situation.listing.engine_ranks
            if ranks != sorted(ranks) and (lift := described.columns.get("query_click_rate")) is not None:
                appeal = np.exp(lift + _UNTRIED * described.columns["engine_rank_if_untried"])
                self._learner.click_stats[closed.app].examination.learn(appeal, closed.clicked_positions())
            made = example(closed, situation, described, fading.propensity, arrival.time_ms)
            if may_convert:
                made.buyer = buyer_key("session", closed.session)
                made.user = closed.user and buyer_key("user", closed.user)
        rates.add(results, closed.clicks, arrival.time_ms, fading)
        return made

    def describe(self, closed: ClosedImpression) -> tuple[Situation, Described]:
        """An impression as a request for it would have been seen, in the order shown."""
        app = closed.app
        shown = closed.impression
        self._cache.load([closed.query_name()])
        query = self._learner.queries.get(closed.query_name())
        earlier = (name for past in closed.history for name in considered(past))
        items = self._texts.items(app, list({*shown.results, *earlier}))
        own = self._texts.texts(app, shown, [n for n, text in enumerate(shown.texts) if text != NO_TEXT])
        texts = [own.get(n) or items.get(name) or _NO_TEXT for n, name in enumerate(shown.results)]
        listing = Listing(
            shown.results,
            engine_ranks(shown),
            lambda: [shown.domain(n, items.get(name, _NO_TEXT).domain) for n, name in enumerate(shown.results)],
            [text.title for text in texts],
            shown.scores,
            merged_fields(shown.results, shown.fields, items),
        )
        situation = Situation(shown.query, listing, shown.filters, closed.history, closed.counters or Counters(), items)
        # Learning must see only what a server can.
        if query and query.rates.has_come_again:
            situation.rates = RateTable(query.rates.with_tick(self._cache.fading(app)))
        if query and query.state and (closed.history or closed.user or len(closed.clicks) > 1):
            situation.goals = query.state.for_serving(with_moves=False)
        semantics = self._semantic_inputs(closed, texts) if self._settings.ranking.encoder else None
        return situation, all_features(situation, semantics)

    def _semantic_inputs(self, closed: ClosedImpression, texts: list[Text]) -> SemanticInputs:
        ranking = self._settings.ranking
        shown = closed.impression
        encoders = Encoders(ranking.encoder).current(closed.app, self._store)
        results = [EncoderInput.of(name, t.title, t.snippet) for name, t in zip(shown.results, texts, strict=True)]
        ready = read_prepared(self._store, wanted_encodings(closed.app, encoders, shown.query, results), shown.time_ms)
        return SemanticInputs(encoders, results, closed.encodings or {}, ready, ranking.unseen_text == "encode")
