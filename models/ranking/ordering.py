"""From features and weights to an order: bounces, covering goals, the limit on moves, and boosts for engines."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np

from models.arrays import Floats
from models.goals.view import GoalView
from models.ranking.features import (
    DOMAIN_COUNTS,
    URL_COUNTS,
    Columns,
    Situation,
    domain_features,
    is_of_session,
    url_features,
)
from models.records import Boosts, Count

# An engine's score is assumed to fall as rank^−0.2, which turns a move in rank into a factor.
_SCORE_DECAY: Final = 0.2
# Engines' scores differ, so a boost is kept modest. One too small to matter is left out of the signal.
_MAX_LOG_FACTOR: Final = math.log(2)
_MIN_LOG_FACTOR: Final = 0.02
# A weight near 0 for the engine's rank would turn every click into the largest boost.
_MIN_RANK_WEIGHT: Final = 0.5
# A goal with this share of a query's users is given a place by `cover_goals`.
_LARGE_GOAL: Final = 0.1
_NUDGE: Final = 1e-6
# A result with less `app_exposure` than this has been examined fewer than about twenty times.
_TRIED_EXPOSURE: Final = 1.5


class Bounce(NamedTuple):
    """A result that a session has left unsatisfied more often than satisfied."""

    times: int
    """Its unsatisfied clicks. They count as one if it has satisfied the session at all."""
    place: int
    """Where it stood at its latest bounce, if that was for this query, and otherwise 0."""


def weighted(columns: Columns, weights: Mapping[str, float]) -> Floats:
    return np.asarray([weights.get(name, 0.0) for name in columns] @ np.array(list(columns.values()))).round(9)


def with_new_names(scores: Floats, columns: Columns) -> Floats:
    """A new result that the query names, as it names no tried one, is not passed by results that have a past."""
    if "query_in_title" not in columns or "app_exposure" not in columns:
        return scores
    is_named = columns["query_in_title"] == 1
    is_tried = columns["app_exposure"] >= _TRIED_EXPOSURE
    if np.count_nonzero(is_named & is_tried) or not (np.count_nonzero(is_named) and np.count_nonzero(is_tried)):
        return scores
    places = np.argsort(np.argsort(-columns["engine_rank"], kind="stable"))
    return np.maximum(scores, np.where(is_named, np.sort(scores)[::-1][places] + _NUDGE, -np.inf))


def bounces(situation: Situation) -> dict[int, Bounce]:
    """By row."""
    urls = situation.counters.urls
    times = {name: 1 if count.sat else count.unsat for name, count in urls.items() if count.unsat > count.sat}
    if not times:
        return {}
    places: dict[str, int] = {}
    for past in situation.history:
        shown = past.impression
        if (shown.query, shown.filters) == (situation.query, situation.filters):
            places |= {shown.results[click.position]: shown.offset + click.position for click in past.clicks}
    offset = min(situation.listing.engine_ranks) - 1
    row_of = situation.listing.row_of
    return {row_of[name]: Bounce(times[name], max(places.get(name, 0) - offset, 0)) for name in times if name in row_of}


def scores_for(columns: Columns, weights: Mapping[str, float], bounced: Mapping[int, Bounce]) -> list[float]:
    """The weighted sums, with those of bounced results lowered as far as common sense asks.

    Such a result stands no higher than it would for a new session, and a place lower for every second bounce. Nor does
    it stand higher than where it was bounced off. This holds whatever the weights are.
    """
    scores: list[float] = with_new_names(weighted(columns, weights), columns).tolist()
    # The weights are the engine's alone while the guard trusts nothing else.
    if not bounced or len(weights) == 1:
        return scores
    fresh = weighted({name: column for name, column in columns.items() if not is_of_session(name)}, weights)
    fresh_places = np.argsort(np.argsort(-with_new_names(fresh, columns), kind="stable")).tolist()
    highest = {row: max(fresh_places[row] + one.times // 2, one.place) for row, one in bounced.items()}
    order = _by_score(scores, highest)
    ceiling = math.inf
    for row in order[: max(map(order.index, highest)) + 1]:
        if row in highest:
            scores[row] = min(scores[row], ceiling - _NUDGE)
        ceiling = scores[row]
    return scores


def _by_score(scores: Sequence[float], highest: Mapping[int, int]) -> list[int]:
    """Rows by falling score, except that some wait until the highest place that they may have."""
    rows = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    if not highest:
        return rows
    order: list[int] = []
    waiting: list[int] = []
    for row in rows:
        (waiting if highest.get(row, 0) > len(order) else order).append(row)
        while waiting and (due := [one for one in waiting if highest[one] <= len(order)]):
            waiting.remove(due[0])
            order.append(due[0])
    return order + sorted(waiting, key=highest.__getitem__)


def covering(scores: list[float], situation: Situation, places: int) -> list[float]:
    """Raises the best result of each large goal into the first places, unless the session has shown its goal."""
    goals = (situation.goals or GoalView("", "")).goals
    clicked = situation.counters.urls
    if any(clicked[name].sat for goal in goals for name in clicked.keys() & goal.results):
        return scores
    row_of = {name: row for row, name in enumerate(situation.listing.results) if name not in clicked}
    best: list[int] = []
    for goal in sorted(goals, key=lambda goal: -goal.share):
        rows = [row_of[name] for name in goal.results if name in row_of and row_of[name] not in best]
        if rows and goal.share >= _LARGE_GOAL and len(best) < places:
            best.append(min(rows, key=lambda row: (-scores[row], row)))
    others = sorted((score for row, score in enumerate(scores) if row not in best), reverse=True)
    if len(others) <= places - len(best):
        return scores
    covered = scores.copy()
    floor = others[places - len(best)]
    for row in sorted(best, key=lambda row: (scores[row], -row)):
        covered[row] = floor = max(scores[row], floor + _NUDGE)
    return covered


def engine_order(engine_ranks: Sequence[int]) -> list[int]:
    """The positions of a list as it was shown, in the order that the engine gave them."""
    return sorted(range(len(engine_ranks)), key=engine_ranks.__getitem__)


def from_engine_order(
    scores: Sequence[float], engine_ranks: Sequence[int], max_move: int, held: Collection[int] = ()
) -> list[int]:
    """As `limited_order`, for a list that may have been shown in another order than the engine's."""
    engine = engine_order(engine_ranks)
    order = limited_order([scores[row] for row in engine], max_move, {}, set(map(engine.index, held)))
    return [engine[place] for place in order]


