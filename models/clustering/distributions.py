"""Clusters that are distributions over keywords, merged while they resemble each other."""

import numpy as np
from scipy.special import entr

from models.arrays import Floats


def jensen_shannon(one: Floats, others: Floats) -> Floats:
    """The divergence in bits from one distribution to each of the others: 0 if equal, 1 if they share nothing."""
    return np.asarray((entr((one + others) / 2).sum(-1) - (entr(one).sum() + entr(others).sum(-1)) / 2) / np.log(2))


def merge_similar(counts: Floats, limit: float) -> list[list[int]]:
    """Merges the two rows of keyword counts that diverge least, until all diverge by the limit or more."""
    counts, groups = counts.copy(), {row: [row] for row in range(len(counts))}
    shares = counts / counts.sum(1, keepdims=True)
    apart = np.array([jensen_shannon(row, shares) for row in shares]) + np.diag(np.full(len(counts), np.inf))
    while apart.min() < limit:
        keep, drop = sorted(divmod(int(apart.argmin()), len(counts)))
        groups[keep] += groups.pop(drop)
        counts[keep] += counts[drop]
        shares[keep] = counts[keep] / counts[keep].sum()
        apart[drop] = apart[:, drop] = np.inf
        others = [row for row in groups if row != keep]
        apart[keep, others] = apart[others, keep] = jensen_shannon(shares[keep], shares[others])
    return list(groups.values())
