"""Puts each result of a list under a goal."""

from collections.abc import Callable
from functools import lru_cache
from typing import Final

from models.events import Text
from models.goals.view import GoalView
from models.text.terms import plain, terms
from models.text.vectors import Vector, term_weights, unit

_MIN_COSINE: Final = 0.1
_MIN_LEAD: Final = 1.5


def assign(view: GoalView, results: dict[str, Text]) -> dict[str, int | None]:
    """Each result's index into the view's goals, or None. Clicks decide; text places a result that has had none."""
    known: dict[str, int | None] = dict.fromkeys(view.unwanted)
    known.update({result: index for index, goal in enumerate(view.goals) for result in goal.results})
    by_text = _placer(view.query, tuple([tuple(centre.items()) for centre in view.centres]))
    return {name: known[name] if name in known else by_text(text) for name, text in results.items()}


def vector_of(text: Text, query: str) -> Vector:
    return unit(term_weights(plain(text.title), plain(text.snippet), terms(query)))


@lru_cache(maxsize=128)
def _placer(query: str, centres: tuple[tuple[tuple[str, float], ...], ...]) -> Callable[[Text], int | None]:
    """For one set of goals. Only the terms that some goal has are looked at, and each text only once."""
    goals_of: dict[str, list[tuple[int, float]]] = {}
    for goal, centre in enumerate(centres):
        for term, weight in centre:
            goals_of.setdefault(term, []).append((goal, weight))

    @lru_cache(maxsize=256)
    def place(text: Text) -> int | None:
        vector, cosines = vector_of(text, query), [0.0] * len(centres)
        for term in sorted(vector.keys() & goals_of.keys()):
            for goal, weight in goals_of[term]:
                cosines[goal] += vector[term] * weight
        runner_up, best = sorted([0.0, *cosines])[-2:]
        return cosines.index(best) if best >= max(_MIN_COSINE, _MIN_LEAD * runner_up) else None

    return place if centres else lambda _: None
