import numpy as np
import pytest

from models.ranking.features import Feature
from models.ranking.ranker import ChoiceModel, StoredWeights


def test_one_newton_step_by_hand_and_weights_outlive_a_change_of_features():
    model = ChoiceModel({"a": Feature("", 1.0)}, StoredWeights())
    model.learn({"a": np.array([1.0, 0.0])}, np.array([1.0, 0.0]))
    assert model.weights() == pytest.approx({"a": 0.5 / (1 + 0.25)})
    wider = ChoiceModel({"b": Feature("", 1.0, 0.3), "a": Feature("", 1.0)}, model.snapshot())
    assert wider.weights() == pytest.approx({"b": 0.3, "a": 0.4})


def test_fields_are_bounded_in_number_and_one_that_has_gone_makes_room():
    model, column = ChoiceModel({}, StoredWeights()), np.array([1.0, 0.0])
    for number in range(200):
        model.learn({f"fields.junk{number}": column}, column)
    model.learn({"fields.price": column}, column)
    assert (len(model.weights()), "fields.price" in model.weights()) == (64, False)
    for _ in range(400):
        model.learn({"fields.price": column}, column)
    restored = ChoiceModel({}, model.snapshot()).weights()
    assert (len(restored), restored["fields.price"] > 1) == (64, True)
