"""A query's latest clicked pages: the bounded, fading summary that macro steps work on."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Final

from msgspec import Struct

from models.goals.mixture.sample import Pattern
from models.goals.pseudo_documents import NOTHING_EARLIER, Earlier

MAX_PAGES: Final = 1000
_MAX_CELLS: Final = 7500
_AGE_STEPS: Final = 16
_FADED_AWAY: Final = 8 * _AGE_STEPS


class Remembered(Struct, gc=False):
    pattern: Pattern
    earlier: Earlier
    born: int
    """The window's age when it came, in sixteenths of a half-life."""

    @property
    def shown(self) -> tuple[int, ...]:
        return self.pattern[0]

    @property
    def clicked(self) -> tuple[int, ...]:
        return self.pattern[1]


class StoredWindow(Struct, array_like=True, gc=False):
    age: float = 0.0
    lists: list[tuple[int, ...]] = []
    pages: list[tuple[int, tuple[int, ...], Earlier, int]] = []


class Window:
    """Equal lists are stored once, so a query whose list keeps changing remembers fewer pages."""

    def __init__(self, stored: StoredWindow, max_pages: int = MAX_PAGES, max_cells: int = _MAX_CELLS) -> None:
        self._max_pages, self._max_cells = max_pages, max_cells
        self._age = stored.age
        self._pages: deque[Remembered] = deque()
        self._lists: dict[tuple[int, ...], int] = {}
        self._cells = 0
        for number, clicked, earlier, born in stored.pages:
            self._append(Remembered((stored.lists[number], clicked), earlier, born))

    def __len__(self) -> int:
        return len(self._pages)

    def __iter__(self) -> Iterator[tuple[Remembered, float]]:
        """Each page with its weight, oldest first."""
        born = [page.born for page in self._pages]
        weights = {age: min(1.0, 2 ** ((age - self._age) / _AGE_STEPS)) for age in set(born)}
        return zip(self._pages, map(weights.__getitem__, born), strict=True)

    def latest(self) -> list[Pattern]:
        return [page.pattern for page in self._pages]

    def patterns(self) -> dict[Pattern, float]:
        """The summed weight of each distinct page."""
        weights: dict[Pattern, float] = {}
        for page, weight in self:
            weights[page.pattern] = weights.get(page.pattern, 0.0) + weight
        return weights

    def add(self, pattern: Pattern, earlier: Earlier = NOTHING_EARLIER) -> None:
        self._append(Remembered(pattern, earlier, round(self._age)))
        while len(self._pages) > self._max_pages or self._cells > self._max_cells:
            self._drop_oldest()

    def fade(self, factor: float) -> None:
        self._age -= _AGE_STEPS * math.log2(max(factor, 1e-9))
        while self._pages and self._age - self._pages[0].born > _FADED_AWAY:
            self._drop_oldest()

    def snapshot(self) -> StoredWindow:
        numbers = {shown: number for number, shown in enumerate(self._lists)}
        pages = [(numbers[page.pattern[0]], page.pattern[1], page.earlier, page.born) for page in self._pages]
        return StoredWindow(self._age, list(numbers), pages)

    def _append(self, page: Remembered) -> None:
        self._pages.append(page)
        shown = page.pattern[0]
        uses = self._lists[shown] = self._lists.get(shown, 0) + 1
        self._cells += _size(page) + (len(shown) if uses == 1 else 0)

    def _drop_oldest(self) -> None:
        page = self._pages.popleft()
        shown = page.pattern[0]
        self._cells -= _size(page)
        uses = self._lists[shown] = self._lists[shown] - 1
        if not uses:
            del self._lists[shown]
            self._cells -= len(shown)


def _size(page: Remembered) -> int:
    return 4 + len(page.pattern[1]) + len(page.earlier.clicked) + len(page.earlier.skipped)
