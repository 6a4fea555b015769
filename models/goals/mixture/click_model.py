"""The click model: how a user with one goal clicks on a result list.

The user reads down the list, and examines each rank with a chance called its propensity. They click an examined result
with chance `wanted` × its attractiveness if it belongs to their goal, and with chance `unwanted` if it does not. After
any click they may stop.

The chance of a click pattern is therefore a product with one factor for each result. `role` and `factor_table` define
those factors. `MixtureModel` multiplies them out for one impression, and `fit.Fit` for a whole window at once.
"""

import math
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from itertools import chain, repeat
from operator import mul
from typing import Any, Final, NamedTuple

import numpy as np
from msgspec import Struct, field

from models.arrays import Floats

# Results below this rank share its propensity.
RANKS: Final = 30

# An app starts from these values, and its own clicks soon outweigh them.
_DEFAULT_PROPENSITY: Final = np.arange(1, RANKS + 1) ** -0.5
_DEFAULT_WANTED: Final = 0.65
_DEFAULT_UNWANTED: Final = 0.04
_DEFAULT_STOP: Final = 0.35
_DEFAULT_ATTRACTIVENESS_VARIANCE: Final = 0.08
# The defaults weigh as much as this many clicks.
_PRIOR_CLICKS: Final = 10.0
# A longer memory gives steadier parameters, and follows a redesign of the site more slowly.
_MEMORY_SESSIONS: Final = 1500.0
# Deep ranks get few clicks, so each rank borrows from its neighbours by a Gaussian kernel on log rank.
_SMOOTHING: Final = np.exp(-0.5 * (np.subtract.outer(*[np.log(np.arange(1, RANKS + 1))] * 2) / 0.2) ** 2)


def role(position: Any, clicked: Any, first_click: Any, last_click: Any) -> Any:
    """A result's part in a click pattern, as a row of `factor_table`. It takes numbers or arrays alike."""
    return (position > last_click) + clicked * (2 + (position > first_click) + 2 * (position == last_click))


def factor_table(stops: Sequence[float]) -> list[tuple[float, float, float]]:
    """Each role's factor in the chance of a click pattern, given the chances of stopping after a first or later click.

    A factor is `level + slope × the result's chance of a click`. A log does not show whether the user stopped at the
    last click or read on, so a row holds the level, the slope if they stopped, and the slope if they read on.
    """
    first, later = stops
    return [
        (1.0, -1.0, -1.0),  # Skipped, above the last click.
        (1.0, 0.0, -1.0),  # Below the last click, where a user who stopped never looked.
        (0.0, 1 - first, 1 - first),  # The first of several clicks.
        (0.0, 1 - later, 1 - later),  # A click between two others.
        (0.0, first, 1 - first),  # The only click.
        (0.0, later, 1 - later),  # The last of several clicks.
    ]


@cache
def chance_at_random(shown: int, clicks: int) -> float:
    """The chance of one click pattern from a user who clicks blindly, and makes few clicks more often than many."""
    return 1 / clicks / sum(1 / count for count in range(1, shown + 1)) / min(math.comb(shown, clicks), 10**100)


@lru_cache(maxsize=4096)
def _roles(shown: int, clicked: tuple[int, ...]) -> list[int]:
    return [role(position, position in clicked, clicked[0], clicked[-1]) for position in range(shown)]


class MixtureModel(Struct, array_like=True, dict=True):
    """One query's fitted click model.

    Users fall into groups. Group 0 wants nothing on the list, groups 1 to K each have a goal, and the last group
    clicks at random.
    """

    goal_of: dict[int, int]
    """The group of each slot that belongs to a goal."""
    attractiveness: dict[int, float]
    weights: list[float]
    """Each group's share of the users."""
    propensity: list[float]
    unwanted: float
    wanted: float
    stops: list[list[float]]

    @property
    def goals(self) -> int:
        return len(self.weights) - 2

    def log_likelihood(self, shown: Sequence[int], clicked: Sequence[int]) -> float:
        """The log chance of these clicks, given that there was a click."""
        joint, any_click = self.chances(shown, clicked)
        return math.log(sum(joint) / any_click)

    def chances(self, shown: Sequence[int], clicked: Sequence[int]) -> tuple[list[float], float]:
        """The chance of these clicks jointly with each group, and the chance of any click on this list."""
        clicks, any_click = self.by_group(shown, clicked)
        return list(map(mul, self.weights, clicks)), sum(map(mul, self.weights, any_click))

    def by_group(self, shown: Sequence[int], clicked: Sequence[int]) -> tuple[list[float], list[float]]:
        """For a user of each group, the chance of these clicks, and the chance of any click on this list."""
        # This runs for most clicked impressions, and on one short list plain Python is faster than numpy.
        # The `base_` products are for a user who wants nothing. The lists hold each group's ratio to them.
        groups = len(self.weights) - 1
        stopped = [1.0] * groups
        read_on = [1.0] * groups
        no_click = [1.0] * groups
        base_stopped = base_read_on = base_no_click = 1.0
        if_unwanted, if_wanted = self._factor_tables
        propensities = chain(self.propensity, repeat(self.propensity[-1]))
        for slot, row, propensity in zip(shown, _roles(len(shown), tuple(clicked)), propensities, strict=False):
            level, stop_slope, read_slope = if_unwanted[row]
            chance = propensity * self.unwanted
            stop_factor = level + stop_slope * chance
            read_factor = level + read_slope * chance
            base_stopped *= stop_factor
            base_read_on *= read_factor
            base_no_click *= 1.0 - chance
            if goal := self.goal_of.get(slot):
                level, stop_slope, read_slope = if_wanted[row]
                own = propensity * self.wanted * self.attractiveness[slot]
                stopped[goal] *= (level + stop_slope * own) / stop_factor
                read_on[goal] *= (level + read_slope * own) / read_factor
                no_click[goal] *= (1.0 - own) / (1.0 - chance)
        clicks = [base_stopped * a + base_read_on * b for a, b in zip(stopped, read_on, strict=True)]
        any_click = [1.0 - base_no_click * ratio for ratio in no_click]
        return [*clicks, chance_at_random(len(shown), len(clicked))], [*any_click, 1.0]

    @cached_property
    def _factor_tables(self) -> list[list[tuple[float, float, float]]]:
        return [factor_table(stops) for stops in self.stops]


