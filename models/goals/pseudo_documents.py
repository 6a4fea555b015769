"""Pseudo-documents: a feedback session as one vector, made from its results. River and the baselines cluster them."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Final

import numpy as np

from models.arrays import Floats
from models.goals.method import NO_FEEDBACK, Feedback
from models.goals.settings import GoalSettings
from models.text.vectors import Vector, dense, strongest, total, unit

# The weight of a result's own term in its unit vector. More makes co-clicks count for more, and text for less.
_IDENTITY_WEIGHT: Final = 0.45
_TERMS_PER_RESULT: Final = 30
# λ in `clicked_and_skipped`: how hard skipped results push a term's weight away.
_SKIP_PENALTY: Final = 0.5


def identity_term(slot: int) -> str:
    """A term that only this result has. No word starts with "#"."""
    return f"#{slot}"


def result_document(slot: int, vector: Vector) -> Vector:
    """A result's main terms and its identity, so that results without text cluster by being clicked together."""
    text_weight = math.sqrt(1 - _IDENTITY_WEIGHT**2)
    words = {term: weight * text_weight for term, weight in unit(strongest(vector, _TERMS_PER_RESULT)).items()}
    return unit(words | {identity_term(slot): _IDENTITY_WEIGHT})


def clicked_and_skipped(clicked: Floats, skipped: Floats) -> Floats:
    """For each term, the f within a standard deviation of the clicked mean that minimises Σ(f−c)² − λ·Σ(f−u)².

    It is 0 where clicked and skipped results cannot be told apart: where one's interval contains the other's.
    """
    mean = clicked.mean(0)
    spread = clicked.std(0)
    if not len(skipped):
        return np.asarray(mean)
    low = mean - spread
    high = mean + spread
    curvature = len(clicked) - _SKIP_PENALTY * len(skipped)
    pull = clicked.sum(0) - _SKIP_PENALTY * skipped.sum(0)
    if curvature > 0:
        best = np.clip(pull / curvature, low, high)
    else:
        best = np.where(curvature * (high + low) > 2 * pull, low, high)
    other_low = skipped.mean(0) - skipped.std(0)
    other_high = skipped.mean(0) + skipped.std(0)
    nested = ((low <= other_low) & (other_high <= high)) | ((other_low <= low) & (high <= other_high))
    return np.where(nested, 0.0, np.maximum(best, 0.0))


def session_feedback(
    shown: Sequence[int], clicked: Sequence[int], earlier: Feedback, settings: GoalSettings, known: Container[int]
) -> Feedback:
    """The known slots that stand for a session: those clicked, and those passed over above the lowest click."""
    pooled = earlier if settings.pseudo_document_scope == "session" else NO_FEEDBACK
    chosen = {*(shown[position] for position in clicked), *pooled.clicked}
    skipped = {*shown[: max(clicked)], *pooled.skipped} - chosen if settings.pseudo_document == "skipped" else ()
    return Feedback(*(tuple(sorted(slot for slot in slots if slot in known)) for slots in (chosen, skipped)))


def session_document(feedback: Feedback, documents: Mapping[int, Vector]) -> Vector:
    """A unit vector, which is empty if the session says nothing. It takes each slot's `result_document`."""
    clicked = [documents[slot] for slot in feedback.clicked]
    if not (clicked and feedback.skipped):
        return unit(total(clicked))
    rows, terms = dense(clicked + [documents[slot] for slot in feedback.skipped])
    weights = clicked_and_skipped(rows[: len(clicked)], rows[len(clicked) :]).tolist()
    return unit({term: weight for term, weight in zip(terms, weights, strict=True) if weight})


class ResultSpace:
    """A query's results as rows of one matrix."""

    def __init__(self, vectors: dict[int, Vector]) -> None:
        self.row = {slot: row for row, slot in enumerate(vectors)}
        self._documents = {slot: result_document(slot, vector) for slot, vector in vectors.items()}
        self.results, self.terms = dense(list(self._documents.values()))
        self._column = {term: column for column, term in enumerate(self.terms)}

    def document(self, feedback: Feedback) -> Floats:
        """A session's pseudo-document, with the same columns."""
        document = session_document(feedback, self._documents)
        row = np.zeros(len(self.terms))
        row[[self._column[term] for term in document]] = list(document.values())
        return row
