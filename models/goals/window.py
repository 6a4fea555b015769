"""A query's latest clicked pages: the bounded, fading summary that macro steps work on."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from typing import Final, NamedTuple

from msgspec import Struct

from models.goals.mixture.sample import Pattern
from models.goals.pseudo_documents import NOTHING_EARLIER, Earlier

MAX_PAGES: Final = 1000
_MAX_CELLS: Final = 7500
_AGE_STEPS: Final = 16
_FADED_AWAY: Final = 8 * _AGE_STEPS


class Remembered(NamedTuple):
    shown: tuple[int, ...]
    clicked: tuple[int, ...]
    """Positions, from the top down."""
    earlier: Earlier
    born: int
    """The window's age when it came, in sixteenths of a half-life."""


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
        self._lists: Counter[tuple[int, ...]] = Counter()
        self._cells = 0
        for number, clicked, earlier, born in stored.pages:
            self._append(Remembered(stored.lists[number], clicked, earlier, born))

    def __len__(self) -> int:
        return len(self._pages)

    def __iter__(self) -> Iterator[tuple[Remembered, float]]:
        """Each page with its weight, oldest first."""
        return ((page, min(1.0, 2 ** ((page.born - self._age) / _AGE_STEPS))) for page in self._pages)

    def latest(self) -> list[Pattern]:
        return [(page.shown, page.clicked) for page in self._pages]

    def patterns(self) -> dict[Pattern, float]:
        """The summed weight of each distinct page."""
        weights: dict[Pattern, float] = {}
        for page, weight in self:
            weights[page.shown, page.clicked] = weights.get((page.shown, page.clicked), 0.0) + weight
        return weights

    def add(self, shown: tuple[int, ...], clicked: tuple[int, ...], earlier: Earlier = NOTHING_EARLIER) -> Remembered:
        self._append(page := Remembered(shown, clicked, earlier, round(self._age)))
        while len(self._pages) > self._max_pages or self._cells > self._max_cells:
            self._drop_oldest()
        return page

    def fade(self, factor: float) -> None:
        self._age -= _AGE_STEPS * math.log2(max(factor, 1e-9))
        while self._pages and self._age - self._pages[0].born > _FADED_AWAY:
            self._drop_oldest()

    def snapshot(self) -> StoredWindow:
        numbers = {shown: number for number, shown in enumerate(self._lists)}
        pages = [(numbers[shown], clicked, earlier, born) for shown, clicked, earlier, born in self._pages]
        return StoredWindow(self._age, list(numbers), pages)

    def _append(self, page: Remembered) -> None:
        self._pages.append(page)
        uses = self._lists.get(page.shown, 0)
        self._cells += _size(page) + (0 if uses else len(page.shown))
        self._lists[page.shown] = uses + 1

    def _drop_oldest(self) -> None:
        page = self._pages.popleft()
        self._cells -= _size(page)
        self._lists[page.shown] -= 1
        if not self._lists[page.shown]:
            del self._lists[page.shown]
            self._cells -= len(page.shown)


def _size(page: Remembered) -> int:
    return 4 + len(page.clicked) + len(page.earlier.clicked) + len(page.earlier.skipped)
