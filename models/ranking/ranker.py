"""One app's ranker: it learns weights from examples, compares its order with the engine's, and says what to serve.

The priors were tuned on the logs that docs/measurements.md reports on. The guard, the least weight of the engine's rank
and exploration were tuned on simulated users who see our order, with other seeds than those reported.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, Literal

import numpy as np
from msgspec import Struct, field

from models.arrays import Floats
from models.options import MINUTE
from models.ranking.app_features import app_features, string_keys, user_features
from models.ranking.examples import Example
from models.ranking.experiment import Experiment
from models.ranking.features import DOMAIN_COUNTS, FIELD_FEATURE, URL_COUNTS, Columns, Feature
from models.ranking.fields import MAX_FIELDS, PREFIX
from models.ranking.ordering import engine_order, from_engine_order, weighted
from models.ranking.rates import (
    CONVERSIONS,
    EXAMINATIONS,
    MAX_APP_ROWS,
    SATISFIED,
    Batch,
    BurstLimiter,
    Keys,
    RateTable,
    paired,
    with_total,
)
from models.spans import Spans

# A conversion counts as this many more satisfied clicks. No public log has conversions to tune it on.
_CONVERSION_GAIN: Final = 4.0
# The weights and the guard each remember about this many impressions. A longer memory is steadier, and slower to notice
# a change.
_WEIGHT_MEMORY: Final = 5000
_GUARD_MEMORY: Final = 1500
# In standard errors, the lead over the engine at which the learned weights are served, the deficit at which they no
# longer are, and that at which even the cautious ones are not. The first is low, because the guard sees only what was
# shown, and so misses the gain from results that the engine has buried.
_TRUSTED_LEAD: Final = 0.5
_LOST_LEAD: Final = -1.0
_HARMFUL_LEAD: Final = -2.0
_FLATTEST: Final = -0.7
# A lead or a deficit counts for no more than this, so that a change of fortune soon shows.
_LARGEST_LEAD: Final = 2.5
# Only these are served before the learned weights have beaten the engine.
_CAUTIOUS_WEIGHTS: Final = {"engine_rank": 1.0, "repeated_unsat": -0.4}
# Until results have been moved, clicks cannot tell how much of the engine's order is relevance, so some is assumed.
_LEAST_RANK_WEIGHT: Final = 0.08
# An untried result of a busy query gets this much added to its score.
_EXPLORATION: Final = 0.75
_MAX_FIELD_FEATURES: Final = 2 * MAX_FIELDS
# A field that has been absent for this many examples gives up its place to a new one.
_ABSENT_EXAMPLES: Final = 500
# Adding to an app's rates copies and stores them, at up to 1.2 MB. So a large, busy table takes examples in batches.
_ROWS_A_BATCH: Final = 2000
_LONGEST_WAIT_MS: Final = MINUTE


class StoredWeights(Struct, array_like=True, gc=False):
    names: list[str] = []
    weights: list[float] = []
    precision: bytes = b""
    absent: dict[str, int] = {}
    """For each of the fields' features, the examples since the last that had it."""


