import math
from random import Random

import numpy as np
import pytest

from models.events import Impression
from models.goals.results import Usage
from models.goals.view import GoalView
from models.measures.metrics import average_precision, ndcg, reciprocal_rank
from models.pages import PageClick, PastPage
from models.ranking.controls import limited_order
from models.ranking.features import FEATURES, Feature, Situation, features, log_lift
from models.ranking.ranker import MAX_POPULAR_RESULTS, Pairwise, Popularity, StoredWeights


def test_the_features_of_one_result_by_hand():
    shown = Impression(0, "i", "q", ["x", "a", "b"], [0] * 3, ["d", "d", "e"])
    clicks = [PageClick(1, 1, False), PageClick(1, 2, False), PageClick(0, 3, True)]
    history = [PastPage(shown, clicks), PastPage(shown, [PageClick(2, 4, True)])]
    query = GoalView("", "q", usage=Usage(["a", "z"], [6, 3.9], [1, 3.9], [9, 40]))
    row = features(Situation(["new", "a"], [11, 12], lambda: ["", "d"], history, query))[1]
    ln, position = math.log, -math.log(12)
    assert {name: value for name, value in zip(FEATURES, row, strict=True) if value} == pytest.approx(
        {
            "engine_rank": position,
            "clickcount_url_total": ln(3),
            "clickcount_url_unsat": ln(3),
            "repeated_unsat": 1,
            "sat_click_urls": 0.2 * position * ln(3),
            "unsat_click_urls": 0.2 * position * ln(2),
            "sat_click_count": 0.2 * position * ln(3),
            "unsat_click_count": 0.2 * position * ln(3),
            "domain_click_total": ln(4),
            "domain_click_sat": ln(2),
            "domain_click_unsat": ln(3),
            "shown_before": ln(3),
            "passed_over": ln(1 + 2**-0.5),
            "skipped_before": ln(2),
            "on_last_page": ln(2),
            "query_sat_rate": ln(2 / (9 * 5 / 50 + 1)),
            "query_click_rate": ln(7 / (9 * 10 / 50 + 1)),
        }
    )


def test_fewer_clicks_lower_down_can_be_the_stronger_result():
    assert math.exp(log_lift(30, 100, 0.40, prior=0)) == pytest.approx(0.75)
    assert math.exp(log_lift(10, 100, 0.05, prior=0)) == pytest.approx(2)
    assert log_lift(0, 0, 0) == 0


def test_one_newton_step_by_hand_and_weights_outlive_a_change_of_features():
    model = Pairwise({"a": Feature("", 1.0)}, StoredWeights())
    model.learn(np.array([[1.0], [0.0]]), np.array([True, False]))
    assert model.weights == pytest.approx([2 * 0.5 / (1 + 2 * 0.25)])
    wider = Pairwise({"b": Feature("", 1.0, 0.3), "a": Feature("", 1.0)}, model.snapshot())
    assert wider.weights == pytest.approx([0.3, 2 / 3])


def test_no_order_breaks_the_limit_or_a_pin_or_loses_a_result():
    random = Random(1)
    for _ in range(500):
        size, limit = random.randint(1, 14), random.randint(1, 5)
        scores, pins = [random.random() for _ in range(size)], random.sample(range(size), random.randint(0, size // 2))
        order = limited_order(scores, limit, {pin: pin for pin in pins})
        assert sorted(order) == list(range(size))
        assert all(abs(place - index) <= limit * (index not in pins) for place, index in enumerate(order))
    assert limited_order([0, 1, 2, 9], 2) == [2, 3, 0, 1]


def test_popularity_is_bounded_and_keeps_what_is_shown_often():
    popularity = Popularity()
    for page in range(3000):
        popularity.update([1, *range(10 * page + 2, 10 * page + 11)], [0], [1.0] * 10)
    assert len(popularity) <= MAX_POPULAR_RESULTS
    assert Popularity(popularity.snapshot()).columns([1, 0]) == popularity.columns([1, 0])
    assert popularity.columns([1])[0][0] > 2


def test_measures_by_hand():
    good = [False, True, False, True]
    assert (average_precision(good), reciprocal_rank(good)) == (0.5, 0.5)
    assert ndcg(good) == pytest.approx((1 / math.log2(3) + 1 / math.log2(5)) / (1 + 1 / math.log2(3)))
