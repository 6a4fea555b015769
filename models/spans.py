"""Sets of times, such as those in which an app had traffic."""

from typing import Final

from msgspec import Struct

from models.events import NEVER, NO_TIME
from models.options import DAY

SILENCE_MS: Final = DAY
"""An app that goes for longer than this without traffic is silent, and that time ages nothing."""
# Past this number the two earliest spans become one.
_MOST_SPANS: Final = 64


class Spans(Struct, array_like=True, gc=False):
    """The same times give the same spans, in whatever order they are added."""

    bounds: list[tuple[int, int]] = []
    """The first and last time of each span, in order."""

    def add(self, first_ms: int, last_ms: int, gap_ms: int = SILENCE_MS) -> None:
        """Spans that are at most `gap_ms` apart become one."""
        bounds = self.bounds
        if bounds and bounds[-1][0] <= first_ms <= bounds[-1][1] + gap_ms:
            if last_ms > bounds[-1][1]:
                bounds[-1] = bounds[-1][0], last_ms
            return
        near = [span for span in bounds if span[0] - gap_ms <= last_ms and first_ms <= span[1] + gap_ms]
        firsts, lasts = zip((first_ms, last_ms), *near, strict=True)
        self.bounds = sorted([(min(firsts), max(lasts)), *(span for span in bounds if span not in near)])
        if len(self.bounds) > _MOST_SPANS:
            self.bounds[:2] = [(self.bounds[0][0], self.bounds[1][1])]

    def __contains__(self, time_ms: int) -> bool:
        return any(first_ms <= time_ms <= last_ms for first_ms, last_ms in self.bounds)

    def elapsed_ms(self, from_ms: int, to_ms: int) -> int:
        """How much of the time between these two it holds. That is negative if `to_ms` is the earlier."""
        total_ms = 0
        for first_ms, last_ms in self.bounds:
            total_ms += min(max(to_ms, first_ms), last_ms) - min(max(from_ms, first_ms), last_ms)
        return total_ms

    def start_of_last(self, length_ms: int) -> int:
        """The time after which it holds just so much, or `NO_TIME` if it holds less in all."""
        for first_ms, last_ms in reversed(self.bounds):
            if length_ms <= last_ms - first_ms:
                return last_ms - length_ms
            length_ms -= last_ms - first_ms
        return NO_TIME


ALWAYS: Final = Spans([(NO_TIME, NEVER)])
