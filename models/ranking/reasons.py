"""Says in words why a result has moved."""

from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np

from models.ranking.features import Columns
from models.ranking.fields import PREFIX, RATE

_REASONS: Final = 3
# A feature that has less than this part of the largest effect is not worth a line.
_LEAST_PART: Final = 0.25
_MEANINGS: Final = {
    "engine_rank": "place in the engine's order",
    "engine_rank_if_untried": "place in the engine's order, with few clicks to go by",
    "engine_score": "score from the engine",
    "displacement": "place on the page",
    "exploration": "need to be tried",
    "clickcount_url_total": "number of clicks in this session",
    "clickcount_url_sat": "number of satisfied clicks in this session",
    "clickcount_url_unsat": "number of bounces in this session",
    "repeated_unsat": "number of repeated bounces in this session",
    "sat_click_urls": "place in the engine's order, given the results that satisfied",
    "unsat_click_urls": "place in the engine's order, given the results that were bounced off",
    "sat_click_count": "place in the engine's order, given the satisfied clicks",
    "unsat_click_count": "place in the engine's order, given the bounces",
    "domain_click_total": "number of this session's clicks on its domain",
    "domain_click_sat": "number of this session's satisfied clicks on its domain",
    "domain_click_unsat": "number of this session's bounces off its domain",
    "shown_before": "number of showings in this session",
    "passed_over": "number of showings without a click in this session",
    "skipped_before": "number of times skipped for a lower result",
    "on_last_page": "presence on the last page",
    "query_sat_rate": "rate of satisfied clicks for this query",
    "query_click_rate": "click rate for this query",
    "app_sat_rate": "rate of satisfied clicks over all queries",
    "app_exposure": "number of showings over all queries",
    "similar_queries": "share of similar queries' clicks",
    "similar_queries_if_rare": "share of similar queries' clicks, for a rare query",
    "query_conversions": "number of conversions for this query",
    "app_conversion_rate": "conversion rate over all queries",
    "query_in_title": "share of the query's words in its title",
    "session_goal": "fit with this session's goal",
    "goal_bounces": "number of this session's bounces off its goal",
    "user_result": "number of this user's earlier satisfied clicks",
    "user_goal": "fit with this user's earlier goals",
    "bounce_limit": "standing after this session's bounces",
    "new_by_name": "claim as a new result that the query names",
    "cover_goals": "claim as the best result of a large goal",
}


def meaning(feature: str) -> str:
    """What a feature measures, as a noun that can be higher or lower."""
    name = feature.removeprefix(PREFIX)
    if name == feature:
        return _MEANINGS.get(feature) or f"similarity by {feature}"
    if name.endswith(".liking"):
        return f"fit with this session's taste in {name.removesuffix('.liking')}"
    return f"rate of satisfied clicks for its {name.removesuffix(RATE)}" if name.endswith(RATE) else name


def reasons(columns: Columns, weights: Mapping[str, float], order: Sequence[int]) -> list[list[str]]:
    """For each row of the engine's order, what most set it apart from the results that it changed places with."""
    names = [name for name in columns if name != "engine_rank"]
    values = np.array([columns[name] for name in names]).reshape(len(names), len(order))
    factors = np.array([weights.get(name, 0.0) for name in names])
    places = np.argsort(order)
    rows = np.arange(len(order))
    found = []
    for row, rise in enumerate(np.sign(rows - places).tolist()):
        crossed = (rise * (row - rows) > 0) & (rise * (places - places[row]) > 0)
        gaps = (values[:, [row]] - values[:, crossed]).sum(1)
        effects = rise * gaps * factors
        strongest = np.argsort(-effects)[:_REASONS]
        told = strongest[effects[strongest] > _LEAST_PART * effects.max(initial=0)].tolist()
        found.append([f"{'higher' if gaps[n] > 0 else 'lower'} {meaning(names[n])}" for n in told])
    return found
