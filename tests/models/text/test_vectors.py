import math

import pytest

from models.text.vectors import dot_products, term_weights, tf_idf


def test_the_querys_words_count_for_nothing_and_their_neighbours_double():
    assert term_weights("cat", "dog cat jaguar", {"jaguar"}) == {"cat": 3.0, "dog": 1.0}


def test_tf_idf_by_hand():
    shared, own = math.log(3 / 2) ** (1 / 3), math.log(3) ** (1 / 3)
    cosines = dot_products(tf_idf([{"cat": 1, "big": 1}, {"car": 1, "big": 1}]))
    assert cosines[0, 0] == pytest.approx(1)
    assert cosines[0, 1] == pytest.approx(shared**2 / (shared**2 + own**2))
