"""Classified average precision: how well a grouping serves one session, judged by its clicks alone."""

from collections import Counter
from collections.abc import Hashable, Sequence
from math import comb
from typing import NamedTuple


class Cap(NamedTuple):
    vap: float
    """Average precision inside the group that has most of the clicks."""
    risk: float
    """The share of pairs of clicked results that are in different groups."""

    def cap(self, gamma: float) -> float:
        return float(self.vap * (1 - self.risk) ** gamma)


def cap(groups: Sequence[Hashable], clicked: Sequence[int]) -> Cap:
    """Takes each listed result's group, and the positions clicked. One click has no pairs, so it rewards any split."""
    clicks = Counter(groups[position] for position in clicked)
    most = max(clicks.values())
    vap = max(_average_precision(groups, clicked, group) for group, count in clicks.items() if count == most)
    pairs = comb(len(clicked), 2)
    return Cap(vap, 1 - sum(comb(count, 2) for count in clicks.values()) / pairs if pairs else 0.0)


def _average_precision(groups: Sequence[Hashable], clicked: Sequence[int], group: Hashable) -> float:
    ranks = [groups[: position + 1].count(group) for position in sorted(clicked) if groups[position] == group]
    return sum(hits / rank for hits, rank in enumerate(ranks, 1)) / len(ranks)
