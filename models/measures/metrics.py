"""Metrics of one ranking or one grouping. A ranking is given as whether each result, from the top, was good."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from math import comb
from statistics import mean
from typing import NamedTuple


def average_precision(good: Sequence[bool]) -> float:
    ranks = [rank for rank, hit in enumerate(good, 1) if hit]
    return sum(hits / rank for hits, rank in enumerate(ranks, 1)) / len(ranks)


def reciprocal_rank(good: Sequence[bool]) -> float:
    return 1 / (good.index(True) + 1)


def ndcg(good: Sequence[bool]) -> float:
    discounts = [1 / math.log2(rank + 1) for rank, hit in enumerate(good, 1) if hit]
    return sum(discounts) / sum(1 / math.log2(rank + 1) for rank in range(1, len(discounts) + 1))


class Cap(NamedTuple):
    """The two parts of classified average precision (CAP), which judges a grouping by one session's clicks."""

    vap: float
    """Average precision inside the group that has most of the clicks."""
    risk: float
    """The share of pairs of clicked results that are in different groups."""

    def cap(self, gamma: float) -> float:
        return float(self.vap * (1 - self.risk) ** gamma)


def cap(groups: Sequence[Hashable], clicked: Sequence[int]) -> Cap:
    """Takes each listed result's group, and the positions clicked.

    A single click has no risk, so it favours any split.
    """
    clicks = Counter(groups[position] for position in clicked)
    most = max(clicks.values())
    vap = max(_average_precision(groups, clicked, group) for group, count in clicks.items() if count == most)
    pairs = comb(len(clicked), 2)
    return Cap(vap, 1 - sum(comb(count, 2) for count in clicks.values()) / pairs if pairs else 0.0)


def _average_precision(groups: Sequence[Hashable], clicked: Sequence[int], group: Hashable) -> float:
    ranks = [groups[: position + 1].count(group) for position in sorted(clicked) if groups[position] == group]
    return sum(hits / rank for hits, rank in enumerate(ranks, 1)) / len(ranks)


def adjusted_rand(first: Sequence[Hashable], second: Sequence[Hashable]) -> float:
    """1 for the same grouping, and 0 for one no closer than chance. Each item is given as the name of its group."""
    of_first = _pairs_together(first)
    of_second = _pairs_together(second)
    by_chance = of_first * of_second / max(comb(len(first), 2), 1)
    most = (of_first + of_second) / 2
    if most == by_chance:
        return 1.0
    return (_pairs_together(zip(first, second, strict=True)) - by_chance) / (most - by_chance)


def precision_and_recall(true_groups: Iterable[set[str]], groups: Sequence[set[str]]) -> tuple[float, float]:
    """For a user who wants one true group and opens the group that has most of it: the means over true groups."""
    scores = []
    for wanted in true_groups:
        opened = max(groups, key=lambda group: (len(group & wanted), -len(group)), default=set[str]())
        scores.append((len(opened & wanted) / max(len(opened), 1), len(opened & wanted) / len(wanted)))
    return mean(precision for precision, _ in scores), mean(recall for _, recall in scores)


def _pairs_together(names: Iterable[Hashable]) -> int:
    return sum(comb(size, 2) for size in Counter(names).values())


def reading_effort(groups: Sequence[Sequence[str]], other: Sequence[str], wanted: set[str]) -> int:
    """The number of labels and results that a user reads, up to the first result that they want.

    They read labels down to the group with most of what they want, and open only that one. `other` comes last.
    """
    folders = [*groups, other]
    counts = [len(wanted.intersection(results)) for results in folders]
    opened = counts.index(max(counts))
    return opened + 1 + flat_effort(folders[opened], wanted)


def flat_effort(results: Sequence[str], wanted: set[str]) -> int:
    return next(rank for rank, name in enumerate(results, 1) if name in wanted)
