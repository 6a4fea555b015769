"""Compares two groupings of the same things."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from math import comb
from statistics import mean


def adjusted_rand(first: Sequence[Hashable], second: Sequence[Hashable]) -> float:
    """1 for the same grouping, and 0 for one no closer than chance. Each item is given as the name of its group."""
    of_first, of_second = _pairs_together(first), _pairs_together(second)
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
