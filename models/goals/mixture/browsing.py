"""How an app's users browse, whatever they are looking for. Learned across its queries."""

from typing import Final, NamedTuple

import numpy as np
from msgspec import Struct, field

from models.arrays import Floats

RANKS: Final = 30
"""Results further down are taken to be looked at as often as the last of these."""

_USUAL_ATTENTION: Final = np.arange(1, RANKS + 1) ** -0.5
_USUAL_WANTED: Final = 0.65
_USUAL_UNWANTED: Final = 0.04
_USUAL_STOP: Final = 0.35
_USUAL_APPEAL_VARIANCE: Final = 0.08
_PRIOR_CLICKS: Final = 10.0
_MEMORY_SESSIONS: Final = 1500.0
_SMOOTHING: Final = np.exp(-0.5 * (np.subtract.outer(*[np.log(np.arange(1, RANKS + 1))] * 2) / 0.2) ** 2)


class Tally(NamedTuple):
    """What one query's fit says about browsing. First axes are (unwanted, wanted)."""

    clicks: Floats
    """By rank."""
    chances: Floats
    """By rank: how often a user got that far, times the result's appeal."""
    stops: Floats
    """After a first click, and after a later one."""
    stop_chances: Floats
    appeal: Floats
    """The summed variance of results' log appeal, and the number of results."""


class Habits(NamedTuple):
    attention: Floats
    """The chance of looking at each rank, relative to the first."""
    unwanted: float
    """The chance of clicking a result that one looks at and does not want."""
    wanted: float
    stops: Floats
    appeal_variance: float


class Browsing(Struct, array_like=True, dict=True):
    """Running averages of the queries' tallies: stepwise EM."""

    sessions: float = 0.0
    totals: list[float] = field(default_factory=lambda: [0.0] * (4 * RANKS + 10))

    def __post_init__(self) -> None:
        self._habits: Habits | None = None
        self._attention: list[float] = []

    def add(self, tally: Tally, of_sessions: float, new_sessions: float) -> None:
        """A query is fitted again and again, so its tally counts only for the sessions that are new."""
        # Early tallies were made with guessed habits, so they are forgotten faster.
        keep = np.exp(-new_sessions / min(_MEMORY_SESSIONS, 100 + self.sessions / 4))
        self.include(tally, new_sessions / of_sessions, keep)
        self.sessions += new_sessions

    def include(self, tally: Tally, weight: float = 1.0, keep: float = 1.0) -> None:
        flat = np.concatenate([part.ravel() for part in tally])
        self.totals = (np.array(self.totals) * keep + flat * weight).tolist()
        self._habits, self._attention = None, []

    def habits(self) -> Habits:
        if self._habits is None:
            self._habits = self._estimate()
        return self._habits

    def attention(self) -> list[float]:
        if not self._attention:
            self._attention = self.habits().attention.tolist()
        return self._attention

    def _estimate(self) -> Habits:
        totals = np.array(self.totals)
        clicks, chances = totals[: 4 * RANKS].reshape(2, 2, RANKS)
        stops, stop_chances = totals[4 * RANKS : -2].reshape(2, 2, 2)
        usual, attention = np.array([_USUAL_UNWANTED, _USUAL_WANTED]), _USUAL_ATTENTION
        for _ in range(3):
            rates = usual * (clicks.sum(1) + _PRIOR_CLICKS) / (usual * (chances @ attention) + _PRIOR_CLICKS)
            expected = _SMOOTHING @ (rates @ chances * _USUAL_ATTENTION)
            attention = _USUAL_ATTENTION * (_SMOOTHING @ clicks.sum(0) + _PRIOR_CLICKS) / (expected + _PRIOR_CLICKS)
        wanted = float(np.clip(rates[1] * attention[0], 0.2, 0.85))
        return Habits(
            np.minimum(attention / attention[0], 1.0),
            float(np.clip(rates[0] * attention[0], 0.01, wanted / 8)),
            wanted,
            (stops + 3 * _USUAL_STOP) / (stop_chances + 3),
            float(np.clip((totals[-2] + 5 * _USUAL_APPEAL_VARIANCE) / (totals[-1] + 5), 0.03, 1.0)),
        )
