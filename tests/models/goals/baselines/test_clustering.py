import math

import numpy as np
import pytest
from numpy.random import default_rng

from models.goals.baselines.clustering import (
    balanced_bic,
    bisections,
    cuckoo_search,
    fuzzy_means,
    jensen_shannon,
    kmeans,
    memberships,
    merge_similar,
)


def column(*values):
    return np.array(values, float)[:, None]


def flat(centres):
    return sorted(centres.ravel())


def test_kmeans_centres_are_weighted_means():
    assert flat(kmeans(column(0, 4, 20, 22), np.array([3.0, 1, 1, 1]), 2, default_rng(0))) == [1, 21]


def test_kmeans_makes_no_more_centres_than_there_are_different_points():
    assert flat(kmeans(column(1, 1, 5), np.ones(3), 5, default_rng(0))) == [1, 5]


def test_bisecting_halves_the_cluster_with_the_largest_error():
    steps = bisections(column(0, 2, 100, 110), np.ones(4), 3, default_rng(0))
    assert [flat(centres) for centres in steps] == [[53], [1, 105], [1, 100, 110]]


def test_fuzzy_membership_by_hand():
    assert memberships(column(1), column(0, 3), fuzziness=2)[0] == pytest.approx([0.8, 0.2])


def test_a_point_between_two_fuzzy_centres_pulls_on_both():
    low, high = flat(fuzzy_means(column(-1, 0, 1), np.ones(3), column(-1, 1), fuzziness=2))
    own = (1 + high) ** 2 / ((1 + high) ** 2 + (1 - high) ** 2)
    assert (
        -low
        == pytest.approx(high)
        == pytest.approx((own**2 - (1 - own) ** 2) / (own**2 + (1 - own) ** 2 + 0.25), abs=1e-3)
    )


def test_balanced_bic_by_hand():
    points = column(0, 2, 10, 12)
    assert balanced_bic(points, np.ones(4), column(1, 11)) == pytest.approx(
        4 * math.log(4 / (4 * 10)) + 2 * math.log(4)
    )
    assert balanced_bic(points, np.ones(4), column(6)) == math.inf


def test_cuckoo_search_finds_the_number_of_clusters():
    random = default_rng(1)
    points = np.repeat(np.eye(20)[:4] * 10, 10, 0) + random.normal(0, 0.5, (40, 20))
    assert len(cuckoo_search(points, np.ones(40), 8, random)) == 4


def test_jensen_shannon_by_hand():
    others = np.array([[1, 0], [0, 1], [0.5, 0.5]])
    assert jensen_shannon(np.array([1.0, 0]), others) == pytest.approx([0, 1, 0.811278 - 0.5], abs=1e-6)


def test_distributions_merge_until_none_are_alike():
    assert merge_similar(np.array([[4.0, 1, 0], [0, 0, 3], [1, 1, 0], [0, 1, 9]]), 0.3) == [[0, 2], [1, 3]]
