"""Semantic features: how similar each result is to the query, and to what the session has searched for and clicked."""

import math
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np

from models.arrays import Floats
from models.ranking.encoders.base import Encoder, EncoderInput, Prepared, Role, dequantised, embedding_key
from models.ranking.features import FEATURES, Described, Feature, Situation, features

_NAMES: Final = (
    "query",
    *(
        f"{kind}_{outcome}"
        for outcome in ("sat", "unsat")
        for kind in ("url_url", "query_url", "by_dwell", "by_recency")
    ),
)
# The prior of these features' weights. Only similarity to the query starts above 0.
_QUERY_START: Final = 0.3
_SPREAD: Final = 0.15
# In the features weighted by recency, each impression counts this many times as much as the one after it.
_RECENCY: Final = 0.6
# Standardising divides by at least this, so that noise is not blown up in a list of near-equal results.
_MIN_DEVIATION: Final = 0.03


class SemanticInputs(NamedTuple):
    encoders: Sequence[Encoder]
    results: Sequence[EncoderInput]
    memory: Mapping[int, bytes]
    """The embeddings of the session's earlier queries and clicks, by `embedding_key`."""
    prepared: Prepared
    waits: bool = False
    """Whether to run a slow encoder on text that is not prepared."""


def feature_table(encoders: Sequence[str]) -> dict[str, Feature]:
    """Every feature but those of fields. An encoder's are a group of their own."""
    return FEATURES | {
        f"{encoder}.{name}": Feature(encoder, _SPREAD, _QUERY_START * (name == "query"))
        for encoder in encoders
        for name in _NAMES
    }


def all_features(situation: Situation, semantics: SemanticInputs | None) -> Described:
    described = features(situation)
    if semantics:
        for encoder in semantics.encoders:
            names = [f"{encoder.name}.{name}" for name in _NAMES]
            described.columns.update(zip(names, _encoder_features(encoder, situation, semantics).T, strict=True))
    return described


def _vectors(encoder: Encoder, texts: Sequence[EncoderInput], role: Role, semantics: SemanticInputs) -> Floats:
    """Embeds the texts. Estimates and true embeddings differ in scale, so a list gets all of one or the other."""
    if encoder.slow:
        stored = [semantics.prepared.get((encoder, text, role)) for text in texts]
        if semantics.waits:
            stored = [raw or encoder.quantised(text, role) for raw, text in zip(stored, texts, strict=True)]
        if any(stored) and all(raw or not text.sentence() for raw, text in zip(stored, texts, strict=True)):
            blank = bytes(max(len(raw or b"") for raw in stored))
            return np.array([dequantised(raw or blank) for raw in stored])
    return encoder.results(texts) if role == "result" else np.array([encoder.query(texts[0].title)])


def _encoder_features(encoder: Encoder, situation: Situation, semantics: SemanticInputs) -> Floats:
    history = situation.history
    memory = semantics.memory
    vectors = _vectors(encoder, semantics.results, "result", semantics)
    columns = [vectors @ _vectors(encoder, [EncoderInput(situation.query)], "query", semantics)[0]]
    for satisfied in (True, False):
        clicked = []
        dwells = []
        ages = []
        queries = []
        for age, past in enumerate(reversed(history)):
            for click in past.clicks:
                stored = memory.get(embedding_key(encoder, "result", past.impression.results[click.position]))
                if stored and click.satisfied == satisfied:
                    clicked.append(dequantised(stored))
                    dwells.append(math.log1p(1 + min(click.dwell_ms / 1000, 600)))
                    ages.append(_RECENCY**age)
            stored = memory.get(embedding_key(encoder, "query", past.impression.query))
            if stored and any(click.satisfied for click in past.clicks) == satisfied:
                queries.append(dequantised(stored))
        to_clicked, to_queries = (vectors @ np.array(some or [0 * vectors[0]]).T for some in (clicked, queries))
        weighted = (np.average(to_clicked, 1, weights or None) for weights in (dwells, ages))
        columns += [to_clicked.max(1), to_queries.mean(1), *weighted]
    # Encoders differ in scale, so each feature is standardised within the list.
    matrix = np.column_stack(columns)
    has_text = np.abs(vectors).sum(1) > 0
    if not has_text.any():
        return np.zeros(matrix.shape)
    scaled = (matrix - matrix[has_text].mean(0)) / np.maximum(matrix[has_text].std(0), _MIN_DEVIATION)
    return np.asarray(scaled * has_text[:, None])
