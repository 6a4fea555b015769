"""The features that come from what the ranker stage keeps: the app's table of rates, and its users' records."""

from collections.abc import Sequence
from typing import Final

import numpy as np

from models.keys import name_hash
from models.ranking.features import Columns, Lookups
from models.ranking.fields import PREFIX, RATE, Strings
from models.ranking.rates import CONVERSIONS, SATISFIED, Keys, RateTable, hashes, paired

# These were tuned on the first halves of the Best Buy, RankLens and Yandex logs. A prior is in clicks.
_APP_PRIOR: Final = 0.4
_VALUE_PRIOR: Final = 2.0
_SMALL_SHARE: Final = 0.02
_RARE_CLICKS: Final = 8
# A query with fewer satisfied clicks would not win back what exploring costs. It was tuned on simulated users.
_EXPLORING_CLICKS: Final = 25


def app_features(keys: Keys, lookups: Lookups, table: RateTable) -> Columns:
    """The features that come from the app's table."""
    if not table:
        return {}
    counts = table.get(keys)
    columns = {
        "app_sat_rate": table.lift(counts, SATISFIED, _APP_PRIOR),
        "app_exposure": np.log1p(counts[:, -1]) / 2,
    }
    if table.total()[CONVERSIONS]:
        columns["app_conversion_rate"] = table.lift(counts, CONVERSIONS, _APP_PRIOR)
        columns["query_conversions"] = np.log1p(table.get(paired(lookups.query, keys))[:, CONVERSIONS])
    if lookups.grams:
        columns |= _similar_queries(table, keys, lookups)
    for name, strings in lookups.strings.items():
        lifts = table.lift(table.get(string_keys(name, strings)), SATISFIED, _VALUE_PRIOR)
        sums, counts = strings.sums(lifts, len(keys))
        columns[PREFIX + name + RATE] = sums / counts
    return columns


def user_features(keys: Keys, goals: Sequence[int], liked: Sequence[int]) -> Columns:
    """`liked` has the key of each result that satisfied the user in an earlier session."""
    if not (liked and (times := (keys[:, None] == np.array(liked, np.uint64)).sum(1)).any()):
        return {}
    columns = {"user_result": np.log1p(times)}
    if len(goals):
        numbers = np.array(goals[: len(keys)]) + 1
        columns["user_goal"] = np.log1p(np.bincount(numbers, times)[numbers] * (numbers > 0))
    return columns


def with_exploration(of_app: Columns, keys: Keys, rates: RateTable) -> Columns:
    """Adds how unsure each result's click rate is, if the query has the traffic to find out."""
    if rates.total()[SATISFIED] < _EXPLORING_CLICKS:
        return of_app
    expected = rates.expected(rates.get(keys), SATISFIED)
    doubt = 1 / (1 + expected)
    columns = of_app | {"exploration": np.sqrt(doubt)}
    # These grow only by being shown, so an untried result is lent the usual value, or it might never be.
    for name in of_app.keys() & {"app_exposure", "similar_queries"}:
        columns[name] = of_app[name] + doubt * (of_app[name] @ expected / (expected.sum() or 1) - of_app[name]).clip(0)
    return columns


def string_keys(name: str, strings: Strings) -> Keys:
    """Those of a field's distinct strings in the app's table."""
    return paired(name_hash(f"\t{name}"), hashes(strings.distinct))


def _similar_queries(table: RateTable, keys: Keys, lookups: Lookups) -> Columns:
    """Each result's share of the satisfied clicks of queries that have a run of letters in common with this one."""
    clicks = table.within(lookups.grams, keys, SATISFIED)
    if not (listed := clicks[:, 1:]).any():
        return {}
    of_all = 1 / (clicks[:, 0] + 1) @ listed / len(clicks)
    of_listed = 1 / (listed.sum(1) + 1) @ listed / len(clicks)
    return {
        "similar_queries": np.log1p(of_all / _SMALL_SHARE) / 3,
        "similar_queries_if_rare": np.sqrt(of_listed) / (1 + lookups.query_clicks / _RARE_CLICKS),
    }