class ChoiceModel:
    """Online multinomial logistic regression: the chance that a result is chosen grows with its score's exponent.

    It keeps a Gaussian posterior over the weights and takes one Newton step for each impression, so it learns from a
    few hundred.
    """

    def __init__(self, table: Mapping[str, Feature], stored: StoredWeights) -> None:
        self._table = table
        self._absent = dict(stored.absent)
        self._names = stored.names
        self._weights = np.array(stored.weights)
        self._precision = np.frombuffer(stored.precision).reshape(len(stored.names), len(stored.names))
        self._lay_out()

    def weights(self) -> dict[str, float]:
        return dict(zip(self._names, self._weights.tolist(), strict=True))

    def snapshot(self) -> StoredWeights:
        return StoredWeights(self._names, self._weights.tolist(), self._precision.tobytes(), self._absent)

    def learn(self, columns: Columns, gains: Floats, only: str = "") -> None:
        """Results should score higher the more gain they gave. With `only`, the other weights stay as they are."""
        self._note_fields(name for name in columns if name.startswith(PREFIX))
        matrix = np.zeros((len(self._names), len(gains)))
        for name, column in columns.items():
            if name in self._row_of:
                matrix[self._row_of[name]] = column
        scores = self._weights @ matrix
        chances = np.exp(scores - scores.max())
        chances /= chances.sum()
        centred = matrix - (matrix @ chances)[:, None]
        centred *= np.array([name == only for name in self._names])[:, None] if only else 1
        # An impression's clicks are far from independent, so together they weigh less than their number.
        weight = gains.sum() / math.sqrt(np.count_nonzero(gains))
        self._precision += (self._prior - self._precision) / _WEIGHT_MEMORY
        self._precision += weight * (centred * chances) @ centred.T
        gradient = weight * centred @ gains / gains.sum()
        # A weight that is pushed against its bound stays out of the step, or the others would make up for its move.
        free = np.flatnonzero((self._weights > self._least) | (gradient > 0))
        free = np.array([self._row_of[only]]) if only else free
        self._weights[free] += np.linalg.solve(self._precision[free][:, free], gradient[free])
        np.maximum(self._weights, self._least, out=self._weights)

    def _note_fields(self, names: Iterable[str]) -> None:
        absent = {name: count + 1 for name, count in self._absent.items()}
        for name in names:
            if name not in absent and len(absent) >= _MAX_FIELD_FEATURES:
                if absent[stalest := max(absent, key=absent.__getitem__)] < _ABSENT_EXAMPLES:
                    continue
                del absent[stalest]
            absent[name] = 0
        has_changed = absent.keys() != self._absent.keys()
        self._absent = absent
        if has_changed:
            self._lay_out()

    def _lay_out(self) -> None:
        """Keeps what has been learned of the features that are still in use, and starts the others at their priors."""
        table = {**self._table, **dict.fromkeys(self._absent, FIELD_FEATURE)}
        self._row_of = {name: row for row, name in enumerate(table)}
        old = [row for row, name in enumerate(self._names) if name in table]
        new = [self._row_of[self._names[row]] for row in old]
        weights = np.array([feature.start for feature in table.values()])
        weights[new] = self._weights[old]
        self._prior = np.diag([feature.spread**-2 for feature in table.values()])
        self._least = np.array([feature.least for feature in table.values()])
        precision = self._prior.copy()
        precision[np.ix_(new, new)] = self._precision[np.ix_(old, old)]
        self._names = list(table)
        self._weights = weights
        self._precision = precision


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
    evidence: float = 0.0
    """Like `gain`, but bounded."""

    def update(self, gain: float) -> None:
        keep = 1 - 1 / _GUARD_MEMORY
        self.impressions = self.impressions * keep + 1
        self.gain = self.gain * keep + gain
        self.squares = self.squares * keep**2 + gain**2
        # The lead is in standard errors. The added constant keeps one lucky impression from deciding.
        error = math.sqrt(self.squares + 0.25)
        lead = min(max((self.evidence * keep + gain) / error, -_LARGEST_LEAD), _LARGEST_LEAD)
        self.evidence = lead * error
        if lead >= _TRUSTED_LEAD:
            self.trust = "learned"
        elif lead <= _HARMFUL_LEAD or (lead < _LOST_LEAD and self.trust == "learned"):
            self.trust = "engine"

    def mean_and_error(self) -> tuple[float, float]:
        return self.gain / max(self.impressions, 1), math.sqrt(self.squares) / max(self.impressions, 1)


class RankerView(Struct, gc=False):
    """All that serving needs to know of a ranker."""

    weights: dict[str, float] = {}
    guard: Guard = field(default_factory=Guard)
    examples: int = 0
    rates_version: int = field(default=0, name="popularity_version")

    def serving_weights(self) -> dict[str, float]:
        if self.guard.trust == "engine":
            return {"engine_rank": 1.0}
        return sensible(_CAUTIOUS_WEIGHTS | self.weights) if self.guard.trust == "learned" else _CAUTIOUS_WEIGHTS


def sensible(weights: dict[str, float]) -> dict[str, float]:
    """Turns the weights that predict clicks into those that are served, in place."""
    # The engine's rank predicts clicks partly because people look at the top, and that part says nothing of a result.
    weights["engine_rank"] = max(weights["engine_rank"] - weights.get("displacement", 0.0), _LEAST_RANK_WEIGHT)
    weights["exploration"] = _EXPLORATION
    # Weights that an earlier release has stored may be under this bound until they next learn.
    weights["session_goal"] = max(weights.get("session_goal", 0.0), 0.0)
    # An unsatisfied click must add nothing to the score of its result or domain.
    weights["repeated_unsat"] = min(weights.get("repeated_unsat", 0.0), 0.0)
    for total, _, unsat, *_ in (URL_COUNTS, DOMAIN_COUNTS):
        weights[unsat] = min(weights.get(unsat, 0.0), 0.0, -weights.get(total, 0.0))
    return weights


class RankerState(Struct, array_like=True, gc=False):
    view: RankerView
    model: StoredWeights
    experiment: Experiment
    active: Spans = field(default_factory=Spans)
    """When the app has had examples."""
    bursts: BurstLimiter = field(default_factory=BurstLimiter)
    batches: list[Batch] = []
    """The counts that its table of rates still lacks."""
    updated_ms: int = 0

    @classmethod
    def empty(cls) -> "RankerState":
        return cls(RankerView(), StoredWeights(), Experiment())


