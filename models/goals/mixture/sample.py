"""A query's recent clicked pages, as arrays: a row for each distinct page, and a column for each result."""

from collections.abc import Collection, Mapping
from functools import cache
from math import comb
from typing import Final

import numpy as np

from models.goals.mixture.browsing import RANKS

Pattern = tuple[tuple[int, ...], tuple[int, ...]]
"""The slots shown, and the positions clicked from the top down."""

_TELLING_SHARE: Final = 0.1


class Sample:
    def __init__(self, patterns: Mapping[Pattern, float], known: Collection[int]) -> None:
        """Results that are not `known` any more are left out, and so are pages with no other click."""
        kept = [p for p in patterns if any(p[0][position] in known for position in p[1])]
        lists = {shown: n for n, shown in enumerate(dict.fromkeys(shown for shown, _ in kept))}
        self.slots = sorted({slot for shown in lists for slot in shown if slot in known})
        column = {slot: n for n, slot in enumerate(self.slots)}
        width = len(column)
        # One spare column takes the unknown results.
        positions = np.full((len(lists), width + 1), -1)
        for shown, row in lists.items():
            positions[row, [column.get(slot, width) for slot in shown]] = range(len(shown))
        clicked = np.zeros((len(kept), width + 1), bool)
        clicks = [(row, column.get(shown[n], width)) for row, (shown, hits) in enumerate(kept) for n in hits]
        clicked[tuple(np.array(clicks, np.intp).reshape(-1, 2).T)] = True
        position = positions[[lists[shown] for shown, _ in kept], :width]

        self.weight = np.array([patterns[pattern] for pattern in kept])
        self.shown = position >= 0
        self.rank = np.clip(position, 0, RANKS - 1)
        self.clicked = clicked[:, :width]
        last = np.where(self.clicked, position, -1).max(1, keepdims=True, initial=-1)
        first = np.where(self.clicked, position, 2**31).min(1, keepdims=True, initial=2**31)
        self.last = self.shown & (position == last)
        self.later = self.clicked & (position > first)
        self.below = position > last
        """Under the last click: seen only by a user who went on."""
        self.telling = min(1.0, self.weight @ self.later.any(1) / max(self.weight.sum(), 1e-9) / _TELLING_SHARE)
        """From 0 to 1: whether enough pages have several clicks to show what is wanted together."""
        self.at_random = np.array([chance_at_random(len(shown), len(hits)) for shown, hits in kept])


@cache
def chance_at_random(shown: int, clicks: int) -> float:
    """That a user who clicks blindly, a few times more often than many, clicks just these results."""
    return 1 / clicks / sum(1 / count for count in range(1, shown + 1)) / min(comb(shown, clicks), 10**100)