def limited_order(
    scores: Sequence[float], max_move: int, fixed: Mapping[int, int] | None = None, held: Collection[int] = ()
) -> list[int]:
    """Indexes by falling score, but none further than `max_move` from its place, and none of `held` above it.

    `fixed` maps places to indexes.
    """
    if not fixed:
        return _limited_without_pins(scores, max_move, held)
    taken = set(fixed.values())
    waiting = [index for index in range(len(scores)) if index not in taken]
    places = [place for place in range(len(scores)) if place not in fixed]
    order = dict(fixed)
    for step, place in enumerate(places):
        best = 0
        for ahead in range(1, len(waiting)):
            # Taking this one now puts all before it one place later.
            if waiting[ahead] - place > max_move or places[step + ahead] - waiting[ahead - 1] > max_move:
                break
            if scores[waiting[ahead]] > scores[waiting[best]] and not (
                waiting[ahead] in held and waiting[ahead] > place
            ):
                best = ahead
        order[place] = waiting.pop(best)
    return [order[place] for place in range(len(scores))]


def _limited_without_pins(scores: Sequence[float], max_move: int, held: Collection[int]) -> list[int]:
    """A faster path. With no place fixed, only the first waiting result can be at its limit."""
    if max_move >= len(scores) - 1:
        return _by_score(scores, dict(zip(held, held, strict=True)))
    order = []
    waiting = list(range(len(scores)))
    for place in range(len(scores)):
        free = [index for index in waiting[: max_move + 1] if index <= place or index not in held]
        best = waiting[0] if place - waiting[0] >= max_move else max(free, key=scores.__getitem__)
        waiting.remove(best)
        order.append(best)
    return order


class _Factors(dict[Count, float]):
    """Caches the factor for each count of clicks, since the same few counts recur. 0 stands for no boost."""

    def __init__(self, weights: Mapping[str, float], of_domain: bool) -> None:
        self._weights = [weights.get(name, 0.0) for name in (DOMAIN_COUNTS if of_domain else URL_COUNTS)]
        self._features = domain_features if of_domain else url_features
        self._rank_weight = max(weights["engine_rank"], _MIN_RANK_WEIGHT)

    def of(self, counts: dict[str, Count]) -> dict[str, float]:
        factors = {}
        for name, count in counts.items():
            if factor := self[count]:
                factors[name] = factor
        return factors

    def __missing__(self, count: Count) -> float:
        log = _SCORE_DECAY * float(np.dot(self._weights, self._features(count.sat, count.unsat))) / self._rank_weight
        self[count] = (
            0.0 if abs(log) < _MIN_LOG_FACTOR else round(math.exp(max(-_MAX_LOG_FACTOR, min(log, _MAX_LOG_FACTOR))), 2)
        )
        return self[count]


class Booster:
    """Expresses the weights of a session's URL and domain clicks as factors on the engine's scores."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._urls = _Factors(weights, of_domain=False)
        self._domains = _Factors(weights, of_domain=True)

    def boosts(self, urls: dict[str, Count], domains: dict[str, Count]) -> Boosts:
        """Factors from 0.5 to 2. Those of about 1 are left out."""
        return Boosts(self._urls.of(urls), self._domains.of(domains))
