"""Picks the first clicks that are sent on at once, ahead of their pages."""

from collections import Counter
from typing import Final

from models.options import SECOND

_SPAN_MS: Final = 10 * SECOND
_BUSY: Final = 3
_MOST: Final = 12
_MAX_QUERIES: Final = 100_000


class BusyQueries:
    """A quiet query gains nothing by haste, and a very busy one needs only a sample."""

    def __init__(self, partitions: int) -> None:
        self._span_ms = _SPAN_MS * partitions
        self._until_ms = 0
        self._now = Counter[tuple[str, str]]()
        self._before = Counter[tuple[str, str]]()

    def takes(self, app: str, query: str, clock_ms: int) -> bool:
        if clock_ms >= self._until_ms or len(self._now) > _MAX_QUERIES:
            self._before = self._now if clock_ms < self._until_ms + self._span_ms else Counter()
            self._now, self._until_ms = Counter(), clock_ms + self._span_ms
        name = app, query
        count = self._now[name] = self._now.get(name, 0) + 1
        return count <= _MOST and (count > _BUSY or self._before.get(name, 0) >= _BUSY)
