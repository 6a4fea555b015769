"""Clustering of the weighted rows of a matrix: k-means and its variants, merging by divergence, and cuckoo search."""

import math
from collections.abc import Iterator
from typing import Final

import numpy as np
from numpy.random import Generator
from scipy.special import entr

from models.arrays import Floats, Ints

# More steps and restarts find slightly better centres, and make each refit slower.
_MAX_STEPS: Final = 30
_RESTARTS: Final = 3
# The usual value of 2 pulls all centres to one point when, as with text, all distances are much alike.
FUZZINESS: Final = 1.2
# The population, the rounds, and the chance in each round that the worst solution is replaced. They are small because
# the search runs at every refit.
_NESTS: Final = 5
_GENERATIONS: Final = 8
_ABANDON_CHANCE: Final = 0.25


def squared_distances(points: Floats, centres: Floats) -> Floats:
    return np.asarray(np.maximum((points**2).sum(1)[:, None] - 2 * points @ centres.T + (centres**2).sum(1), 0))


def nearest(points: Floats, centres: Floats) -> Ints:
    return np.asarray(squared_distances(points, centres).argmin(1))


def squared_error(points: Floats, weights: Floats, centres: Floats) -> float:
    return float(weights @ squared_distances(points, centres).min(1))


def seeded_centres(points: Floats, weights: Floats, count: int, random: Generator) -> Floats:
    """k-means++. Gives fewer than asked for if there are not that many different points."""
    centres = points[:0]
    chances = weights
    while len(centres) < count and chances.sum() > 1e-9:
        centres = np.vstack([centres, points[random.choice(len(points), p=chances / chances.sum())]])
        chances = weights * squared_distances(points, centres).min(1)
    return centres


def lloyd(points: Floats, weights: Floats, centres: Floats) -> Floats:
    """Lloyd's algorithm, run until no point changes cluster. A centre that loses all its points is dropped."""
    labels = None
    for _ in range(_MAX_STEPS):
        before = labels
        labels = nearest(points, centres)
        if before is not None and (before == labels).all():
            break
        shares = (np.unique(labels)[:, None] == labels) * weights
        centres = shares @ points / shares.sum(1, keepdims=True)
    return centres


def kmeans(points: Floats, weights: Floats, count: int, random: Generator) -> Floats:
    """The centres of the best of a few starts."""
    tries = [lloyd(points, weights, seeded_centres(points, weights, count, random)) for _ in range(_RESTARTS)]
    return min(tries, key=lambda centres: squared_error(points, weights, centres))


def bisections(points: Floats, weights: Floats, most: int, random: Generator) -> Iterator[Floats]:
    """The centres for 1, 2, ... clusters. Each step halves the cluster with the largest squared error."""
    parts = [np.arange(len(points))]
    while True:
        centres = np.array([np.average(points[part], 0, weights[part]) for part in parts])
        yield centres
        errors = [squared_error(points[part], weights[part], centres[[n]]) for n, part in enumerate(parts)]
        if len(parts) == most or max(errors) < 1e-9:
            return
        worst = parts.pop(errors.index(max(errors)))
        labels = nearest(points[worst], kmeans(points[worst], weights[worst], 2, random))
        if not labels.any():
            return
        parts += [worst[labels == 0], worst[labels == 1]]


def memberships(points: Floats, centres: Floats, fuzziness: float = FUZZINESS) -> Floats:
    """How much each point belongs to each centre: in proportion to distance^(−2/(m−1))."""
    closeness = (squared_distances(points, centres) + 1e-12) ** (-1 / (fuzziness - 1))
    return np.asarray(closeness / closeness.sum(1, keepdims=True))


def fuzzy_means(points: Floats, weights: Floats, centres: Floats, fuzziness: float = FUZZINESS) -> Floats:
    for _ in range(_MAX_STEPS):
        shares = (memberships(points, centres, fuzziness) ** fuzziness).T * weights
        before = centres
        centres = shares @ points / shares.sum(1, keepdims=True)
        if np.abs(centres - before).max() < 1e-4:
            break
    return centres


