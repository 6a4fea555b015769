"""One app's ranker: it learns weights from examples, compares its order with the engine's, and says what to serve.

The priors and the guard were tuned on the Yandex and TREC Session logs that docs/measurements.md reports on.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Final, Literal

import numpy as np
from msgspec import Struct, field

from models.arrays import Flags, Floats
from models.keys import fingerprint
from models.measures.metrics import average_precision
from models.ranking.controls import limited_order
from models.ranking.features import COLUMN, Feature, log_lift

# All the pairs of an impression with one satisfied click weigh as much as this many independent pairs.
_IMPRESSION_WEIGHT: Final = 2.0
# The weights, the guard and the arms each remember about this many impressions. A longer memory is steadier, and slower
# to notice a change.
_WEIGHT_MEMORY: Final = 5000
_GUARD_MEMORY: Final = 500
_ARM_MEMORY: Final = 100_000
# In standard errors, the lead over the engine at which the learned weights are served, and the deficit at which even
# the cautious ones are not. The lead was tuned on the TREC 2013 and 2014 logs: at 0.6 the first trusts mere noise.
_TRUSTED_LEAD: Final = 0.7
_HARMFUL_LEAD: Final = -2.0
# This bounds the table that every server loads.
MAX_POPULAR_RESULTS: Final = 20_000
# Smoothing, which keeps a rarely shown result's click rate near the app's average.
_PRIOR_CLICKS: Final = 0.5
ARMS: Final = ("goalstream", "holdout", "engine", "shadow")
# Without this floor, the engine's rank loses all its weight to features that are correlated with it.
_MIN_ENGINE_WEIGHT: Final = 0.5
# Only these features are served before the learned weights have beaten the engine.
_CAUTIOUS_FEATURES: Final = ("engine_rank", "repeated_unsat")
_APP_RATES: Final = [COLUMN["app_sat_rate"], COLUMN["app_exposure"]]


class StoredWeights(Struct, array_like=True, gc=False):
    names: list[str] = []
    weights: list[float] = []
    precision: bytes = b""


class Pairwise:
    """Online pairwise logistic regression.

    It keeps a Gaussian posterior over the weights and takes one Newton step for each impression, so it learns from a
    few hundred.
    """

    def __init__(self, table: Mapping[str, Feature], stored: StoredWeights) -> None:
        """Keeps the stored weights of the features that are still in the table."""
        self.names = list(table)
        self.weights = np.array([feature.start for feature in table.values()])
        self._prior = np.diag([feature.spread**-2 for feature in table.values()])
        self._precision = self._prior.copy()
        if old := [n for n, name in enumerate(stored.names) if name in table]:
            new = [self.names.index(stored.names[n]) for n in old]
            self.weights[new] = np.array(stored.weights)[old]
            precision = np.frombuffer(stored.precision).reshape(len(stored.names), -1)
            self._precision[np.ix_(new, new)] = precision[np.ix_(old, old)]

    def learn(self, matrix: Floats, good: Flags) -> None:
        """Each good result should score above each of the others."""
        differences = (matrix[good][:, None] - matrix[~good]).reshape(-1, len(self.names))
        wrong = 1 / (1 + np.exp(np.clip(differences @ self.weights, -30, 30)))
        # An impression's pairs are far from independent, so they share one weight.
        weight = _IMPRESSION_WEIGHT * np.sqrt(good.sum()) / len(differences)
        self._precision += (self._prior - self._precision) / _WEIGHT_MEMORY
        self._precision += weight * (differences.T * (wrong * (1 - wrong))) @ differences
        self.weights = self.weights + np.linalg.solve(self._precision, weight * wrong @ differences)

    def snapshot(self) -> StoredWeights:
        return StoredWeights(self.names, self.weights.tolist(), self._precision.tobytes())


Trust = Literal["cautious", "learned", "engine"]
"""Which weights are served: the cautious starting ones, the learned ones, or none, which gives the engine's order."""


