"""Sparse TF-IDF vectors of results."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Final

import numpy as np

from models.arrays import Floats
from models.text.terms import terms

Vector = dict[str, float]

# The cap stops a repeated word from swamping a short text.
_MAX_TERM_WEIGHT: Final = 5.0
# A query has few results, and a term that several of them share is what makes a cluster. Full IDF would punish such a
# term, so it is damped.
_IDF_POWER: Final = 1 / 3


def term_weights(title: str, snippet: str, query_terms: Collection[str] = ()) -> Vector:
    """Term frequencies of a plain title and snippet.

    The query's own words are left out, since all goals share them. The words beside them count double, since they often
    name the goal ("jaguar cars").
    """
    weights: Vector = {}
    for text in (title, snippet):
        padded = ("", *terms(text), "")
        for before, term, after in zip(padded, padded[1:], padded[2:], strict=False):
            if term not in query_terms:
                weight = 2.0 if before in query_terms or after in query_terms else 1.0
                weights[term] = min(weights.get(term, 0.0) + weight, _MAX_TERM_WEIGHT)
    return weights


def tf_idf(documents: list[Vector]) -> list[Vector]:
    """Unit vectors. IDF is taken over these documents alone, so that what all of them say counts for little."""
    frequency = Counter(term for document in documents for term in document)
    idf = {term: math.log((len(documents) + 1) / count) ** _IDF_POWER for term, count in frequency.items()}
    return [unit({term: weight * idf[term] for term, weight in document.items()}) for document in documents]


def unit(vector: Vector) -> Vector:
    length = math.hypot(*vector.values())
    return {term: weight / length for term, weight in vector.items()} if length else {}


def dot(short: Mapping[str, float], long: Mapping[str, float]) -> float:
    return sum([weight * long[term] for term, weight in short.items() if term in long])


def total(vectors: Iterable[Vector]) -> Vector:
    summed: Vector = {}
    for vector in vectors:
        for term, weight in vector.items():
            summed[term] = summed.get(term, 0.0) + weight
    return summed


def strongest(vector: Vector, count: int) -> Vector:
    return dict(sorted(vector.items(), key=lambda item: (-item[1], item[0]))[:count])


def dense(vectors: list[Vector]) -> tuple[Floats, list[str]]:
    """The vectors as rows of a matrix, and the term of each column."""
    columns: dict[str, int] = {}
    places = [[columns.setdefault(term, len(columns)) for term in vector] for vector in vectors]
    matrix = np.zeros((len(vectors), len(columns)))
    for row, vector in enumerate(vectors):
        matrix[row, places[row]] = list(vector.values())
    return matrix, list(columns)


def dot_products(vectors: list[Vector]) -> Floats:
    """The dot product of every pair. For unit vectors these are the cosines."""
    matrix, _ = dense(vectors)
    return matrix @ matrix.T
