"""The checks that every goal method must pass."""

from dataclasses import replace
from random import Random

import pytest
from river.base import Clusterer

from models.goals.method import NO_GOAL, MethodContext, open_method
from models.goals.settings import METHODS, GoalSettings
from models.simulation.corpus import DEMO_QUERIES
from models.simulation.traffic import Audience
from models.text.terms import terms
from models.text.vectors import term_weights, tf_idf

JAGUAR = DEMO_QUERIES[1]
VECTORS = dict(enumerate(tf_idf([term_weights(d.title, d.snippet, terms("jaguar")) for d in JAGUAR.documents])))
CARS, CATS = ([n for n, d in enumerate(JAGUAR.documents) if d.goal == goal] for goal in ("car", "animal"))

pytestmark = pytest.mark.parametrize("name", METHODS)


def searches(count, seed=1):
    random = Random(seed)
    clicks = (Audience().search(JAGUAR, random)[2] for _ in range(count))
    return [{slot: int(slot in clicked) for slot in VECTORS} for clicked in clicks]


def opened(name, vectors=VECTORS):
    return open_method(MethodContext(lambda: vectors, settings=GoalSettings(goal_method=name)))


def trained(method, impressions):
    for number, impression in enumerate(impressions):
        method.learn_one(impression)
        if number % 20 == 19:
            method.decay(0.99)
            method.refresh()
    method.refresh(final=True)
    return method


def clicking(slots):
    return {slot: int(slot in slots) for slot in VECTORS}


def test_it_is_a_river_clusterer_that_answers_before_it_has_learned(name):
    method = opened(name)
    method.refresh(final=True)
    assert isinstance(method, Clusterer)
    assert method.predict_one({}) == NO_GOAL
    assert not any(cluster.sessions for cluster in method.clusters())


def test_it_tells_cars_from_cats_and_puts_no_result_in_two_goals(name):
    method = trained(opened(name), searches(300))
    car, cat = method.predict_one(clicking(CARS[:2])), method.predict_one(clicking(CATS[:2]))
    assert len({car, cat, NO_GOAL}) == 3
    slots = [slot for cluster in method.clusters() for slot in cluster.members]
    assert len(slots) == len(set(slots))


def test_learning_leaves_its_input_alone_and_predicting_leaves_the_model_alone(name):
    impressions, vectors = searches(60), {slot: dict(vector) for slot, vector in VECTORS.items()}
    method = trained(opened(name, vectors), impressions)
    before = method.snapshot()
    method.predict_one(impressions[0])
    assert (impressions, vectors, method.snapshot()) == (searches(60), VECTORS, before)


def test_restored_from_its_snapshot_it_goes_on_exactly_as_it_would_have(name):
    method = trained(opened(name), searches(90))
    click_stats = method.context.click_stats
    context = replace(method.context, click_stats=type(click_stats)(click_stats.sessions, list(click_stats.totals)))
    restored = open_method(context, method.snapshot())
    assert trained(restored, searches(90, seed=2)).clusters() == trained(method, searches(90, seed=2)).clusters()


def test_results_may_come_and_go_and_lack_text(name):
    vectors = {"now": VECTORS}
    method = trained(
        open_method(MethodContext(lambda: vectors["now"], settings=GoalSettings(goal_method=name))), searches(60)
    )
    vectors["now"] = {100: {}, 101: {}, 102: {"new": 1.0}}
    trained(method, [{}, {0: 1}, {100: 0}, *[{100: 1, 101: 1, 102: 0, 5: 0}] * 40])
    assert {100, 101} in [set(cluster.members) for cluster in method.clusters()]


def test_memory_is_bounded(name):
    method = trained(opened(name), searches(1500))
    size = len(method.snapshot())
    assert len(trained(method, searches(1500, seed=2)).snapshot()) < min(1.3 * size, 25_000)


def test_what_has_decayed_is_forgotten(name):
    method = trained(opened(name), [clicking(CARS[:3])] * 50)
    method.decay(1e-4)
    trained(method, [clicking(CATS[:3])] * 50)
    assert {slot for cluster in method.clusters() if cluster.sessions > 1 for slot in cluster.members} <= set(CATS)