def jensen_shannon(one: Floats, others: Floats) -> Floats:
    """The divergence in bits from one distribution to each of the others: 0 if equal, 1 if they share nothing."""
    return np.asarray((entr((one + others) / 2).sum(-1) - (entr(one).sum() + entr(others).sum(-1)) / 2) / np.log(2))


def merge_similar(counts: Floats, limit: float) -> list[list[int]]:
    """Merges the two rows of keyword counts that diverge least, until all diverge by the limit or more."""
    counts = counts.copy()
    groups = {row: [row] for row in range(len(counts))}
    shares = counts / counts.sum(1, keepdims=True)
    distances = np.array([jensen_shannon(row, shares) for row in shares]) + np.diag(np.full(len(counts), np.inf))
    while distances.min() < limit:
        keep, drop = sorted(divmod(int(distances.argmin()), len(counts)))
        groups[keep] += groups.pop(drop)
        counts[keep] += counts[drop]
        shares[keep] = counts[keep] / counts[keep].sum()
        distances[drop] = distances[:, drop] = np.inf
        others = [row for row in groups if row != keep]
        distances[keep, others] = distances[others, keep] = jensen_shannon(shares[keep], shares[others])
    return list(groups.values())


def balanced_bic(points: Floats, weights: Floats, centres: Floats) -> float:
    """n·ln(SSE / (n·ADBC)) + k·ln n, where ADBC is the mean distance between centres. Lower is better.

    It is undefined for one cluster, which scores infinity.
    """
    count = len(centres)
    size = float(weights.sum())
    if count < 2:
        return math.inf
    distances = np.sqrt(squared_distances(centres, centres))[np.triu_indices(count, 1)].mean()
    error = max(squared_error(points, weights, centres), 1e-9)
    return size * math.log(error / (size * max(distances, 1e-9))) + count * math.log(max(size, 1))


def cuckoo_search(points: Floats, weights: Floats, most: int, random: Generator) -> Floats:
    """Searches over k-means solutions ("nests") for the best Balanced BIC, and so chooses k too.

    It gives from 2 to `most` centres, or one if all points are the same.
    """

    def scored(centres: Floats) -> tuple[float, Floats]:
        converged = lloyd(points, weights, centres)
        return balanced_bic(points, weights, converged), converged

    def new_nest() -> tuple[float, Floats]:
        return scored(seeded_centres(points, weights, int(random.integers(2, most + 1)), random))

    nests = [new_nest() for _ in range(_NESTS)]
    for _ in range(_GENERATIONS):
        for _, centres in list(nests):
            grow = len(centres) <= 2 or (len(centres) < most and random.random() < 0.5)
            egg = scored((_split(points, weights, centres, random) if grow else _merge(centres))[:most])
            host = random.integers(_NESTS)
            if egg[0] < nests[host][0]:
                nests[host] = egg
        nests.sort(key=lambda nest: nest[0])
        if random.random() < _ABANDON_CHANCE:
            nests[-1] = new_nest()
    return min(nests, key=lambda nest: nest[0])[1]


def _split(points: Floats, weights: Floats, centres: Floats, random: Generator) -> Floats:
    """Puts two centres in the place of the loosest cluster's."""
    labels = nearest(points, centres)
    loosest = np.bincount(labels, weights * squared_distances(points, centres).min(1)).argmax()
    halves = seeded_centres(points[labels == loosest], weights[labels == loosest], 2, random)
    return np.vstack([np.delete(centres, loosest, 0), halves])


def _merge(centres: Floats) -> Floats:
    """Puts one centre in the place of the closest two."""
    distances = squared_distances(centres, centres) + np.diag(np.full(len(centres), np.inf))
    pair = list(divmod(int(distances.argmin()), len(centres)))
    return np.vstack([np.delete(centres, pair, 0), centres[pair].mean(0)])
