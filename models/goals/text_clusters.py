"""Groups results by their text alone."""

from collections.abc import Mapping
from typing import Final

from models.goals.micro_clusters import MicroClusters, mean_cosine, merged
from models.text.vectors import Vector

_RADIUS: Final = 0.7
_MERGE_COSINE: Final = 0.035
_TRACE: Final = 1e-6


def text_clusters(vectors: Mapping[int, Vector], min_cosine: float = _MERGE_COSINE) -> list[list[int]]:
    """River makes tight micro-clusters, which then join by their mean cosine. Results without text are left out."""
    river, names = MicroClusters(_RADIUS), {f"#{number}": name for number, name in enumerate(vectors)}
    for tag, name in names.items():
        if vectors[name]:
            # River does not say where a vector went, so each carries a tag too faint to matter.
            river.learn(vectors[name] | {tag: _TRACE})
    macros = merged(river.micros(), mean_cosine, min_cosine)
    return [[name for tag, name in names.items() if tag in terms] for _, terms in macros]
