"""Measures of one ranking. Each takes whether each result, from the top, was good."""

import math
from collections.abc import Sequence


def average_precision(good: Sequence[bool]) -> float:
    ranks = [rank for rank, hit in enumerate(good, 1) if hit]
    return sum(hits / rank for hits, rank in enumerate(ranks, 1)) / len(ranks)


def reciprocal_rank(good: Sequence[bool]) -> float:
    return 1 / (good.index(True) + 1)


def ndcg(good: Sequence[bool]) -> float:
    discounts = [1 / math.log2(rank + 1) for rank in range(1, len(good) + 1)]
    return sum(d for d, hit in zip(discounts, good, strict=True) if hit) / sum(discounts[: sum(good)])
