from dataclasses import replace

import pytest

from models.goals.settings import GoalSettings
from models.measures.goals import score_log, simulate_clicks
from models.measures.metrics import adjusted_rand, cap, precision_and_recall
from models.simulation.corpus import DEMO_QUERIES
from models.simulation.traffic import Audience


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


def test_true_goals_predict_later_clicks_better_than_one_goal_and_both_halves_agree():
    only_stars = replace(DEMO_QUERIES[0], mix={"star": 1})
    split, single = score_log(simulate_clicks([DEMO_QUERIES[1], only_stars], Audience(), 400).pages, GoalSettings())
    assert (split.goals, split.agreement, single.goals, single.gain) == (3, 1, 1, 0)
    assert split.gain > 3 * split.gain_error
    assert split.grouped.cap > split.one_goal.cap


def test_goals_that_have_stopped_being_true_predict_worse():
    documents = DEMO_QUERIES[1].documents
    shuffled = replace(DEMO_QUERIES[1], mix={"all": 1}, documents=tuple(replace(d, goal="all") for d in documents))
    earlier, later = (simulate_clicks([topic], Audience(), 400).pages for topic in (DEMO_QUERIES[1], shuffled))
    (score,) = score_log([*earlier[:200], *later[200:]], GoalSettings())
    assert score.gain < 0
    assert score.agreement < 0.2
