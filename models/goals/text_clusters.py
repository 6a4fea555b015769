"""Groups results by their text alone."""

from collections.abc import Mapping
from typing import Final, TypeVar

from models.goals.micro_clusters import MicroClusters, mean_cosine, merged
from models.text.vectors import Vector

K = TypeVar("K")

RADIUS: Final = 0.7
MERGE_COSINE: Final = 0.035
_TRACE: Final = 1e-6


def text_clusters(vectors: Mapping[K, Vector]) -> list[list[K]]:
    """River makes tight micro-clusters, which then join by their mean cosine. Results without text are left out."""
    river, names = MicroClusters(RADIUS), {f"#{number}": name for number, name in enumerate(vectors)}
    for tag, name in names.items():
        if vectors[name]:
            # River does not say where a vector went, so each carries a tag too faint to matter.
            river.learn(vectors[name] | {tag: _TRACE})
    macros = merged(river.micros(), mean_cosine, MERGE_COSINE)
    return [[name for tag, name in names.items() if tag in terms] for _, terms in macros]
