from random import Random

import numpy as np

from models.ranking.ordering import Bounce, limited_order, scores_for


def test_no_order_breaks_the_limit_or_a_pin_or_loses_a_result():
    random = Random(1)
    for _ in range(500):
        size, limit = random.randint(1, 14), random.randint(1, 5)
        scores, pins = [random.random() for _ in range(size)], random.sample(range(size), random.randint(0, size // 2))
        order = limited_order(scores, limit, {pin: pin for pin in pins})
        assert sorted(order) == list(range(size))
        assert all(abs(place - index) <= limit * (index not in pins) for place, index in enumerate(order))
    assert limited_order([0, 1, 2, 9], 2) == [2, 3, 0, 1]


def test_whatever_the_weights_a_bounce_never_lifts_a_result_and_more_bounces_lower_it():
    random = np.random.default_rng(1)
    names = ["engine_rank", "query_sat_rate", "clickcount_url_unsat", "shown_before", "fields.brand.liking"]
    for _ in range(300):
        weights = dict(zip(names, random.normal(0, 3, 5), strict=True))
        columns = dict(zip(names, random.normal(size=(5, 10)), strict=True))

        def places(columns, bounced, weights=weights):
            return np.argsort(limited_order(scores_for(columns, weights, bounced), 1000))

        fresh, row = places({name: columns[name] for name in names[:2]}, {}), int(random.integers(10))
        place = fresh[row]
        for times in range(1, 6):
            before, place = place, places(columns, {row: Bounce(times, place)})[row]
            assert place >= max(before, min(fresh[row] + times // 2, 9))