class Guard(Struct, array_like=True, gc=False):
    """Decides whether the learned order may be served, from its running gain over the engine's.

    Each impression is scored before it is learned from, whichever order was shown.
    """

    trust: Trust = "cautious"
    impressions: float = 0.0
    gain: float = 0.0
    squares: float = 0.0

    def update(self, gain: float) -> None:
        keep = 1 - 1 / _GUARD_MEMORY
        self.impressions = self.impressions * keep + 1
        self.gain = self.gain * keep + gain
        self.squares = self.squares * keep**2 + gain**2
        # The lead is in standard errors. The added constant keeps one lucky impression from deciding.
        lead = self.gain / math.sqrt(self.squares + 0.25)
        if lead >= _TRUSTED_LEAD:
            self.trust = "learned"
        elif lead <= _HARMFUL_LEAD or (lead < 0 and self.trust == "learned"):
            self.trust = "engine"

    def mean_and_error(self) -> tuple[float, float]:
        return self.gain / max(self.impressions, 1), math.sqrt(self.squares) / max(self.impressions, 1)


class Arm(Struct, gc=False):
    """The outcomes of the impressions in one arm of an experiment, as decayed sums."""

    pages: float = 0.0
    """The number of impressions. The field is stored and reported under this name."""
    satisfied: float = 0.0
    reciprocal_rank: float = 0.0
    squares: float = 0.0

    def update(self, first_satisfied_rank: int) -> None:
        """The rank is 0 for an impression with no satisfied click."""
        keep = 1 - 1 / _ARM_MEMORY
        score = first_satisfied_rank and 1 / first_satisfied_rank
        self.pages = self.pages * keep + 1
        self.satisfied = self.satisfied * keep + bool(score)
        self.reciprocal_rank = self.reciprocal_rank * keep + score
        self.squares = self.squares * keep + score**2

    def mrr_and_error(self) -> tuple[float, float]:
        mean = self.reciprocal_rank / self.pages
        return mean, math.sqrt(max(self.squares / self.pages - mean**2, 0) / self.pages)


def result_key(name: str) -> int:
    return fingerprint(name) >> 32


