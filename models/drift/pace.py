"""How busy search is, which decides how sure a drift alert must be."""

import math

from msgspec import Struct

from models.options import DAY, MINUTE


class Pace(Struct, array_like=True, gc=False):
    """Clicked pages over about the last day."""

    first_ms: int = 0
    last_ms: int = 0
    pages: float = 0.0

    def add(self, time_ms: int) -> None:
        if not self.pages:
            self.first_ms = self.last_ms = time_ms
        if time_ms > self.last_ms:
            self.pages *= math.exp((self.last_ms - time_ms) / DAY)
            self.last_ms = time_ms
        self.pages += 1

    def pages_a_day(self) -> float:
        return self.pages / -math.expm1(-max(self.last_ms - self.first_ms, MINUTE) / DAY)
