"""How each of an app's most shown results fares, whatever the query."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Final

import numpy as np

from models.keys import fingerprint
from models.ranking.features import log_lift

MAX_RESULTS: Final = 20_000
_PRIOR_CLICKS: Final = 0.5


def result_key(name: str) -> int:
    return fingerprint(name) >> 32


class Popularity:
    def __init__(self, stored: bytes = b"") -> None:
        rows = np.frombuffer(stored).reshape(-1, 3).tolist()
        self._counts = {int(key): [satisfied, looks] for key, satisfied, looks in rows[1:]}
        self._satisfied, self._looks = rows[0][1:] if rows else (0.0, 0.0)

    def __len__(self) -> int:
        return len(self._counts)

    def columns(self, keys: Sequence[int]) -> list[tuple[float, float]]:
        """Each result's satisfied clicks against those expected, and how much it has been shown."""
        usual, counts = (self._satisfied + 0.1) / (self._looks + 1), map(self._counts.get, keys)
        return [(log_lift(c[0], c[1], usual, _PRIOR_CLICKS), math.log1p(c[1]) / 2) if c else (0.0, 0.0) for c in counts]

    def update(self, keys: Sequence[int], good: Sequence[int], attention: Sequence[float]) -> None:
        for position, (key, looks) in enumerate(zip(keys, attention, strict=False)):
            counts = self._counts.setdefault(key, [0.0, 0.0])
            counts[0] += position in good
            counts[1] += looks
            self._satisfied += position in good
            self._looks += looks
        if len(self._counts) > MAX_RESULTS:
            # What stays is faded, so that results that are no longer shown leave in their turn.
            kept = sorted(self._counts.items(), key=lambda item: -item[1][1] - 5 * item[1][0])[: MAX_RESULTS // 2]
            self._counts = {key: [0.8 * satisfied, 0.8 * looks] for key, (satisfied, looks) in kept}

    def snapshot(self) -> bytes:
        counts = np.fromiter(chain([self._satisfied, self._looks], *self._counts.values()), float).reshape(-1, 2)
        return np.column_stack([[0, *self._counts], counts]).tobytes()
