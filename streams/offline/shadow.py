"""Ranks each of a log's impressions as /v1/rerank would have, just before it was shown."""

from collections import Counter
from collections.abc import Callable
from typing import Final

from models.impressions import ClosedImpression
from models.measures.reranking import Search
from models.ranking.features import FEATURES, app_features
from models.ranking.ordering import bounces
from streams.embedded import Pipeline

# With fewer examples than this before it, a list's order says nothing of what can be learned.
_FEW_EXAMPLES: Final = 10


class Shadow:
    """It takes impressions from the sessions stage, so it works for every format."""

    def __init__(self, pipeline: Pipeline, on_ranked: Callable[[Search, list[int]], None]) -> None:
        """`on_ranked` gets each list with our order of it. A UBI list comes again whenever it is revised."""
        self._pipeline = pipeline
        self._on_ranked = on_ranked
        self._counts = Counter[str]()
        pipeline.watch_searches(self._rank)

    def why_nothing_learned(self, counts: Counter[str]) -> str | None:
        """The cause, if no list was ranked with the help of earlier clicks. `counts` are the replay's."""
        if self._counts["informed"]:
            return None
        if not self._counts["lists"]:
            return "the log has no result lists, or only ones that the user sorted"
        if not counts["feedback_sessions"]:
            return "no click joined a result list: `goalstream check` says why"
        rankers = self._pipeline.ranker.stage
        if sum(rankers.ranker(app).view.examples for app in self._pipeline.sessions.stage.status.apps) < _FEW_EXAMPLES:
            return f"fewer than {_FEW_EXAMPLES} unsorted lists have both a satisfied click and a result without one"
        return (
            "its lists were all shown before its sessions had closed, and only closed ones are learned from. Give a "
            "log that spans well over --session-timeout, with its events' real times"
        )

    def _rank(self, closed: ClosedImpression) -> None:
        shown = closed.impression
        if not shown.results or shown.is_sorted():
            self._on_ranked(Search(closed, {}, {}), list(range(len(shown.results))))
            return
        ranker = self._pipeline.ranker.stage.ranker(closed.app)
        situation, (columns, keys, lookups) = self._pipeline.queries.stage.examples.describe(closed)
        search = Search(closed, columns | app_features(keys, lookups, ranker.rates), bounces(situation))
        self._counts["lists"] += 1
        self._counts["informed"] += ranker.view.examples >= _FEW_EXAMPLES
        max_move = self._pipeline.settings.ranking.max_move
        self._on_ranked(search, search.order(ranker.view.serving_weights(FEATURES), max_move))
