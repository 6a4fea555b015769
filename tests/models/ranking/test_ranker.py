import numpy as np
import pytest

from models.ranking.features import Feature
from models.ranking.ranker import MAX_POPULAR_RESULTS, Pairwise, Popularity, StoredWeights


def test_one_newton_step_by_hand_and_weights_outlive_a_change_of_features():
    model = Pairwise({"a": Feature("", 1.0)}, StoredWeights())
    model.learn(np.array([[1.0], [0.0]]), np.array([True, False]))
    assert model.weights == pytest.approx([2 * 0.5 / (1 + 2 * 0.25)])
    wider = Pairwise({"b": Feature("", 1.0, 0.3), "a": Feature("", 1.0)}, model.snapshot())
    assert wider.weights == pytest.approx([0.3, 2 / 3])


def test_popularity_is_bounded_and_keeps_what_is_shown_often():
    popularity = Popularity()
    for impression in range(3000):
        popularity.update([1, *range(10 * impression + 2, 10 * impression + 11)], [0], [1.0] * 10)
    assert len(popularity) <= MAX_POPULAR_RESULTS
    assert Popularity(popularity.snapshot()).columns([1, 0]) == popularity.columns([1, 0])
    assert popularity.columns([1])[0][0] > 2
