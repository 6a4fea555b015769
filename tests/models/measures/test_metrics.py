import math

import pytest

from models.measures.metrics import (
    adjusted_rand,
    average_precision,
    cap,
    ndcg,
    precision_and_recall,
    reading_effort,
    reciprocal_rank,
)


def test_measures_by_hand():
    good = [False, True, False, True]
    assert (average_precision(good), reciprocal_rank(good)) == (0.5, 0.5)
    assert ndcg(good) == pytest.approx((1 / math.log2(3) + 1 / math.log2(5)) / (1 + 1 / math.log2(3)))


def test_cap_by_hand():
    score = cap("abaabba", [2, 4, 6])
    assert score == pytest.approx(((1 / 2 + 2 / 4) / 2, 2 / 3))
    assert score.cap(0.7) == pytest.approx(0.5 * (1 / 3) ** 0.7)
    assert cap("aaaa", [1, 3]) == (0.5, 0)


def test_adjusted_rand_by_hand():
    assert adjusted_rand("aaabbb", "xxyyzz") == pytest.approx((2 - 1.2) / (4.5 - 1.2))
    assert adjusted_rand("aab", "yyx") == adjusted_rand("aaa", "bbb") == 1


def test_precision_and_recall_by_hand():
    assert precision_and_recall([set("abc"), set("d")], [set("abx"), set("cy")]) == pytest.approx((1 / 3, 1 / 3))


def test_reading_effort_by_hand():
    assert reading_effort([["a", "x"], ["b", "y", "z"]], ["w"], set("xyz")) == 2 + 2
    assert reading_effort([["a"]], ["b", "w"], {"w"}) == 2 + 2
