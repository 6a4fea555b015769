import math
from random import Random

import numpy as np
import pytest

from models.options import HOUR, MINUTE, SECOND
from models.ranking.rates import SATISFIED, BurstLimiter, RateTable, with_total
from models.spans import ALWAYS


def keys(*numbers):
    return np.array(numbers, np.uint64)


def test_fewer_clicks_lower_down_can_be_the_stronger_result():
    table = RateTable()
    table.add(*with_total(keys(1, 2), np.array([[30, 0, 100], [9.9, 0, 19]])), 10)
    lifts = table.lift(table.get(keys(1, 2, 3)), SATISFIED, 1e-9)
    assert [math.exp(lift) for lift in lifts] == pytest.approx([0.9, 9.9 * 3 / 19, 1])


def test_a_table_is_bounded_keeps_what_is_used_most_and_is_stored_whole():
    table = RateTable()
    for number in range(300):
        shown = keys(1, *range(10 * number + 2, 10 * number + 11))
        table.add(*with_total(shown, np.array([[1.0, 0, 1]] + [[0, 0, 1]] * 9)), 500)
    restored = RateTable(table.snapshot())
    assert (len(restored) <= 500, restored.total()) == (True, [300, 0, 3000])
    assert restored.get(keys(1, 11)).tolist() == [[300, 0, 300], [0, 0, 0]]


def test_counts_fade_and_late_ones_have_the_weight_of_their_own_time():
    table = RateTable()
    table.add(*with_total(keys(1), table.weight_at(0, HOUR, ALWAYS) * np.ones((1, 3))), 10)
    assert (table.weight_at(2 * HOUR, HOUR, ALWAYS), table.weight_at(HOUR, HOUR, ALWAYS), table.total()[0]) == (
        1,
        0.5,
        0.25,
    )


@pytest.mark.parametrize("gap_ms", [100, 5 * SECOND, 2 * MINUTE])
def test_steady_clicks_pass_the_burst_limiter(gap_ms):
    limiter, random = BurstLimiter(), Random(1)
    times_ms = np.cumsum([random.expovariate(1 / gap_ms) for _ in range(3000)]).astype(int).tolist()
    assert sum(limiter.admits(["a"], time_ms, 0) for time_ms in times_ms) > 2980


def test_a_burst_is_held_back_and_a_lasting_rise_is_let_through():
    limiter = BurstLimiter()
    limiter.admits(["other"], 0, 0)
    admitted = [limiter.admits(["a"], 5 * HOUR + number * 10 * SECOND, 0) for number in range(1080)]
    assert (sum(admitted[:18]) < 10, all(admitted[-200:])) == (True, True)


def test_a_large_table_is_up_to_date_at_once_when_traffic_is_light():
    table = RateTable()
    table.add(keys(*range(1, 10_001)), np.ones((10_000, 3)), 60_000)
    for minute in range(1, 4):
        new = keys(20_000 + minute)
        table.weight_at(minute * MINUTE, 1000 * HOUR, ALWAYS)
        table.add(new, np.ones((1, 3)), 60_000)
        assert table.get(new).tolist() == [[1, 1, 1]]
