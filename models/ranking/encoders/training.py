"""Trains the towers with JAX, so that a query is nearer to its clicked result than to the others in its batch."""

from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from models.ranking.encoders.base import Encoder, EncoderInput
from models.ranking.encoders.towers import FIELDS, Tower, Towers, forward, hashed, untrained

_BATCH: Final = 64
# Cosines lie between -1 and 1, which is too narrow a range for a softmax.
_INVERSE_TEMPERATURE: Final = 10.0
# A trigram's row is updated only when a batch holds that trigram, so those rows take larger steps.
_LEARNING_RATES: Final = {"trigrams": 2e-2, "window": 2e-4, "hidden": 2e-4, "output": 2e-4}
_NEGATIVES: Final = 100


class TrainingPair(NamedTuple):
    query: str
    result: EncoderInput


def train(architecture: str, pairs: Sequence[TrainingPair], steps: int, progress: Callable[[int], None]) -> Towers:
    """`progress` counts up to twice `steps`: titles first, then URLs."""
    towers = untrained(architecture)
    for number, field in enumerate(FIELDS):
        texts = [(pair.query, text) for pair in pairs if (text := getattr(pair.result, field))]
        if len(texts) > 1:
            towers[field] = _fit(towers[field], texts, steps, lambda step, n=number: progress(n * steps + step))  # type: ignore[misc]
    return towers


def reciprocal_rank(encoder: Encoder, pairs: Sequence[TrainingPair]) -> float:
    """The mean reciprocal rank of each query's own result, among up to 100 that were clicked for other queries."""
    results = encoder.results([pair.result for pair in pairs])
    random = np.random.default_rng(0)
    scores = []
    for row, pair in enumerate(pairs):
        others = [
            n
            for n in random.permutation(len(pairs))[:_NEGATIVES]
            if pairs[n].query != pair.query and pairs[n].result != pair.result
        ]
        similarity = results[[row, *others]] @ encoder.query(pair.query)
        scores.append(1 / (similarity >= similarity[0]).sum())
    return float(np.mean(scores))


def _fit(
    pair: dict[str, Tower], texts: list[tuple[str, str]], steps: int, progress: Callable[[int], None]
) -> dict[str, Tower]:
    layers = {role: {layer: layer for layer in tower} for role, tower in pair.items()}
    optimiser = optax.multi_transform({layer: optax.adam(rate) for layer, rate in _LEARNING_RATES.items()}, layers)

    def loss(towers: Any, queries: Any, results: Any, candidates: Any) -> Any:
        similarity = (
            _INVERSE_TEMPERATURE * forward(jnp, towers["query"], queries) @ forward(jnp, towers["result"], results).T
        )
        return -jnp.diag(jax.nn.log_softmax(jnp.where(candidates, similarity, -1e9))).mean()

    @jax.jit
    def step(towers: Any, state: Any, *batch: Any) -> Any:
        updates, state = optimiser.update(jax.grad(loss)(towers, *batch), state)
        return optax.apply_updates(towers, updates), state

    random = np.random.default_rng(0)
    state = optimiser.init(pair)
    for done in range(steps):
        queries, results = zip(*(texts[n] for n in random.integers(len(texts), size=_BATCH)), strict=True)
        # A pair with the same result or the same query is not a negative example.
        same = np.equal.outer(np.array(queries), np.array(queries)) | np.equal.outer(
            np.array(results), np.array(results)
        )
        pair, state = step(pair, state, hashed(queries), hashed(results), ~same | np.eye(_BATCH, dtype=bool))
        progress(done + 1)
    return {role: {layer: np.asarray(array) for layer, array in tower.items()} for role, tower in pair.items()}