class Popularity:
    """How each of an app's most shown results fares, over all queries."""

    def __init__(self, stored: bytes = b"") -> None:
        rows = np.frombuffer(stored).reshape(-1, 3).tolist()
        self._counts = {int(key): [satisfied, examinations] for key, satisfied, examinations in rows[1:]}
        self._satisfied, self._examinations = rows[0][1:] if rows else (0.0, 0.0)

    def __len__(self) -> int:
        return len(self._counts)

    def columns(self, keys: Sequence[int]) -> list[tuple[float, float]]:
        """The `app_sat_rate` and `app_exposure` features of each result."""
        usual = (self._satisfied + 0.1) / (self._examinations + 1)
        counts = map(self._counts.get, keys)
        return [(log_lift(c[0], c[1], usual, _PRIOR_CLICKS), math.log1p(c[1]) / 2) if c else (0.0, 0.0) for c in counts]

    def update(self, keys: Sequence[int], good: Sequence[int], propensity: Sequence[float]) -> None:
        for position, (key, examinations) in enumerate(zip(keys, propensity, strict=False)):
            counts = self._counts.setdefault(key, [0.0, 0.0])
            counts[0] += position in good
            counts[1] += examinations
            self._satisfied += position in good
            self._examinations += examinations
        if len(self._counts) > MAX_POPULAR_RESULTS:
            # The counts that are kept are decayed, so that results that are no longer shown drop out in their turn.
            ranked = sorted(self._counts.items(), key=lambda item: -item[1][1] - 5 * item[1][0])
            kept = ranked[: MAX_POPULAR_RESULTS // 2]
            self._counts = {key: [0.8 * satisfied, 0.8 * examinations] for key, (satisfied, examinations) in kept}

    def snapshot(self) -> bytes:
        counts = np.fromiter(chain([self._satisfied, self._examinations], *self._counts.values()), float).reshape(-1, 2)
        return np.column_stack([[0, *self._counts], counts]).tobytes()


class Example(Struct, array_like=True, gc=False):
    """An impression as the ranker learns from it. Its lists are in the order shown."""

    app: str
    arm: str
    good: list[int]
    """Positions with a satisfied click."""
    keys: list[int] = []
    """The `result_key` of each result. It is empty if the impression was not sampled and only counts for its arm."""
    propensity: list[float] = []
    engine_ranks: list[int] = []
    offset: int = 0
    features: bytes = b""
    """The feature matrix as float32. It is empty unless there are both good results and others to compare."""


class RankerView(Struct, gc=False):
    """All that serving needs to know of a ranker."""

    weights: dict[str, float] = {}
    guard: Guard = field(default_factory=Guard)
    arms: dict[str, Arm] = {}
    examples: int = 0
    popularity_version: int = 0

    def serving_weights(self, table: Mapping[str, Feature]) -> list[float]:
        if self.guard.trust == "engine":
            return [float(name == "engine_rank") for name in table]
        learned = self.weights if self.guard.trust == "learned" else {}
        return [learned.get(name, feature.start * (name in _CAUTIOUS_FEATURES)) for name, feature in table.items()]


class RankerState(Struct, array_like=True, gc=False):
    view: RankerView = field(default_factory=RankerView)
    model: StoredWeights = field(default_factory=StoredWeights)


def with_app_rates(matrix: Floats, popularity: Popularity, keys: Sequence[int]) -> Floats:
    if len(popularity) and len(keys):
        matrix[:, _APP_RATES] = popularity.columns(keys)
    return matrix


class Ranker:
    def __init__(self, table: Mapping[str, Feature], max_move: int, state: RankerState, popularity: Popularity) -> None:
        self._max_move = max_move
        self._model = Pairwise(table, state.model)
        self._view = state.view
        self.popularity = popularity

    def view(self) -> RankerView:
        self._view.weights = dict(zip(self._model.names, self._weights().tolist(), strict=True))
        return self._view

    def snapshot(self) -> RankerState:
        return RankerState(self.view(), self._model.snapshot())

    def take(self, example: Example) -> Floats | None:
        """Counts an example, and learns from it if it has features. Returns those features, or None."""
        if example.arm in ARMS:
            first = example.offset + min(example.good) + 1 if example.good else 0
            self._view.arms.setdefault(example.arm, Arm()).update(first)
        matrix = None
        # A worker with other encoders makes examples of another width.
        if example.features and len(example.features) == 4 * len(example.keys) * len(self._model.names):
            matrix = np.frombuffer(example.features, "<f4").reshape(len(example.keys), -1).astype(float)
            self.learn(with_app_rates(matrix, self.popularity, example.keys), example)
        self.popularity.update(example.keys, example.good, example.propensity)
        return matrix

    def learn(self, matrix: Floats, example: Example) -> None:
        """Scores the current weights on the example for the guard, and then learns from it."""
        good = np.zeros(len(matrix), bool)
        good[example.good] = True
        self._view.guard.update(self._gain(matrix, good, example))
        shown = matrix.copy()
        # This feature absorbs the clicks that a result won or lost only because we had moved it.
        shown[:, COLUMN["displacement"]] = np.log(example.engine_ranks / (np.arange(len(matrix)) + example.offset + 1))
        self._model.learn(shown, good)
        self._view.examples += 1

    def _weights(self) -> Floats:
        weights = self._model.weights.copy()
        weights[COLUMN["engine_rank"]] = max(weights[COLUMN["engine_rank"]], _MIN_ENGINE_WEIGHT)
        return weights

    def _gain(self, matrix: Floats, good: Flags, example: Example) -> float:
        """How much better our order is than the engine's on one example.

        Clicks favour the order that was shown. If that was not the engine's, they are weighted by inverse propensity.
        """
        engine = np.argsort(example.engine_ranks, kind="stable")
        ours = engine[limited_order((matrix[engine] @ self._weights()).tolist(), self._max_move)]
        if example.engine_ranks == sorted(example.engine_ranks):
            return average_precision(good[ours].tolist()) - average_precision(good.tolist())
        propensity = np.array(example.propensity)
        debiased = good / propensity
        return float((debiased[ours] - debiased[engine]) @ propensity / (2 * good.sum()))