class ClickModelParams(NamedTuple):
    """The parameters that all of an app's queries share."""

    propensity: Floats
    """The chance that each rank is examined, relative to the first."""
    unwanted: float
    wanted: float
    stops: Floats
    """The chance of stopping: rows for an unwanted and a wanted result, columns for a first and a later click."""
    attractiveness_variance: float


class ExpectedCounts(NamedTuple):
    """The sufficient statistics of one query's fit. The first four have rows for unwanted and for wanted results."""

    clicks: Floats
    """Clicks at each rank."""
    exposures: Floats
    """How often a user got as far as each rank, times the attractiveness of the result there."""
    stops: Floats
    """Stops after a first click, and after a later one."""
    stop_opportunities: Floats
    attractiveness: Floats
    """The summed variance of the results' log attractiveness, and the number of results."""


class ClickModelStats(Struct, array_like=True, dict=True):
    """Running totals of all queries' expected counts, from which an app's parameters are estimated (stepwise EM)."""

    sessions: float = 0.0
    totals: list[float] = field(default_factory=lambda: [0.0] * (4 * RANKS + 10))
    """The arrays of `ExpectedCounts`, flattened and joined."""

    def __post_init__(self) -> None:
        self._params: ClickModelParams | None = None
        self._propensity: list[float] = []

    def add(self, counts: ExpectedCounts, of_sessions: float, new_sessions: float) -> None:
        """Adds a refit's counts. Refits overlap, so the counts are scaled down to the sessions that are new."""
        # Early counts were made with guessed parameters, so they are forgotten faster.
        keep = np.exp(-new_sessions / min(_MEMORY_SESSIONS, 100 + self.sessions / 4))
        self.include(counts, new_sessions / of_sessions, keep)
        self.sessions += new_sessions

    def include(self, counts: ExpectedCounts, weight: float = 1.0, keep: float = 1.0) -> None:
        flat = np.concatenate([part.ravel() for part in counts])
        self.totals = (np.array(self.totals) * keep + flat * weight).tolist()
        self._params = None
        self._propensity = []

    def params(self) -> ClickModelParams:
        if self._params is None:
            self._params = self._estimate()
        return self._params

    def propensity(self) -> list[float]:
        if not self._propensity:
            self._propensity = self.params().propensity.tolist()
        return self._propensity

    def _estimate(self) -> ClickModelParams:
        totals = np.array(self.totals)
        clicks, exposures = totals[: 4 * RANKS].reshape(2, 2, RANKS)
        stops, stop_opportunities = totals[4 * RANKS : -2].reshape(2, 2, 2)
        default = np.array([_DEFAULT_UNWANTED, _DEFAULT_WANTED])
        propensity = _DEFAULT_PROPENSITY
        # Click rates and propensities each depend on the other, so they are estimated in turn.
        for _ in range(3):
            rates = default * (clicks.sum(1) + _PRIOR_CLICKS) / (default * (exposures @ propensity) + _PRIOR_CLICKS)
            expected = _SMOOTHING @ (rates @ exposures * _DEFAULT_PROPENSITY)
            propensity = _DEFAULT_PROPENSITY * (_SMOOTHING @ clicks.sum(0) + _PRIOR_CLICKS) / (expected + _PRIOR_CLICKS)
        wanted = float(np.clip(rates[1] * propensity[0], 0.2, 0.85))
        return ClickModelParams(
            np.minimum(propensity / propensity[0], 1.0),
            float(np.clip(rates[0] * propensity[0], 0.01, wanted / 8)),
            wanted,
            (stops + 3 * _DEFAULT_STOP) / (stop_opportunities + 3),
            float(np.clip((totals[-2] + 5 * _DEFAULT_ATTRACTIVENESS_VARIANCE) / (totals[-1] + 5), 0.03, 1.0)),
        )
