"""Puts each result of a list under a goal."""

from typing import Final

from models.events import Text
from models.goals.view import GoalView
from models.text.terms import plain, terms
from models.text.vectors import Vector, dot, term_weights, unit

_MIN_COSINE: Final = 0.1
_MIN_LEAD: Final = 1.5


def assign(view: GoalView, results: dict[str, Text]) -> dict[str, int | None]:
    """Each result's index into the view's goals, or None. Clicks decide; text places a result that has had none."""
    known: dict[str, int | None] = dict.fromkeys(view.unwanted)
    known.update({result: index for index, goal in enumerate(view.goals) for result in goal.results})
    return {name: known[name] if name in known else _by_text(view, text) for name, text in results.items()}


def vector_of(text: Text, query: str) -> Vector:
    return unit(term_weights(plain(text.title), plain(text.snippet), terms(query)))


def _by_text(view: GoalView, text: Text) -> int | None:
    if not view.goals:
        return None
    vector = vector_of(text, view.query)
    cosines = [dot(vector, centre) for centre in view.centres]
    runner_up, best = sorted([0.0, *cosines])[-2:]
    return cosines.index(best) if best >= max(_MIN_COSINE, _MIN_LEAD * runner_up) else None
