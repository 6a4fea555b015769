"""The order of groups, and of results inside a group."""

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

_PAGERANK_OF_RANK: Final = -2.1
_DAMPING: Final = 0.85


@dataclass
class SortContext:
    """What an order may ask about a list."""

    query: str
    results: Mapping[str, Text]
    """In the engine's order."""
    seed: int = 0
    clicks: Mapping[str, float] = field(default_factory=dict)
    """On each result, by all users."""
    session: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """For each folder id, this session's satisfied and unsatisfied clicks in it."""

    def __post_init__(self) -> None:
        self._rank = {name: rank for rank, name in enumerate(self.results, 1)}

    def ranks(self, folder: Folder) -> list[int]:
        return [self._rank[name] for name in folder.results]


def _share(folder: Folder, facts: SortContext) -> float:
    """The goal's share; else the folder's clicks; else what its ranks would draw."""
    if folder.share is not None:
        return folder.share + 1e-6
    return sum(facts.clicks.get(name, 0.0) for name in folder.results) + sum(r**-0.5 for r in facts.ranks(folder))


def _session(folder: Folder, facts: SortContext) -> float:
    satisfied, unsatisfied = facts.session.get(folder.id, (0, 0))
    return math.log(_share(folder, facts)) + satisfied * SATISFIED_LOG_ODDS + unsatisfied * UNSATISFIED_LOG_ODDS


def _query(folder: Folder, facts: SortContext) -> float:
    texts = (facts.results[name] for name in folder.results)
    centre = unit(total(unit(term_weights(plain(text.title), plain(text.snippet))) for text in texts))
    return dot(unit(dict.fromkeys(terms(facts.query), 1.0)), centre)


_SCORES: Final[dict[str, Callable[[Folder, SortContext], float]]] = {
    "session": _session,
    "share": _share,
    "avg-pr": lambda folder, facts: mean(rank**_PAGERANK_OF_RANK for rank in facts.ranks(folder)),
    "sum-pr": lambda folder, facts: sum(rank**_PAGERANK_OF_RANK for rank in facts.ranks(folder)),
    "avg-rank": lambda folder, facts: -mean(facts.ranks(folder)),
    "min-rank": lambda folder, facts: -min(facts.ranks(folder)),
    "avg-value": lambda folder, _: mean(map(folder.value, folder.results)),
    "max-value": lambda folder, _: max(map(folder.value, folder.results)),
    "size": lambda folder, _: len(folder.results),
    "query": _query,
    "random": lambda folder, facts: fingerprint(facts.seed, facts.query, folder.label),
}
ORDERS: Final = (*_SCORES, "alphabetical")
INNER_ORDERS: Final = ("engine", "visits", "pagerank")


def sort_folders(folders: Iterable[Folder], order: str, facts: SortContext) -> list[Folder]:
    """Best first. A tie goes to the folder with the engine's higher result."""
    by_rank = sorted(folders, key=lambda folder: min(facts.ranks(folder)))
    if order == "alphabetical":
        return sorted(by_rank, key=lambda folder: folder.label.casefold())
    return sorted(by_rank, key=lambda folder: -_SCORES[order](folder, facts))


def pagerank(names: Sequence[str], links: Iterable[tuple[str, str, float]]) -> dict[str, float]:
    """Over the weighted links among these pages. From a page with none, the surfer goes anywhere."""
    row, size = {name: number for number, name in enumerate(names)}, len(names)
    weights = np.zeros((size, size))
    for source, target, weight in links:
        if source != target and source in row and target in row:
            weights[row[source], row[target]] += weight
    weights[~weights.any(1)] = 1
    moves = weights / weights.sum(1, keepdims=True)
    ranks = np.linalg.solve(np.eye(size) - _DAMPING * moves.T, np.full(size, (1 - _DAMPING) / max(size, 1)))
    # Rounded, so that pages that are alike tie exactly.
    return dict(zip(names, ranks.round(12).tolist(), strict=True))
