"""How like each result is to what the session has searched for and clicked."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Final

import numpy as np

from models.arrays import Floats
from models.encoders.base import Encoder, Readable, memory_key, unpacked
from models.pages import PastPage
from models.ranking.features import FEATURES, Feature, Situation, features

_NAMES: Final = (
    "query",
    *(
        f"{kind}_{verdict}"
        for verdict in ("sat", "unsat")
        for kind in ("url_url", "query_url", "by_dwell", "by_recency")
    ),
)
_SPREAD: Final = 0.2
_RECENCY: Final = 0.6
_LEAST_VARIATION: Final = 0.03


def feature_table(encoders: Sequence[str]) -> dict[str, Feature]:
    """Every feature, in the order of the columns. An encoder's are a group of their own."""
    return FEATURES | {f"{encoder}.{name}": Feature(encoder, _SPREAD) for encoder in encoders for name in _NAMES}


def all_features(
    situation: Situation,
    encoders: Sequence[Encoder],
    results: Callable[[], list[Readable]],
    memory: Mapping[int, bytes],
) -> Floats:
    if not encoders:
        return features(situation)
    query, readable = situation.query.query, results()
    return np.hstack(
        [features(situation), *(semantic_features(e, query, readable, situation.history, memory) for e in encoders)]
    )


def semantic_features(
    encoder: Encoder, query: str, results: Sequence[Readable], history: Sequence[PastPage], memory: Mapping[int, bytes]
) -> Floats:
    """`memory` has what the stream has encoded of the session's past. Nothing slow happens here."""
    vectors = encoder.results(results)
    columns = [vectors @ encoder.query(query)]
    for satisfied in (True, False):
        clicked, dwells, ages, queries = [], [], [], []
        for age, past in enumerate(reversed(history)):
            for click in past.clicks:
                stored = memory.get(memory_key(encoder, "result", past.impression.results[click.position]))
                if stored and click.satisfied == satisfied:
                    clicked.append(unpacked(stored))
                    dwells.append(math.log1p(1 + min(click.dwell_ms / 1000, 600)))
                    ages.append(_RECENCY**age)
            stored = memory.get(memory_key(encoder, "query", past.impression.query))
            if stored and any(click.satisfied for click in past.clicks) == satisfied:
                queries.append(unpacked(stored))
        to_clicked, to_queries = (vectors @ np.array(some or [0 * vectors[0]]).T for some in (clicked, queries))
        weighted = (np.average(to_clicked, 1, weights or None) for weights in (dwells, ages))
        columns += [to_clicked.max(1), to_queries.mean(1), *weighted]
    # Encoders differ in scale, so likeness is measured against the rest of the list.
    matrix, has_text = np.column_stack(columns), np.abs(vectors).sum(1) > 0
    if not has_text.any():
        return 0 * matrix
    scaled = (matrix - matrix[has_text].mean(0)) / np.maximum(matrix[has_text].std(0), _LEAST_VARIATION)
    return np.asarray(scaled * has_text[:, None])
