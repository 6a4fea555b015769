"""k-means, its bisecting form, and fuzzy c-means."""

from collections.abc import Iterator
from typing import Final

import numpy as np
from numpy.random import Generator

from models.arrays import Floats, Ints

_MAX_STEPS: Final = 30
_RESTARTS: Final = 3
FUZZINESS: Final = 1.2
"""The usual 2 pulls every centre to the same point when, as with text, all distances are much alike."""


def squared_distances(points: Floats, centres: Floats) -> Floats:
    return np.asarray(np.maximum((points**2).sum(1)[:, None] - 2 * points @ centres.T + (centres**2).sum(1), 0))


def nearest(points: Floats, centres: Floats) -> Ints:
    return np.asarray(squared_distances(points, centres).argmin(1))


def squared_error(points: Floats, weights: Floats, centres: Floats) -> float:
    return float(weights @ squared_distances(points, centres).min(1))


def seeded_centres(points: Floats, weights: Floats, count: int, random: Generator) -> Floats:
    """k-means++. Gives fewer than asked for if there are not that many different points."""
    centres, chances = points[:0], weights
    while len(centres) < count and chances.sum() > 1e-9:
        centres = np.vstack([centres, points[random.choice(len(points), p=chances / chances.sum())]])
        chances = weights * squared_distances(points, centres).min(1)
    return centres


def settle(points: Floats, weights: Floats, centres: Floats) -> Floats:
    """Lloyd's steps, until no point changes sides. A centre that loses all its points is dropped."""
    sides = None
    for _ in range(_MAX_STEPS):
        before, sides = sides, nearest(points, centres)
        if before is not None and (before == sides).all():
            break
        shares = (np.unique(sides)[:, None] == sides) * weights
        centres = shares @ points / shares.sum(1, keepdims=True)
    return centres


def kmeans(points: Floats, weights: Floats, count: int, random: Generator) -> Floats:
    """The centres of the best of a few starts."""
    tries = [settle(points, weights, seeded_centres(points, weights, count, random)) for _ in range(_RESTARTS)]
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
        sides = nearest(points[worst], kmeans(points[worst], weights[worst], 2, random))
        if not sides.any():
            return
        parts += [worst[sides == 0], worst[sides == 1]]


def memberships(points: Floats, centres: Floats, fuzziness: float = FUZZINESS) -> Floats:
    """How much each point belongs to each centre: in proportion to distance^(−2/(m−1))."""
    closeness = (squared_distances(points, centres) + 1e-12) ** (-1 / (fuzziness - 1))
    return np.asarray(closeness / closeness.sum(1, keepdims=True))


def fuzzy_means(points: Floats, weights: Floats, centres: Floats, fuzziness: float = FUZZINESS) -> Floats:
    for _ in range(_MAX_STEPS):
        shares = (memberships(points, centres, fuzziness) ** fuzziness).T * weights
        before, centres = centres, shares @ points / shares.sum(1, keepdims=True)
        if np.abs(centres - before).max() < 1e-4:
            break
    return centres
