"""Trains a facet's SVMs on labelled documents, and measures them by cross-validation."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile
from random import Random
from typing import Any, Final

import numpy as np
from scipy import sparse

from models.arrays import Floats
from models.grouping.categories.classifier import (
    MODEL_FORMAT,
    CategoryPath,
    Facet,
    LabelledDocument,
    StoredFacet,
    document_features,
    weighted,
)

MAX_CATEGORIES: Final = 20_000
# Training against a whole level takes time for every category in it, so larger levels are split by parent.
_MAX_JOINT_CATEGORIES: Final = 100
# Smaller weights are dropped, which keeps the stored model sparse.
_MIN_WEIGHT: Final = 0.01


def train(documents: Sequence[LabelledDocument]) -> StoredFacet:
    counted = [document_features(document.title, document.snippet, document.url) for document in documents]
    features, frequency = np.unique(np.concatenate([numbers for numbers, _ in counted]), return_counts=True)
    idf = (1 + np.log((1 + len(documents)) / (1 + frequency))).astype("<f2")
    rows = [weighted(numbers, counts, features, idf.astype(float)) for numbers, counts in counted]
    starts = np.cumsum([0, *(len(columns) for columns, _ in rows)])
    cells = np.concatenate([values for _, values in rows]), np.concatenate([columns for columns, _ in rows])
    matrix = sparse.csr_matrix((*cells, starts), (len(documents), len(features)))

    categories = list[CategoryPath]()
    intercepts = list[float]()
    blocks = []
    levels = _labels_by_level(documents)
    joint_levels = len(list(takewhile(lambda labels: len(set(labels.values())) <= _MAX_JOINT_CATEGORIES, levels)))
    for depth, labels in enumerate(levels):
        problems = defaultdict[CategoryPath, dict[int, CategoryPath]](dict)
        for number, path in labels.items():
            problems[() if depth < joint_levels else path[:-1]][number] = path
        for problem in problems.values():
            classes, weights, offsets = _one_against_the_rest(matrix[list(problem)], list(problem.values()))
            categories += classes
            intercepts += offsets.tolist()
            blocks.append(sparse.csr_matrix(np.where(np.abs(weights) < _MIN_WEIGHT, 0, weights)))
    by_feature = sparse.vstack(blocks).T.tocsr()
    arrays = features.astype("<u4"), idf, by_feature.indptr.astype("<u4"), by_feature.indices.astype("<u2")
    return StoredFacet(
        MODEL_FORMAT,
        categories,
        joint_levels,
        intercepts,
        *(a.tobytes() for a in (*arrays, by_feature.data.astype("<f2"))),
    )


def cross_validate(documents: Sequence[LabelledDocument], folds: int, progress: Callable[[int], None]) -> list[float]:
    """The accuracy at each level: of the documents labelled that deep, the share whose path is right that far."""
    # A document with several labels stays in one fold, and is right if it gets any of them.
    paths: defaultdict[tuple[str, ...], list[CategoryPath]] = defaultdict(list)
    for document in documents:
        paths[document[:3]].append(document.path)
    texts = sorted(Random(0).sample(list(paths), len(paths)), key=lambda text: paths[text][0])
    hits: defaultdict[int, list[bool]] = defaultdict(list)
    for fold in range(folds):
        held_out = set(texts[fold::folds])
        facet = Facet(train([document for document in documents if document[:3] not in held_out]))
        for text in held_out:
            found = facet.classify(*text)
            for level in range(1, max(map(len, paths[text])) + 1):
                wanted = [path[:level] for path in paths[text] if len(path) >= level]
                hits[level].append(found is not None and found.path[:level] in wanted)
        progress(fold + 1)
    return [sum(hits[level]) / len(hits[level]) for level in sorted(hits)]


def _labels_by_level(documents: Sequence[LabelledDocument]) -> list[dict[int, CategoryPath]]:
    """Each document's category at each level. A short path is padded with nameless categories."""
    depth = max(len(document.path) for document in documents)
    padded = [document.path + ("",) * (depth - len(document.path)) for document in documents]
    return [{number: path[:level] for number, path in enumerate(padded)} for level in range(1, depth + 1)]


def _one_against_the_rest(matrix: Any, labels: list[CategoryPath]) -> tuple[list[CategoryPath], Floats, Floats]:
    # scikit-learn takes a second to import, which `--help` should not wait for.
    from sklearn.svm import LinearSVC

    classes = sorted(set(labels))
    if len(classes) == 1:
        return classes, np.zeros((1, matrix.shape[1])), np.ones(1)
    number = {path: n for n, path in enumerate(classes)}
    svm = LinearSVC(C=2, class_weight="balanced", random_state=0, max_iter=5000)
    with warnings.catch_warnings(action="ignore"):  # The SVM warns of categories that have one document.
        svm.fit(matrix, [number[path] for path in labels])
    if len(classes) == 2:
        return classes, np.vstack([-svm.coef_, svm.coef_]), np.append(-svm.intercept_, svm.intercept_)
    return classes, svm.coef_, svm.intercept_