class Ranker:
    def __init__(
        self, table: Mapping[str, Feature], max_move: int, half_life_ms: int, state: RankerState, rates: RateTable
    ) -> None:
        self._max_move = max_move
        self._half_life_ms = half_life_ms
        self._model = ChoiceModel(table, state.model)
        self._bursts = state.bursts
        self._batches = state.batches
        self._updated_ms = state.updated_ms
        self.view = state.view
        self.experiment = state.experiment
        self._active = state.active
        self.rates = rates
        self.has_new_rates = False

    def snapshot(self) -> RankerState:
        return RankerState(
            self.view,
            self._model.snapshot(),
            self.experiment,
            self._active,
            self._bursts,
            self._batches,
            self._updated_ms,
        )

    def take(self, example: Example, liked: Sequence[int] = ()) -> tuple[Columns, Floats] | None:
        """Learns from an example, and completes its features. Returns what `learn` was given, if it was called."""
        keys = np.array(example.keys, np.uint64)
        counts = np.zeros((len(keys), 3))
        counts[example.good, SATISFIED] = 1
        counts[example.converted, CONVERSIONS] = 1
        counts[:, EXAMINATIONS] = example.propensity
        if not self._bursts.admits(keys[example.good].tolist(), example.time_ms):
            return None
        lesson = None
        gains = counts @ (1, _CONVERSION_GAIN, 0)
        if example.features:
            columns = example.columns() | app_features(keys, example.lookups, self.rates)
            columns |= user_features(keys, example.lookups.goals, liked)
            if example.buyer:
                example.set_columns(columns)
            if gains.min() < gains.max():
                self.learn(*(lesson := (columns, gains)), example)
        self._count(example, keys, counts)
        return lesson

    def take_conversion(self, example: Example, position: int) -> tuple[Columns, Floats] | None:
        """Credits a conversion that came after `take` had the example."""
        counts = np.zeros((len(example.keys), 3))
        counts[position, CONVERSIONS] = 1
        counts[position, SATISFIED] = position not in example.good
        example.converted.append(position)
        lesson = (example.columns(), counts @ (1, _CONVERSION_GAIN, 0)) if example.features else None
        if lesson:
            self.learn(*lesson, example)
        self._count(example, np.array(example.keys, np.uint64), counts)
        return lesson

    def learn(self, columns: Columns, gains: Floats, example: Example) -> None:
        """Scores the current weights on the example for the guard, and then learns from it."""
        self.view.guard.update(self._gain(columns, gains, example))
        # This feature absorbs the clicks that a result won or lost only because we had moved it.
        moved = np.log(example.engine_ranks / (np.arange(len(gains)) + example.offset + 1))
        columns = columns | {"displacement": moved}
        self._model.learn(columns, gains)
        # A list's later clicks show what a goal is worth as a later list's do, and they are far commoner.
        if (count := len(example.goal_below)) and "session_goal" in self.view.weights and gains[-count:].any():
            below = {name: column[-count:] for name, column in columns.items()}
            self._model.learn(below | {"session_goal": np.array(example.goal_below)}, gains[-count:], "session_goal")
        self.view.weights = self._model.weights()
        self.view.examples += 1

    def _count(self, example: Example, keys: Keys, counts: Floats) -> None:
        lookups = example.lookups
        self._active.add(example.time_ms, example.time_ms)
        parts = [with_total(keys, counts)]
        # Beside results and strings, only what was chosen gets a row, which keeps the table small.
        if len(good := counts[:, SATISFIED].nonzero()[0]) and lookups.grams:
            good_keys, of_good = with_total(keys[good], counts[good] * (1, 0, 0))
            of_grams = paired(np.array(lookups.grams, np.uint64), good_keys)
            parts.append((of_grams.ravel(), np.concatenate([of_good] * len(lookups.grams))))
        if len(bought := counts[:, CONVERSIONS].nonzero()[0]):
            parts.append((paired(lookups.query, keys[bought]), counts[bought] * (0, 1, 0)))
        for name, strings in lookups.strings.items():
            parts.append((string_keys(name, strings)[strings.numbers], counts[strings.rows]))
        more_keys, more_counts = zip(*parts, strict=True)
        batches = self._batches
        batches.append(Batch.of(np.concatenate(more_keys), np.concatenate(more_counts), example.time_ms))
        is_due = abs(example.time_ms - self._updated_ms) >= _LONGEST_WAIT_MS
        if is_due or len(batches) * _ROWS_A_BATCH > len(self.rates):
            self.update_rates()

    def update_rates(self) -> None:
        if self._batches:
            self.rates.add(self._batches, self._half_life_ms, self._active, MAX_APP_ROWS)
            self._updated_ms = self._batches[-1].time_ms
            self._batches.clear()
            self.has_new_rates = True

    def _gain(self, columns: Columns, gains: Floats, example: Example) -> float:
        """By what part our order would have raised one example's gains, had it been shown in the place of the engine's.

        Clicks favour the order that was shown, so they are weighted by inverse propensity.
        """
        weights = sensible(self._model.weights())
        scores = weighted(columns, weights)
        ours = from_engine_order(scores.tolist(), example.engine_ranks, self._max_move)
        # Propensities that are too flat would count every move as a loss, and so keep the moves that correct them away.
        propensity = np.minimum(example.propensity, np.arange(1, len(gains) + 1) ** _FLATTEST)
        debiased = gains / propensity
        return float((debiased[ours] - debiased[engine_order(example.engine_ranks)]) @ propensity / gains.sum())
