"""Trains a facet's SVMs on labelled documents, and measures them by cross-validation."""

from collections import Counter, defaultdict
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
# The cost of an error, and how closely the optimum is found. They were tuned on ODP-TR30.
_COST: Final = 2.0
_TOLERANCE: Final = 1e-3
_NEWTON_STEPS: Final = 8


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
    """The classes, and each one's weights and intercept."""
    sizes = Counter(labels)
    classes = sorted(sizes)
    weights = np.zeros((len(classes), matrix.shape[1]))
    if len(classes) == 1:
        return classes, weights, np.ones(1)
    used = np.unique(matrix.indices)
    with_intercept = sparse.hstack([matrix[:, used], np.ones((len(labels), 1))], "csr")
    intercepts = np.zeros(len(classes))
    for number, path in enumerate(classes):
        is_member = np.array([label == path for label in labels])
        # A small category's documents count for more, so that it is not drowned by the rest.
        costs = _COST * np.where(is_member, len(labels) / (len(classes) * sizes[path]), 1)
        fitted = _linear_svm(with_intercept, np.where(is_member, 1.0, -1.0), costs)
        weights[number, used] = fitted[:-1]
        intercepts[number] = fitted[-1]
    return classes, weights, intercepts


def _linear_svm(matrix: Any, signs: Floats, costs: Floats) -> Floats:
    """The weights under the squared hinge loss, by the finite Newton method.

    Only documents inside the margin have a loss, and it is a square. So each step is a ridge regression on those.
    """
    # This takes long to import, which `--help` should not wait for.
    from scipy.sparse.linalg import lsqr

    roots = np.sqrt(2 * costs)
    scaled = sparse.diags(roots) @ matrix
    inside = np.ones(len(signs), bool)
    for _ in range(_NEWTON_STEPS):
        weights: Floats = lsqr(scaled[inside], (roots * signs)[inside], damp=1, atol=_TOLERANCE, btol=_TOLERANCE)[0]
        before = inside
        inside = signs * (matrix @ weights) < 1
        if np.count_nonzero(inside != before) <= _TOLERANCE * len(signs):
            break
    return weights
