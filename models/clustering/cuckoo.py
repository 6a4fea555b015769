"""Cuckoo search over k-means solutions, which finds the number of clusters too."""

import math
from typing import Final

import numpy as np
from numpy.random import Generator

from models.arrays import Floats
from models.clustering.kmeans import nearest, seeded_centres, settle, squared_distances, squared_error

_NESTS: Final = 5
_GENERATIONS: Final = 8
_ABANDON_CHANCE: Final = 0.25


def balanced_bic(points: Floats, weights: Floats, centres: Floats) -> float:
    """n·ln(SSE / (n·ADBC)) + k·ln n, where ADBC is the mean distance between centres. Lower is better.

    It is undefined for one cluster, which scores infinity.
    """
    count, size = len(centres), float(weights.sum())
    if count < 2:
        return math.inf
    apart = np.sqrt(squared_distances(centres, centres))[np.triu_indices(count, 1)].mean()
    error = max(squared_error(points, weights, centres), 1e-9)
    return size * math.log(error / (size * max(apart, 1e-9))) + count * math.log(max(size, 1))


def cuckoo_search(points: Floats, weights: Floats, most: int, random: Generator) -> Floats:
    """The best nest's centres: from 2 to `most` of them, or one if all points are the same."""

    def scored(centres: Floats) -> tuple[float, Floats]:
        settled = settle(points, weights, centres)
        return balanced_bic(points, weights, settled), settled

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
    sides = nearest(points, centres)
    loosest = np.bincount(sides, weights * squared_distances(points, centres).min(1)).argmax()
    halves = seeded_centres(points[sides == loosest], weights[sides == loosest], 2, random)
    return np.vstack([np.delete(centres, loosest, 0), halves])


def _merge(centres: Floats) -> Floats:
    """Puts one centre in the place of the closest two."""
    apart = squared_distances(centres, centres) + np.diag(np.full(len(centres), np.inf))
    pair = list(divmod(int(apart.argmin()), len(centres)))
    return np.vstack([np.delete(centres, pair, 0), centres[pair].mean(0)])
