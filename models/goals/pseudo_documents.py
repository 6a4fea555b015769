"""Pseudo-documents: a feedback session as one vector, made from its results. River and the baselines cluster them."""

import math
from collections.abc import Iterable, Sequence
from typing import Final

import numpy as np

from models.arrays import Floats
from models.goals.method import NO_FEEDBACK, Feedback
from models.goals.settings import GoalSettings
from models.text.vectors import Vector, dense, strongest, unit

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


class ResultSpace:
    """A query's results as rows of one matrix, and the pseudo-documents that they make."""

    def __init__(self, vectors: dict[int, Vector], settings: GoalSettings) -> None:
        self.vectors = vectors
        self._settings = settings
        self.row = {slot: row for row, slot in enumerate(vectors)}
        self.results, self.terms = dense([result_document(slot, vector) for slot, vector in vectors.items()])

    def feedback(self, shown: Sequence[int], clicked: Sequence[int], earlier: Feedback) -> Feedback:
        """The rows that stand for a session: those clicked, and those passed over above the lowest click."""
        pooled = earlier if self._settings.pseudo_document_scope == "session" else NO_FEEDBACK
        chosen = self._rows([*(shown[position] for position in clicked), *pooled.clicked])
        if self._settings.pseudo_document == "clicked":
            return Feedback(chosen)
        return Feedback(
            chosen, tuple(r for r in self._rows([*shown[: max(clicked)], *pooled.skipped]) if r not in chosen)
        )

    def document(self, feedback: Feedback) -> Floats:
        """A unit vector, or zeros if the session says nothing."""
        if not feedback.clicked:
            return np.zeros(len(self.terms))
        vector = clicked_and_skipped(self.results[list(feedback.clicked)], self.results[list(feedback.skipped)])
        return np.asarray(vector / (np.linalg.norm(vector) or 1))

    def _rows(self, slots: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted({self.row[slot] for slot in slots if slot in self.row}))
