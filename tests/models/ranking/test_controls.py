from random import Random

from models.ranking.controls import limited_order


def test_no_order_breaks_the_limit_or_a_pin_or_loses_a_result():
    random = Random(1)
    for _ in range(500):
        size, limit = random.randint(1, 14), random.randint(1, 5)
        scores, pins = [random.random() for _ in range(size)], random.sample(range(size), random.randint(0, size // 2))
        order = limited_order(scores, limit, {pin: pin for pin in pins})
        assert sorted(order) == list(range(size))
        assert all(abs(place - index) <= limit * (index not in pins) for place, index in enumerate(order))
    assert limited_order([0, 1, 2, 9], 2) == [2, 3, 0, 1]
