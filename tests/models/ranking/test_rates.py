import math
from random import Random

import numpy as np
import pytest

from models.impressions import JudgedClick
from models.options import HOUR, MINUTE, SECOND
from models.ranking.rates import SATISFIED, Batch, BurstLimiter, Fading, QueryRates, RateTable, hashes, with_total
from models.spans import ALWAYS


def keys(*numbers):
    return np.array(numbers, np.uint64)


def add(table, rows, counts, time_ms=0, most_rows=10):
    table.add([Batch.of(*with_total(rows, np.array(counts)), time_ms)], HOUR, ALWAYS, most_rows)


def test_fewer_clicks_lower_down_can_be_the_stronger_result():
    table = RateTable()
    add(table, keys(1, 2), [[30, 0, 100], [9.9, 0, 19]])
    lifts = table.lift(table.get(keys(1, 2, 3)), SATISFIED, 1e-9)
    assert [math.exp(lift) for lift in lifts] == pytest.approx([0.9, 9.9 * 3 / 19, 1])


def test_a_table_is_bounded_keeps_what_is_used_most_and_is_stored_whole():
    table = RateTable()
    for number in range(300):
        shown = keys(1, *range(10 * number + 2, 10 * number + 11))
        add(table, shown, [[1, 0, 1]] + [[0, 0, 1]] * 9, most_rows=500)
    restored = RateTable(table.snapshot())
    assert (len(restored) <= 500, restored.total()) == (True, [300, 0, 3000])
    assert restored.get(keys(1, 11)).tolist() == [[300, 0, 300], [0, 0, 0]]


def test_counts_fade_and_late_ones_have_the_weight_of_their_own_time():
    table = RateTable()
    for time_ms in (0, 2 * HOUR, HOUR):
        add(table, keys(1), [[1, 1, 1]], time_ms)
    assert table.total() == [0.25 + 1 + 0.5] * 3


def test_a_query_counts_equal_lists_together_and_fades_them_by_the_tick():
    rates = QueryRates()
    fading = Fading([1, 0.5], HOUR, ALWAYS)
    for time_ms in (0, 1, 2):
        rates.add(["a", "b"], [JudgedClick(1, time_ms, time_ms > 0)], time_ms, fading)
    assert list(rates.lists.values()) == [3]
    rates.add(["b", "a"], [JudgedClick(0, HOUR, True)], HOUR, fading)
    assert RateTable(rates.with_tick(fading)).get(hashes("ab")).tolist() == [[0, 0, 2], [2, 2.5, 1.75]]


@pytest.mark.parametrize("gap_ms", [100, 5 * SECOND, 2 * MINUTE])
def test_steady_clicks_pass_the_burst_limiter(gap_ms):
    limiter, random = BurstLimiter(), Random(1)
    times_ms = np.cumsum([random.expovariate(1 / gap_ms) for _ in range(3000)]).astype(int).tolist()
    assert sum(limiter.admits([1], time_ms) for time_ms in times_ms) > 2980


def test_a_burst_is_held_back_and_a_lasting_rise_is_let_through():
    limiter = BurstLimiter()
    limiter.admits([2], 0)
    admitted = [limiter.admits([1], 5 * HOUR + number * 10 * SECOND) for number in range(1080)]
    assert (sum(admitted[:18]) < 10, all(admitted[-200:])) == (True, True)
