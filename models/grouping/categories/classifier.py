"""A trained facet: its features, the plain arrays that are stored, and the classifier that they make."""

from functools import lru_cache
from itertools import chain
from typing import Final, NamedTuple

import numpy as np
from msgspec import Struct
from xxhash import xxh32_intdigest

from models.arrays import Floats, Ints
from models.text.terms import plain, tokens

# Words and letter n-grams are hashed into this many features, which needs no knowledge of the language.
_FEATURE_COUNT: Final = 2**20
_NGRAM_LENGTHS: Final = (3, 4, 5)
_MAX_WORD_CHARS: Final = 30
MODEL_FORMAT: Final = 1


def document_features(title: str, snippet: str, url: str) -> tuple[Ints, Floats]:
    """Feature numbers, and each one's damped count."""
    texts = (plain(title), plain(snippet), url[:200].partition("//")[2] or url[:200])
    words = (text[start:end] for text in texts for _, start, end in tokens(text))
    numbers, counts = np.unique(np.fromiter(chain.from_iterable(map(_of_word, words)), np.intp), return_counts=True)
    return numbers, 1 + np.log(counts)


@lru_cache(maxsize=100_000)
def _of_word(word: str) -> tuple[int, ...]:
    # Turkish "İ" folds to "i" and a combining dot.
    padded = " " + word[:_MAX_WORD_CHARS].casefold().replace("\N{COMBINING DOT ABOVE}", "") + " "
    ngrams = [padded[start : start + size] for size in _NGRAM_LENGTHS for start in range(len(padded) - size + 1)]
    return tuple(xxh32_intdigest(ngram.encode()) % _FEATURE_COUNT for ngram in (f"={padded}", *ngrams))


CategoryPath = tuple[str, ...]
"""A category and its ancestors, from the top."""


class StoredFacet(Struct, gc=False):
    """One SVM for each category. Weights are sparse rows, one for each feature."""

    format: int
    categories: list[CategoryPath]
    joint_levels: int
    """Down to this level a category was trained against its whole level. Below it, against its siblings only."""
    intercepts: list[float]
    features: bytes
    idf: bytes
    row_starts: bytes
    columns: bytes
    weights: bytes


class LabelledDocument(NamedTuple):
    title: str
    snippet: str
    url: str
    path: CategoryPath


class Classification(NamedTuple):
    path: CategoryPath
    margins: tuple[float, ...]
    """The SVM's margin at each level of the path."""


def facet_name(name: str) -> str:
    return " ".join(name.casefold().split())


def weighted(numbers: Ints, counts: Floats, features: Ints, idf: Floats) -> tuple[Ints, Floats]:
    """A document's known features as positions in `features`, with their TF-IDF weights at unit length."""
    rows = np.minimum(np.searchsorted(features, numbers), len(features) - 1)
    known = features[rows] == numbers
    values = counts[known] * idf[rows[known]]
    return rows[known], values / (np.linalg.norm(values) or 1)


class Facet:
    def __init__(self, stored: StoredFacet) -> None:
        self.categories = stored.categories
        self._intercepts = np.array(stored.intercepts)
        self._features = np.frombuffer(stored.features, "<u4").astype(np.intp)
        self._idf = np.frombuffer(stored.idf, "<f2").astype(float)
        self._row_starts = np.frombuffer(stored.row_starts, "<u4").astype(np.intp)
        self._columns = np.frombuffer(stored.columns, "<u2")
        self._weights = np.frombuffer(stored.weights, "<f2")
        self._children: dict[CategoryPath, list[int]] = {}
        for column, path in enumerate(stored.categories):
            self._children.setdefault(path[:-1], []).append(column)
        column_of = {path: n for n, path in enumerate(stored.categories)}
        depth = stored.joint_levels
        paths = [path for path in stored.categories if len(path) == depth] or [()]
        self._joint_paths = {path: [column_of[path[:level]] for level in range(1, depth + 1)] for path in paths}

    def classify(self, title: str, snippet: str, url: str = "") -> Classification | None:
        """The best path from the top down, or None for a document with no known feature."""
        rows, values = weighted(*document_features(title, snippet, url), self._features, self._idf)
        if not len(rows):
            return None
        starts = self._row_starts[rows]
        lengths = self._row_starts[rows + 1] - self._row_starts[rows]
        cells = np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
        products = self._weights[cells] * np.repeat(values, lengths)
        margins = (np.bincount(self._columns[cells], products, len(self.categories)) + self._intercepts).tolist()
        # A subcategory's strong claim can overrule a close call between the categories above it.
        path = max(self._joint_paths, key=lambda path: sum(margins[column] for column in self._joint_paths[path]))
        columns = self._joint_paths[path]
        while children := self._children.get(path):
            columns = [*columns, max(children, key=margins.__getitem__)]
            path = self.categories[columns[-1]]
        named = tuple(filter(None, path))
        return Classification(named, tuple(margins[column] for column in columns[: len(named)]))
