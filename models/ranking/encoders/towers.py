"""DSSM and CDSSM: letter trigrams through a query tower and a result tower.

There is a pair of towers for (query, title) and a pair for (query, words of the URL).
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Final

import numpy as np
from msgspec import Struct
from xxhash import xxh32_intdigest

from models.arrays import Floats, Ints
from models.ranking.encoders.base import Encoder, EncoderInput, Role, normalised, words

MODEL_FORMAT: Final = 1
ARCHITECTURES: Final = ("dssm", "cdssm")
FIELDS: Final = ("title", "url_words")

# The towers are small so that a request can run them in numpy. Changing a size makes stored models unreadable.
_TRIGRAMS: Final = 4096
_WIDTH: Final = 128
_OUTPUT: Final = 64
_MAX_WORDS: Final = 16
_MAX_TRIGRAMS: Final = 14

Tower = Mapping[str, Any]
Towers = dict[str, dict[str, Tower]]
"""The towers by field, and then by role."""


class StoredTowers(Struct, gc=False):
    format: int
    architecture: str
    weights: dict[str, bytes]
    """Half-precision arrays, named field/role/layer."""


def hashed(texts: Sequence[str]) -> Ints:
    """Trigram numbers by text, word and place in the word; 0 pads."""
    numbers = np.zeros((len(texts), _MAX_WORDS, _MAX_TRIGRAMS), np.intp)
    for row, text in enumerate(texts):
        for place, word in enumerate(words(text)[:_MAX_WORDS]):
            trigrams = _trigrams(word)
            numbers[row, place, : len(trigrams)] = trigrams
    return numbers


def forward(xp: Any, tower: Tower, numbers: Any) -> Any:
    """Unit vectors. `xp` is numpy when serving and jax.numpy when training, so the two cannot disagree."""
    present = numbers > 0
    by_word = (tower["trigrams"][numbers] * present[..., None]).sum(2)
    if "window" in tower:
        padded = xp.pad(by_word / 2, ((0, 0), (1, 1), (0, 0)))
        windows = xp.concatenate([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], 2)
        is_word = present.any(2)[..., None]
        pooled = xp.where(is_word, xp.tanh(windows @ tower["window"]), -1).max(1)
        hidden = pooled - pooled.mean(1, keepdims=True)
    else:
        hidden = xp.tanh(by_word.sum(1) / xp.sqrt(present.sum((1, 2)) + 1)[:, None])
    output = xp.tanh(xp.tanh(hidden @ tower["hidden"]) @ tower["output"]) * present.any((1, 2))[:, None]
    return output / xp.sqrt((output**2).sum(1, keepdims=True) + 1e-12)


def untrained(architecture: str) -> Towers:
    """All towers start with the same weights, so their similarity is roughly the overlap of trigrams."""
    random = np.random.default_rng(0)

    def rotation(columns: int) -> Floats:
        return np.asarray(np.linalg.qr(random.normal(size=(_WIDTH, _WIDTH)))[0][:, :columns])

    tower = {
        "trigrams": random.normal(0, 0.5, (_TRIGRAMS, _WIDTH)),
        "hidden": rotation(_WIDTH),
        "output": rotation(_OUTPUT),
    }
    if architecture == "cdssm":
        tower["window"] = np.vstack([0.2 * rotation(_WIDTH), rotation(_WIDTH), 0.2 * rotation(_WIDTH)])
    return {
        field: {role: {k: v.astype(np.float32) for k, v in tower.items()} for role in ("query", "result")}
        for field in FIELDS
    }


def stored(architecture: str, towers: Towers) -> StoredTowers:
    weights = {
        f"{field}/{role}/{layer}": np.asarray(array).astype("<f2").tobytes()
        for field, pair in towers.items()
        for role, tower in pair.items()
        for layer, array in tower.items()
    }
    return StoredTowers(MODEL_FORMAT, architecture, weights)


def restored(model: StoredTowers) -> Towers:
    towers: dict[str, dict[str, Any]] = {field: {"query": {}, "result": {}} for field in FIELDS}
    for name, raw in model.weights.items():
        field, role, layer = name.split("/")
        columns = _OUTPUT if layer == "output" else _WIDTH
        towers[field][role][layer] = np.frombuffer(raw, "<f2").astype(np.float32).reshape(-1, columns)
    return towers


class TowerEncoder(Encoder):
    def __init__(self, architecture: str, towers: Towers, version: str = "") -> None:
        super().__init__(architecture, version)
        self._towers = towers

    def encode_fast(self, text: EncoderInput, role: Role) -> Floats:
        parts = [text.title if role == "query" else getattr(text, field) for field in FIELDS]
        halves = [forward(np, self._towers[f][role], hashed([part]))[0] for f, part in zip(FIELDS, parts, strict=True)]
        return normalised(np.concatenate(halves).astype(float))


@lru_cache(maxsize=50_000)
def _trigrams(word: str) -> tuple[int, ...]:
    padded = f"#{word[:_MAX_TRIGRAMS]}#"
    return tuple(1 + xxh32_intdigest(padded[n : n + 3].encode()) % (_TRIGRAMS - 1) for n in range(len(padded) - 2))
