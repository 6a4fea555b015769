"""Sparse TF-IDF vectors of results."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Final

import numpy as np

from models.arrays import Floats
from models.text.terms import ENGLISH, commonplace_terms, language_of, terms

Vector = dict[str, float]

# These words say what kind of page a result is, and little of its subject. They weigh less, and make no label.
_FILLER_WORDS: Final = """
amazon answers aol article articles available based became become best blog britannica browse buy called case category
celebs cheats com contact copyright definition dictionary disambiguation discuss download ebay encyclopaedia
encyclopedia facebook fact faq features featuring first free full great guide imdb index inside known latest learn like
link links list located login made make members menu myspace name named new now offering offers online overview photo
photos pictures playing please provide provides providing read really refer refers related results review reviews search
see shop source summary time title top tv twitter uses usually various view visit want well wiki wikimedia wikipedia
wiktionary world yahoo youtube
"""
FILLER: Final = frozenset(terms(_FILLER_WORDS))
_FILLER_WEIGHT: Final = 0.3
# The cap stops a repeated word from swamping a short text.
_MAX_TERM_WEIGHT: Final = 5.0
# A query has few results, and a term that several of them share is what makes a cluster. Full IDF would punish such a
# term, so it is damped.
_IDF_POWER: Final = 1 / 3
_LANGUAGE_RESULTS: Final = 20


def term_weights(title: str, snippet: str, query_terms: Collection[str] = (), language: str = ENGLISH) -> Vector:
    """Term frequencies of a plain title and snippet.

    The query's own words are left out, since all goals share them. The words beside them count double, since they often
    name the goal ("jaguar cars"). A number is tied to the word before it, so "Halo 3" is not like "Battlefield 3".
    """
    weights: Vector = {}
    # In a title, a word on the library's stop list usually names a thing. In a sentence it seldom does.
    for text, filler in ((title, FILLER), (snippet, FILLER if language == ENGLISH else commonplace_terms(language))):
        padded = ("", *terms(text, language), "")
        for before, term, after in zip(padded, padded[1:], padded[2:], strict=False):
            if term not in query_terms:
                weight = 2.0 if before in query_terms or after in query_terms else 1.0
                if term in filler:
                    weight *= _FILLER_WEIGHT
                elif term.isdigit():
                    term = f"{before} {term}"
                if term in weights:
                    weight = min(weights[term] + weight, _MAX_TERM_WEIGHT)
                weights[term] = weight
    return weights


def result_vectors(query: str, texts: Sequence[tuple[str, str]]) -> tuple[list[Vector], str]:
    """The TF-IDF vectors of one query's plain titles and snippets, and the language that they were read in."""
    language = language_of(part for text in texts[:_LANGUAGE_RESULTS] for part in text)
    query_terms = frozenset(terms(query, language))
    return tf_idf([term_weights(*text, query_terms, language) for text in texts]), language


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
