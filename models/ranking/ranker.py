"""Online pairwise logistic regression."""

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

_PAGE_WEIGHT: Final = 2.0
_MEMORY_PAGES: Final = 5000


class StoredWeights(Struct, array_like=True, gc=False):
    names: list[str] = []
    weights: list[float] = []
    precision: bytes = b""


class Pairwise:
    """Keeps a Gaussian belief about the weights and takes one Newton step a page, so a few hundred pages teach it."""

    def __init__(self, table: Mapping[str, Feature], stored: StoredWeights) -> None:
        """What was stored for features that are still in the table is kept."""
        self.names = list(table)
        self.weights = np.array([feature.start for feature in table.values()])
        self._prior = np.diag([feature.spread**-2 for feature in table.values()])
        self._precision = self._prior.copy()
        if old := [n for n, name in enumerate(stored.names) if name in table]:
            new = [self.names.index(stored.names[n]) for n in old]
            self.weights[new] = np.array(stored.weights)[old]
            self._precision[np.ix_(new, new)] = np.frombuffer(stored.precision).reshape(len(stored.names), -1)[
                np.ix_(old, old)
            ]

    def learn(self, matrix: Floats, good: Flags) -> None:
        """Each good result should score above each of the others."""
        differences = (matrix[good][:, None] - matrix[~good]).reshape(-1, len(self.names))
        wrong = 1 / (1 + np.exp(np.clip(differences @ self.weights, -30, 30)))
        # A page's pairs are far from independent, so they share one weight.
        weight = _PAGE_WEIGHT * np.sqrt(good.sum()) / len(differences)
        self._precision += (self._prior - self._precision) / _MEMORY_PAGES
        self._precision += weight * (differences.T * (wrong * (1 - wrong))) @ differences
        self.weights = self.weights + np.linalg.solve(self._precision, weight * wrong @ differences)

    def snapshot(self) -> StoredWeights:
        return StoredWeights(self.names, self.weights.tolist(), self._precision.tobytes())


_GUARD_MEMORY: Final = 500
_ARM_MEMORY_PAGES: Final = 100_000
_EARNED: Final = 0.5
_HARMFUL: Final = -2.0

Trust = Literal["cautious", "learned", "engine"]
"""Which weights serve: the prior's, those learned, or none at all."""


class Guard(Struct, array_like=True, gc=False):
    """Scores the learned order on each page before that page is learned from, whether or not it is being served."""

    trust: Trust = "cautious"
    pages: float = 0.0
    gain: float = 0.0
    squares: float = 0.0

    def update(self, gain: float) -> None:
        keep = 1 - 1 / _GUARD_MEMORY
        self.pages, self.gain, self.squares = (
            self.pages * keep + 1,
            self.gain * keep + gain,
            self.squares * keep**2 + gain**2,
        )
        # In standard errors. The constant keeps one lucky page from deciding.
        lead = self.gain / math.sqrt(self.squares + 0.25)
        if lead >= _EARNED:
            self.trust = "learned"
        elif lead <= _HARMFUL or (lead < 0 and self.trust == "learned"):
            self.trust = "engine"

    def mean_and_error(self) -> tuple[float, float]:
        return self.gain / max(self.pages, 1), math.sqrt(self.squares) / max(self.pages, 1)


class Arm(Struct, gc=False):
    """What became of the pages of one arm: faded sums."""

    pages: float = 0.0
    satisfied: float = 0.0
    reciprocal_rank: float = 0.0
    squares: float = 0.0

    def update(self, first_satisfied_rank: int) -> None:
        """The rank is 0 for a page with no satisfied click."""
        keep, score = 1 - 1 / _ARM_MEMORY_PAGES, first_satisfied_rank and 1 / first_satisfied_rank
        self.pages, self.satisfied = self.pages * keep + 1, self.satisfied * keep + bool(score)
        self.reciprocal_rank, self.squares = self.reciprocal_rank * keep + score, self.squares * keep + score**2

    def mrr_and_error(self) -> tuple[float, float]:
        mean = self.reciprocal_rank / self.pages
        return mean, math.sqrt(max(self.squares / self.pages - mean**2, 0) / self.pages)


MAX_POPULAR_RESULTS: Final = 20_000
_PRIOR_CLICKS: Final = 0.5


def result_key(name: str) -> int:
    return fingerprint(name) >> 32


class Popularity:
    def __init__(self, stored: bytes = b"") -> None:
        rows = np.frombuffer(stored).reshape(-1, 3).tolist()
        self._counts = {int(key): [satisfied, examinations] for key, satisfied, examinations in rows[1:]}
        self._satisfied, self._looks = rows[0][1:] if rows else (0.0, 0.0)

    def __len__(self) -> int:
        return len(self._counts)

    def columns(self, keys: Sequence[int]) -> list[tuple[float, float]]:
        """Each result's satisfied clicks against those expected, and how much it has been shown."""
        usual, counts = (self._satisfied + 0.1) / (self._looks + 1), map(self._counts.get, keys)
        return [(log_lift(c[0], c[1], usual, _PRIOR_CLICKS), math.log1p(c[1]) / 2) if c else (0.0, 0.0) for c in counts]

    def update(self, keys: Sequence[int], good: Sequence[int], propensity: Sequence[float]) -> None:
        for position, (key, examinations) in enumerate(zip(keys, propensity, strict=False)):
            counts = self._counts.setdefault(key, [0.0, 0.0])
            counts[0] += position in good
            counts[1] += examinations
            self._satisfied += position in good
            self._looks += examinations
        if len(self._counts) > MAX_POPULAR_RESULTS:
            # What stays is faded, so that results that are no longer shown leave in their turn.
            kept = sorted(self._counts.items(), key=lambda item: -item[1][1] - 5 * item[1][0])[
                : MAX_POPULAR_RESULTS // 2
            ]
            self._counts = {key: [0.8 * satisfied, 0.8 * examinations] for key, (satisfied, examinations) in kept}

    def snapshot(self) -> bytes:
        counts = np.fromiter(chain([self._satisfied, self._looks], *self._counts.values()), float).reshape(-1, 2)
        return np.column_stack([[0, *self._counts], counts]).tobytes()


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
    propensity: list[float] = []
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
        self.popularity.update(example.keys, example.good, example.propensity)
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
        propensity = np.array(example.propensity)
        worth = good / propensity
        return float((worth[ours] - worth[engine]) @ propensity / (2 * good.sum()))
