"""The holdout: who keeps the engine's order, and how their searches compare with everybody else's."""

import math
from typing import Final, NamedTuple

import numpy as np
from msgspec import Struct

from models.arrays import Floats
from models.impressions import ArmTotals, SessionOutcome
from models.keys import fingerprint, printable
from models.ranking.buyers import Buyer

ARMS: Final = ("goalstream", "holdout", "engine", "shadow")
TREATED: Final = "goalstream"
HELD_OUT: Final = "holdout"

# One person's searches are alike, so they are not independent samples. Each person is hashed to one of these buckets,
# and the buckets are the samples. That takes the same memory for any number of people.
_BUCKETS: Final = 100
# The normal approximation needs about this many buckets in each arm, and as many in all in which the measure is not 0.
_FEWEST_BUCKETS: Final = 15
# An interval that is valid at every look is tightest around one size of experiment, which is this many sessions.
_PLANNED_SESSIONS: Final = 5000
_ERROR_RATE: Final = 0.05
_SIZE_ERROR_RATE: Final = 0.001
_UNKNOWN_ARMS: Final = 5
_ARM_CHARS: Final = 40
_COLUMN: Final = {name: column for column, name in enumerate(ArmTotals._fields)}


def held_out(app: str, session: str, user: str, share: float) -> bool:
    """Whether a search keeps the engine's order. Raising the share keeps those who were already held out."""
    return share > 0 and fingerprint("holdout", app, user or session) / 2**64 < share


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


class Experiment(Struct, array_like=True, gc=False):
    share: float | None = None
    """The `--holdout` under which it is running."""
    buckets: dict[str, dict[int, list[float]]] = {}
    """By arm and bucket, the sums of `ArmTotals`."""
    earlier: dict[str, list[float]] = {}
    """Totals by arm that were stored without buckets. They are reported, and are in no interval."""
    number: int = 0
    """How often it has started afresh."""
    in_both_arms: int = 0
    """People who have been both treated and held out."""
    unknown_arms: list[str] = []

    def add(self, outcome: SessionOutcome, share: float, user: Buyer | None = None) -> None:
        """A session with no `user` is a person of its own."""
        # Once nobody is held out, the treated arm would fill with traffic that the other never had.
        if self.share and not share:
            return
        # Arms that were filled in other proportions would differ by when their traffic came.
        if self.share not in (None, share):
            self.buckets = {}
            self.earlier = {}
            self.number += 1
            self.in_both_arms = 0
            self.unknown_arms = []
        self.share = share
        bucket = fingerprint("bucket", outcome.user or outcome.session) % _BUCKETS
        seen = user or Buyer()
        for arm, totals in outcome.arms.items():
            if arm in ARMS:
                is_new = totals.sessions > 0 and seen.is_new_to(arm, self.number)
                self.in_both_arms += is_new and arm in (TREATED, HELD_OUT) and {TREATED, HELD_OUT} <= {*seen.counted_in}
                totals = totals._replace(people=is_new if user else totals.sessions)
                sums = self.buckets.setdefault(arm, {}).get(bucket) or ArmTotals()
                self.buckets[arm][bucket] = [sum(pair) for pair in zip(sums, totals, strict=True)]
            elif arm:
                self.unknown_arms = sorted({*self.unknown_arms, printable(arm[:_ARM_CHARS])})[:_UNKNOWN_ARMS]

    def totals(self) -> dict[str, ArmTotals]:
        arms = sorted(self.buckets.keys() | self.earlier.keys())
        return {arm: ArmTotals(*(self._sums(arm).sum(0) + self.earlier.get(arm, 0)).tolist()) for arm in arms}

    def gain(self, measure: str, per: str) -> Interval | None:
        """How much higher one total over another is for the treated. The 95% holds however often this is asked."""
        means = []
        spreads = []
        sizes = []
        nonzero = 0
        for arm in (TREATED, HELD_OUT):
            sums = self._sums(arm)
            values = sums[:, _COLUMN[measure]]
            units = sums[:, _COLUMN[per]]
            if (filled := np.count_nonzero(units)) < _FEWEST_BUCKETS:
                return None
            means.append(values.sum() / units.sum())
            sizes.append(units.sum())
            spreads.append(((values - means[-1] * units) ** 2).sum() / units.sum() * filled / (filled - 1))
            nonzero += int(np.count_nonzero(values))
        if nonzero < _FEWEST_BUCKETS:
            return None
        mean = float(means[0] - means[1])
        # An arm that has had no conversion yet shows no spread, so neither is taken to vary less than both together.
        variance = (np.maximum(spreads, np.average(spreads, weights=sizes)) / sizes).sum()
        margin = math.sqrt(variance) * self._standard_errors(_ERROR_RATE)
        return Interval(mean, mean - margin, mean + margin)

    def odd_share(self, expected: float) -> float | None:
        """The holdout's share of the people, if chance cannot explain how far it is from the expected one."""
        treated, held = (self._sums(arm)[:, _COLUMN["people"]] for arm in (TREATED, HELD_OUT))
        if not 0 < expected < 1 or np.count_nonzero(treated + held) < _FEWEST_BUCKETS:
            return None
        excess = (1 - expected) * held - expected * treated
        # While few are held out, the spread between the buckets understates what chance can do.
        variance = max(_BUCKETS * excess.var(ddof=1), expected * (1 - expected) * ((treated + held) > 0).sum())
        is_odd = abs(excess.sum()) > math.sqrt(variance) * self._standard_errors(_SIZE_ERROR_RATE)
        return float(held.sum() / (held + treated).sum()) if is_odd else None

    def _sums(self, arm: str) -> Floats:
        sums = np.zeros((_BUCKETS, len(_COLUMN)))
        for bucket, row in self.buckets.get(arm, {}).items():
            sums[bucket] = row
        return sums

    def _standard_errors(self, error_rate: float) -> float:
        """The width of an asymptotic confidence sequence (Waudby-Smith and others, 2021), in the place of 1.96."""
        sessions = sum(self._sums(arm)[:, _COLUMN["sessions"]].sum() for arm in (TREATED, HELD_OUT))
        scale = -2 * math.log(error_rate)
        progress = max(sessions, 1) * (scale + math.log(scale + 1)) / _PLANNED_SESSIONS
        return math.sqrt(2 * (progress + 1) / progress * math.log(math.sqrt(progress + 1) / error_rate))
