"""Sorts folders, and the results inside a folder."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import Final

import numpy as np

from models.events import Text
from models.goals.view import SATISFIED_LOG_ODDS, UNSATISFIED_LOG_ODDS
from models.grouping.folders import Folder
from models.keys import fingerprint
from models.text.terms import plain, terms
from models.text.vectors import dot, term_weights, total, unit

# The engine's PageRank is unknown, so the `-pr` orders use rank to this power in its place.
_PAGERANK_OF_RANK: Final = -2.1
# PageRank's customary damping factor.
_DAMPING: Final = 0.85


@dataclass
class SortContext:
    """What a sort order may ask about a list."""

    query: str
    results: Mapping[str, Text]
    """The results in the engine's order."""
    seed: int = 0
    clicks: Mapping[str, float] = field(default_factory=dict)
    """All users' clicks on each result."""
    session: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """For each folder id, this session's satisfied and unsatisfied clicks in it."""

    def __post_init__(self) -> None:
        self._rank = {name: rank for rank, name in enumerate(self.results, 1)}

    def ranks(self, folder: Folder) -> list[int]:
        return [self._rank[name] for name in folder.results]


def _share(folder: Folder, context: SortContext) -> float:
    """The goal's share if it has one. Otherwise the folder's clicks, plus those that its ranks alone would draw."""
    if folder.share is not None:
        return folder.share + 1e-6
    return sum(context.clicks.get(name, 0.0) for name in folder.results) + sum(r**-0.5 for r in context.ranks(folder))


def _session(folder: Folder, context: SortContext) -> float:
    """The log odds that this session has the folder's goal."""
    satisfied, unsatisfied = context.session.get(folder.id, (0, 0))
    return math.log(_share(folder, context)) + satisfied * SATISFIED_LOG_ODDS + unsatisfied * UNSATISFIED_LOG_ODDS


def _query(folder: Folder, context: SortContext) -> float:
    texts = (context.results[name] for name in folder.results)
    centre = unit(total(unit(term_weights(plain(text.title), plain(text.snippet))) for text in texts))
    return dot(unit(dict.fromkeys(terms(context.query), 1.0)), centre)


_SCORES: Final[dict[str, Callable[[Folder, SortContext], float]]] = {
    "session": _session,
    "share": _share,
    "avg-pr": lambda folder, context: mean(rank**_PAGERANK_OF_RANK for rank in context.ranks(folder)),
    "sum-pr": lambda folder, context: sum(rank**_PAGERANK_OF_RANK for rank in context.ranks(folder)),
    "avg-rank": lambda folder, context: -mean(context.ranks(folder)),
    "min-rank": lambda folder, context: -min(context.ranks(folder)),
    "avg-value": lambda folder, _: mean(map(folder.value, folder.results)),
    "max-value": lambda folder, _: max(map(folder.value, folder.results)),
    "size": lambda folder, _: len(folder.results),
    "query": _query,
    "random": lambda folder, context: fingerprint(context.seed, context.query, folder.label),
}
ORDERS: Final = (*_SCORES, "alphabetical")
INNER_ORDERS: Final = ("engine", "visits", "pagerank")


def sort_folders(folders: Iterable[Folder], order: str, context: SortContext) -> list[Folder]:
    """Best first. A tie goes to the folder with the engine's higher result."""
    by_rank = sorted(folders, key=lambda folder: min(context.ranks(folder)))
    if order == "alphabetical":
        return sorted(by_rank, key=lambda folder: folder.label.casefold())
    return sorted(by_rank, key=lambda folder: -_SCORES[order](folder, context))


def pagerank(names: Sequence[str], links: Iterable[tuple[str, str, float]]) -> dict[str, float]:
    """PageRank over the weighted links among these results. From a result with no link, the surfer goes anywhere."""
    row = {name: number for number, name in enumerate(names)}
    size = len(names)
    weights = np.zeros((size, size))
    for source, target, weight in links:
        if source != target and source in row and target in row:
            weights[row[source], row[target]] += weight
    weights[~weights.any(1)] = 1
    moves = weights / weights.sum(1, keepdims=True)
    ranks = np.linalg.solve(np.eye(size) - _DAMPING * moves.T, np.full(size, (1 - _DAMPING) / max(size, 1)))
    # Rounding makes results with the same links tie exactly.
    return dict(zip(names, ranks.round(12).tolist(), strict=True))
