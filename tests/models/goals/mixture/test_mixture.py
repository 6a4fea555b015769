"""The click model's arithmetic."""

import math
from collections import Counter
from itertools import combinations
from random import Random

import numpy as np
import pytest

from models.goals.mixture.click_model import RANKS, ClickModelParams, ClickModelStats, MixtureModel
from models.goals.mixture.fit import ClickMatrix, Fit, LikelihoodTerms
from models.goals.settings import GoalSettings
from models.measures.goals import learned_views, score_views, simulate_clicks
from models.simulation.corpus import DEMO_QUERIES, Document, LabelledQuery
from models.simulation.traffic import AUDIENCES, Audience, reader
from tests.models.goals.test_method import opened, taught

ATTENTION = [1.0, 0.5, *[0.4] * (RANKS - 2)]
STOPS = [[0.2, 0.3], [0.6, 0.5]]


def model(weights):
    return MixtureModel({0: 1, 2: 1, 3: 2}, {0: 1.0, 2: 0.5, 3: 1.2}, weights, ATTENTION, 0.1, 0.7, STOPS)


def test_one_page_by_hand():
    joint, any_click = model([0.25, 0.75, 0.0, 0.0]).chances([0, 1], [0])
    wanting_nothing, wanting_it = 0.1 * (0.2 + 0.8 * 0.95), 0.7 * (0.6 + 0.4 * 0.95)
    assert joint == pytest.approx([0.25 * wanting_nothing, 0.75 * wanting_it, 0, 0])
    assert any_click == pytest.approx(1 - 0.25 * 0.9 * 0.95 - 0.75 * 0.3 * 0.95)


def test_the_chances_of_all_ways_to_click_add_up_to_one():
    ways = [clicked for count in range(1, 5) for clicked in combinations(range(4), count)]
    assert sum(
        math.exp(model([0.1, 0.5, 0.3, 0.1]).log_likelihood([3, 0, 1, 2], way)) for way in ways
    ) == pytest.approx(1)


def test_the_arrays_agree_with_the_sums_for_one_page():
    random, weights = Random(1), [0.1, 0.5, 0.3, 0.1]
    lists = [tuple(random.sample(range(4), random.randint(2, 4))) for _ in range(40)]
    pages = [(shown, tuple(sorted(random.sample(range(len(shown)), random.randint(1, 2))))) for shown in lists]
    params = ClickModelParams(np.array(ATTENTION), 0.1, 0.7, np.array(STOPS), 0.1)
    evidence = LikelihoodTerms(ClickMatrix(Counter(pages), range(4)), params, params.stops)
    fit = Fit(evidence, np.array([1, 0, 1, 2]), np.array(weights), np.array([1.0, 1.0, 0.5, 1.2]))
    assert fit.log_likelihood == pytest.approx(sum(model(weights).log_likelihood(*page) for page in pages))
    assert fit.improved().log_likelihood > fit.log_likelihood


def test_browsing_habits_are_learned_from_the_clicks():
    random, method, topic = Random(1), opened("mixture"), DEMO_QUERIES[1]
    clicks = (Audience([reader]).search(topic, random)[2] for _ in range(2500))
    taught(method, [{slot: int(slot in clicked) for slot in range(12)} for clicked in clicks])
    params = method.context.click_stats.params()
    assert (params.wanted, params.stops[1, 0]) == pytest.approx((0.75, 0.42), rel=0.15)
    assert params.propensity[4] > 1.4 * ClickModelStats().params().propensity[4]


def without_text(topic):
    return LabelledQuery(topic.query, topic.mix, tuple(Document(d.goal, d.url, "", "") for d in topic.documents))


@pytest.mark.parametrize("audience", sorted(set(AUDIENCES) - {"single"}))
def test_clicks_alone_find_the_goals(audience):
    simulation = simulate_clicks([without_text(topic) for topic in DEMO_QUERIES], AUDIENCES[audience], 300)
    score = score_views(simulation, learned_views(simulation, GoalSettings()))
    assert score.ari > 0.9
    assert score.share_error < 0.06


def test_text_finds_the_goals_of_users_who_click_once():
    simulation = simulate_clicks(DEMO_QUERIES, AUDIENCES["single"], 300)
    assert score_views(simulation, learned_views(simulation, GoalSettings())).ari > 0.85


@pytest.mark.parametrize("audience", sorted(set(AUDIENCES) - {"single"}))
def test_a_query_with_one_goal_is_not_split_however_its_results_differ(audience):
    topics = [
        LabelledQuery(t.query, {"all": 1}, tuple(Document("all", d.url, d.title, d.snippet) for d in t.documents))
        for t in DEMO_QUERIES
    ]
    views = learned_views(simulate_clicks(topics, AUDIENCES[audience], 300), GoalSettings())
    assert [sum(goal.share > 0.1 for goal in view.goals) for view in views] == [1] * len(topics)


def test_with_one_click_a_page_and_no_text_nothing_is_split():
    simulation = simulate_clicks([without_text(topic) for topic in DEMO_QUERIES], AUDIENCES["single"], 300)
    assert [len(view.goals) for view in learned_views(simulation, GoalSettings())] == [1] * len(DEMO_QUERIES)
