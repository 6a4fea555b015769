import math
from collections import Counter
from itertools import combinations
from random import Random

import numpy as np
import pytest

from models.goals.mixture.click_model import RANKS, ClickModelParams, ClickModelStats, MixtureModel
from models.goals.mixture.fit import ClickMatrix, Fit, LikelihoodTerms
from models.simulation.corpus import DEMO_QUERIES
from models.simulation.traffic import Audience, reader
from tests.models.goals.test_method import opened, trained

PROPENSITY = [1.0, 0.5, *[0.4] * (RANKS - 2)]
STOPS = [[0.2, 0.3], [0.6, 0.5]]


def model(weights):
    return MixtureModel({0: 1, 2: 1, 3: 2}, {0: 1.0, 2: 0.5, 3: 1.2}, weights, PROPENSITY, 0.1, 0.7, STOPS)


def test_one_impression_by_hand():
    joint, any_click = model([0.25, 0.75, 0.0, 0.0]).chances([0, 1], [0])
    wanting_nothing, wanting_it = 0.1 * (0.2 + 0.8 * 0.95), 0.7 * (0.6 + 0.4 * 0.95)
    assert joint == pytest.approx([0.25 * wanting_nothing, 0.75 * wanting_it, 0, 0])
    assert any_click == pytest.approx(1 - 0.25 * 0.9 * 0.95 - 0.75 * 0.3 * 0.95)


def test_the_chances_of_all_ways_to_click_add_up_to_one():
    ways = [clicked for count in range(1, 5) for clicked in combinations(range(4), count)]
    assert sum(
        math.exp(model([0.1, 0.5, 0.3, 0.1]).log_likelihood([3, 0, 1, 2], way)) for way in ways
    ) == pytest.approx(1)


def test_the_arrays_agree_with_the_sums_for_one_impression():
    random, weights = Random(1), [0.1, 0.5, 0.3, 0.1]
    lists = [tuple(random.sample(range(4), random.randint(2, 4))) for _ in range(40)]
    impressions = [(shown, tuple(sorted(random.sample(range(len(shown)), random.randint(1, 2))))) for shown in lists]
    params = ClickModelParams(np.array(PROPENSITY), 0.1, 0.7, np.array(STOPS), 0.1)
    terms = LikelihoodTerms(ClickMatrix(Counter(impressions), range(4)), params, params.stops)
    fit = Fit(terms, np.array([1, 0, 1, 2]), np.array(weights), np.array([1.0, 1.0, 0.5, 1.2]))
    assert fit.log_likelihood == pytest.approx(
        sum(model(weights).log_likelihood(*impression) for impression in impressions)
    )
    assert fit.em_step().log_likelihood > fit.log_likelihood


def test_the_apps_parameters_are_learned_from_the_clicks():
    random, method, labelled = Random(1), opened("mixture"), DEMO_QUERIES[1]
    clicks = (Audience([reader]).search(labelled, random)[2] for _ in range(6000))
    trained(method, [{slot: int(slot in clicked) for slot in range(12)} for clicked in clicks])
    params = method.context.click_stats.params()
    assert (params.wanted, params.stops[1, 0]) == pytest.approx((0.75, 0.42), rel=0.15)
    assert params.propensity[4] > 1.4 * ClickModelStats().params().propensity[4]
