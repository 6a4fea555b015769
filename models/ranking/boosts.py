"""The session's own part of the ranking, as factors for engines that apply it themselves."""

import math
from collections.abc import Sequence
from typing import Final

from models.ranking.features import COLUMN, click_score
from models.records import Boosts, Count

# An engine's score is taken to fall as rank^−0.2, which turns a move in rank into a factor.
_SCORE_DECAY: Final = 0.2
_LIMIT: Final = math.log(2)
_TOO_SMALL: Final = 0.02


class _Factors(dict[Count, float]):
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
        self[count] = 0.0 if abs(log) < _TOO_SMALL else round(math.exp(max(-_LIMIT, min(log, _LIMIT))), 2)
        return self[count]


class Booster:
    def __init__(self, weights: Sequence[float]) -> None:
        self._urls = _Factors(weights, of_domain=False)
        self._domains = _Factors(weights, of_domain=True)

    def boosts(self, urls: dict[str, Count], domains: dict[str, Count]) -> Boosts:
        """Factors from 0.5 to 2. Those of about 1 are left out."""
        return Boosts(self._urls.of(urls), self._domains.of(domains))
