"""A feedback session as one vector."""

import math
from typing import Final

from models.text.vectors import Vector, strongest, total, unit

_IDENTITY_WEIGHT: Final = 0.6
_TERMS_A_RESULT: Final = 12


def identity_term(slot: int) -> str:
    """A term that only this result has. No word starts with "#"."""
    return f"#{slot}"


def result_document(slot: int, vector: Vector) -> Vector:
    """A result's main terms and its identity, so that results without text cluster by being clicked together."""
    text_weight = math.sqrt(1 - _IDENTITY_WEIGHT**2)
    words = {term: weight * text_weight for term, weight in unit(strongest(vector, _TERMS_A_RESULT)).items()}
    return unit(words | {identity_term(slot): _IDENTITY_WEIGHT})


def clicked_document(clicked: list[Vector]) -> Vector:
    """The direction of the clicked results' mean."""
    return clicked[0] if len(clicked) == 1 else unit(total(clicked))
