"""Learns a facet's SVMs from labelled pages, and measures them on pages that they have not seen."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, Final, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.svm import LinearSVC

from models.arrays import Floats
from models.categories.features import page_features
from models.categories.model import MODEL_FORMAT, Facet, Path, StoredFacet, weighted

MAX_CATEGORIES: Final = 20_000
_MIN_WEIGHT: Final = 0.01


class LabelledPage(NamedTuple):
    title: str
    snippet: str
    url: str
    path: Path


def train(pages: Sequence[LabelledPage]) -> StoredFacet:
    counted = [page_features(page.title, page.snippet, page.url) for page in pages]
    features, frequency = np.unique(np.concatenate([numbers for numbers, _ in counted]), return_counts=True)
    idf = (1 + np.log((1 + len(pages)) / (1 + frequency))).astype("<f2")
    rows = [weighted(numbers, counts, features, idf.astype(float)) for numbers, counts in counted]
    starts = np.cumsum([0, *(len(columns) for columns, _ in rows)])
    cells = np.concatenate([values for _, values in rows]), np.concatenate([columns for columns, _ in rows])
    matrix = sparse.csr_matrix((*cells, starts), (len(pages), len(features)))

    categories, intercepts, blocks = list[Path](), list[float](), []
    for parent, members in _pages_by_parent(pages).items():
        # A page filed in a category that has children belongs to its nameless child.
        names = [(*pages[n].path, "")[len(parent)] for n in members]
        classes, weights, offsets = _one_against_the_rest(matrix[members], names)
        categories += [(*parent, name) for name in classes]
        intercepts += offsets.tolist()
        blocks.append(sparse.csr_matrix(np.where(np.abs(weights) < _MIN_WEIGHT, 0, weights)))
    by_feature = sparse.vstack(blocks).T.tocsr()
    arrays = features.astype("<u4"), idf, by_feature.indptr.astype("<u4"), by_feature.indices.astype("<u2")
    return StoredFacet(
        MODEL_FORMAT, categories, intercepts, *(a.tobytes() for a in (*arrays, by_feature.data.astype("<f2")))
    )


def cross_validate(pages: Sequence[LabelledPage], folds: int, progress: Callable[[int], None]) -> list[float]:
    """The accuracy at each level: the share of pages labelled that deep whose path is right down to there."""
    # A page with several labels stays in one fold, and is right if it gets any of them.
    paths: defaultdict[tuple[str, ...], list[Path]] = defaultdict(list)
    for page in pages:
        paths[page[:3]].append(page.path)
    texts = sorted(Random(0).sample(list(paths), len(paths)), key=lambda text: paths[text][0])
    hits: defaultdict[int, list[bool]] = defaultdict(list)
    for fold in range(folds):
        held_out = set(texts[fold::folds])
        facet = Facet(train([page for page in pages if page[:3] not in held_out]))
        for text in held_out:
            verdict = facet.classify(*text)
            for level in range(1, max(map(len, paths[text])) + 1):
                wanted = [path[:level] for path in paths[text] if len(path) >= level]
                hits[level].append(verdict is not None and verdict.path[:level] in wanted)
        progress(fold + 1)
    return [sum(hits[level]) / len(hits[level]) for level in sorted(hits)]


def _pages_by_parent(pages: Sequence[LabelledPage]) -> dict[Path, list[int]]:
    parents = {page.path[:level] for page in pages for level in range(len(page.path))}
    members: dict[Path, list[int]] = {parent: [] for parent in sorted(parents)}
    for number, page in enumerate(pages):
        for level in range(len(page.path) + 1):
            if page.path[:level] in members:
                members[page.path[:level]].append(number)
    return members


def _one_against_the_rest(matrix: Any, names: list[str]) -> tuple[list[str], Floats, Floats]:
    if len(set(names)) == 1:
        return names[:1], np.zeros((1, matrix.shape[1])), np.ones(1)
    svm = LinearSVC(class_weight="balanced", random_state=0, max_iter=5000).fit(matrix, names)
    if len(svm.classes_) == 2:
        return svm.classes_.tolist(), np.vstack([-svm.coef_, svm.coef_]), np.append(-svm.intercept_, svm.intercept_)
    return svm.classes_.tolist(), svm.coef_, svm.intercept_
