"""How well a grouping predicts later clicks, whichever method found it."""

from collections import Counter
from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from models.goals.mixture.browsing import Browsing
from models.goals.mixture.fit import Evidence
from models.goals.mixture.model import Model
from models.goals.mixture.refit import summarise
from models.goals.mixture.sample import Pattern, Sample
from models.goals.mixture.search import resumed, start_from

_ROUNDS: Final = 8
_STEPS_A_ROUND: Final = 4


class Grouped(NamedTuple):
    """One query."""

    pages: Sequence[Pattern]
    groups: dict[int, int]
    """Each result's goal, counted from 1; 0 for none."""


def fitted_models(queries: Sequence[Grouped]) -> list[Model]:
    """The click model for each query with its grouping held fixed. Browsing habits are learned for these groupings."""
    samples = [Sample(Counter(query.pages), query.groups) for query in queries]
    habits, models = Browsing().habits(), list[Model]()
    for _ in range(_ROUNDS):
        browsing, earlier, models = Browsing(), models, []
        for number, (query, sample) in enumerate(zip(queries, samples, strict=True)):
            if earlier:
                fit = resumed(Evidence(sample, habits, np.array(earlier[number].stops)), earlier[number])
            else:
                fit = start_from(
                    Evidence(sample, habits, habits.stops), np.array([query.groups[s] for s in sample.slots])
                )
            for _ in range(_STEPS_A_ROUND):
                fit = fit.improved()
            found = summarise(fit)
            models.append(found.model)
            browsing.include(found.tally)
        habits = browsing.habits()
    return models


def log_likelihoods(model: Model, pages: Sequence[Pattern]) -> list[float]:
    """Of each page's clicks, given that it had any."""
    return [model.log_likelihood(*page) for page in pages]
