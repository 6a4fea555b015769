"""How scores are applied: the holdout, the limit on moves, and boosts for engines that re-rank by themselves."""

import math
from collections.abc import Mapping, Sequence
from typing import Final

from models.keys import fingerprint
from models.ranking.features import COLUMN, click_score
from models.records import Boosts, Count

# An engine's score is assumed to fall as rank^−0.2, which turns a move in rank into a factor.
_SCORE_DECAY: Final = 0.2
# Engines' scores differ, so a boost is kept modest. One too small to matter is left out of the signal.
_MAX_LOG_FACTOR: Final = math.log(2)
_MIN_LOG_FACTOR: Final = 0.02


def held_out(app: str, session: str, share: float) -> bool:
    """Whether a session keeps the engine's order. Raising the share keeps the sessions that were already held out."""
    return share > 0 and fingerprint("holdout", app, session) / 2**64 < share


def limited_order(scores: Sequence[float], max_move: int, fixed: Mapping[int, int] | None = None) -> list[int]:
    """Indexes by falling score, but none further than `max_move` from its place. `fixed` maps places to indexes."""
    if not fixed:
        return _limited_without_pins(scores, max_move)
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
            if scores[waiting[ahead]] > scores[waiting[best]]:
                best = ahead
        order[place] = waiting.pop(best)
    return [order[place] for place in range(len(scores))]


def _limited_without_pins(scores: Sequence[float], max_move: int) -> list[int]:
    """A faster path. With no place fixed, only the first waiting result can be at its limit."""
    if max_move >= len(scores) - 1:
        return sorted(range(len(scores)), key=lambda index: -scores[index])
    order = []
    waiting = list(range(len(scores)))
    for place in range(len(scores)):
        best = waiting[0] if place - waiting[0] >= max_move else max(waiting[: max_move + 1], key=scores.__getitem__)
        waiting.remove(best)
        order.append(best)
    return order


class _Factors(dict[Count, float]):
    """Caches the factor for each count of clicks, since the same few counts recur. 0 stands for no boost."""

    def __init__(self, weights: Sequence[float], of_domain: bool) -> None:
        self._weights = weights
        self._of_domain = of_domain

    def of(self, counts: dict[str, Count]) -> dict[str, float]:
        factors = {}
        for name, count in counts.items():
            if factor := self[count]:
                factors[name] = factor
        return factors

    def __missing__(self, count: Count) -> float:
        score = click_score(self._weights, count.sat, count.unsat, self._of_domain)
        log = _SCORE_DECAY * score / self._weights[COLUMN["engine_rank"]]
        self[count] = (
            0.0 if abs(log) < _MIN_LOG_FACTOR else round(math.exp(max(-_MAX_LOG_FACTOR, min(log, _MAX_LOG_FACTOR))), 2)
        )
        return self[count]


class Booster:
    """Expresses the weights of a session's URL and domain clicks as factors on the engine's scores."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._urls = _Factors(weights, of_domain=False)
        self._domains = _Factors(weights, of_domain=True)

    def boosts(self, urls: dict[str, Count], domains: dict[str, Count]) -> Boosts:
        """Factors from 0.5 to 2. Those of about 1 are left out."""
        return Boosts(self._urls.of(urls), self._domains.of(domains))
