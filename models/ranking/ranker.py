"""One app's ranker: learns from examples, judges itself, and publishes the weights to serve."""

from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np
from msgspec import Struct, field

from models.arrays import Flags, Floats
from models.measures.rankings import average_precision
from models.ranking.controls import limited_order
from models.ranking.features import COLUMN, Feature
from models.ranking.guard import Arm, Guard
from models.ranking.pairwise import Pairwise, StoredWeights
from models.ranking.popularity import Popularity

ARMS: Final = ("goalstream", "holdout", "engine", "shadow")
# Left free, the engine's order loses all its weight to features that echo it.
_LEAST_ENGINE_WEIGHT: Final = 0.5
_CAUTIOUS: Final = ("engine_rank", "repeated_unsat")
_APP_RATES: Final = [COLUMN["app_sat_rate"], COLUMN["app_exposure"]]


class Example(Struct, array_like=True, gc=False):
    """A page as the ranker takes it. Lists run in the order shown."""

    app: str
    arm: str
    good: list[int]
    """Positions with a satisfied click."""
    keys: list[int] = []
    """Empty if the page was not sampled, and only counts for its arm."""
    attention: list[float] = []
    engine_ranks: list[int] = []
    offset: int = 0
    features: bytes = b""
    """Empty unless it has both good results and others."""


class RankerView(Struct, gc=False):
    """All that serving needs."""

    weights: dict[str, float] = {}
    guard: Guard = field(default_factory=Guard)
    arms: dict[str, Arm] = {}
    examples: int = 0
    popularity_version: int = 0

    def serving_weights(self, table: Mapping[str, Feature]) -> list[float]:
        if self.guard.trust == "engine":
            return [float(name == "engine_rank") for name in table]
        learned = self.weights if self.guard.trust == "learned" else {}
        return [learned.get(name, feature.start * (name in _CAUTIOUS)) for name, feature in table.items()]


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
        """Returns the features that it learned from, if it did."""
        if example.arm in ARMS:
            first = example.offset + min(example.good) + 1 if example.good else 0
            self._view.arms.setdefault(example.arm, Arm()).update(first)
        matrix = None
        # A worker with other encoders makes examples of another width.
        if example.features and len(example.features) == 4 * len(example.keys) * len(self._model.names):
            matrix = np.frombuffer(example.features, "<f4").reshape(len(example.keys), -1).astype(float)
            self.learn(with_app_rates(matrix, self.popularity, example.keys), example)
        self.popularity.update(example.keys, example.good, example.attention)
        return matrix

    def learn(self, matrix: Floats, example: Example) -> None:
        """`displacement` takes up the clicks that a result got, or lost, only because we had moved it."""
        good = np.zeros(len(matrix), bool)
        good[example.good] = True
        self._view.guard.update(self._gain(matrix, good, example))
        shown = matrix.copy()
        shown[:, COLUMN["displacement"]] = np.log(example.engine_ranks / (np.arange(len(matrix)) + example.offset + 1))
        self._model.learn(shown, good)
        self._view.examples += 1

    def _weights(self) -> Floats:
        weights = self._model.weights.copy()
        weights[COLUMN["engine_rank"]] = max(weights[COLUMN["engine_rank"]], _LEAST_ENGINE_WEIGHT)
        return weights

    def _gain(self, matrix: Floats, good: Flags, example: Example) -> float:
        """Ours less the engine's. Clicks favour the order that was shown, so if that was ours they are reweighted."""
        engine = np.argsort(example.engine_ranks, kind="stable")
        ours = engine[limited_order((matrix[engine] @ self._weights()).tolist(), self._max_move)]
        if example.engine_ranks == sorted(example.engine_ranks):
            return average_precision(good[ours].tolist()) - average_precision(good.tolist())
        attention = np.array(example.attention)
        worth = good / attention
        return float((worth[ours] - worth[engine]) @ attention / (2 * good.sum()))
