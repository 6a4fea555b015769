"""What re-ranking wins once users see its order, and it learns from their clicks. The users are simulated."""

import math
from collections.abc import Callable
from random import Random
from statistics import mean
from typing import Any

from tests.events import at, click, show
from tests.running import Embedded

_LISTED = 30
_ON_PAGE = 10
_QUERIES = 6
_SEARCHES_A_QUERY = 500
_SEEDS = 21, 22, 23

Attention = Callable[[int, bool], float]
"""The chance that a user looks at a position, given whether they have clicked above it."""
USERS: dict[str, Attention] = {
    "skim": lambda position, _: (position + 1) ** -0.9,
    "stop at a click": lambda position, has_clicked: 0.9**position * (not has_clicked),
}
ENGINES = {"weak": 2.0, "fair": 1.0, "strong": 0.3}
"""The noise in an engine's scores, against the spread of the results' merits."""


def _expected_clicks(attention: Attention, appeals: list[float]) -> float:
    total = 0.0
    unclicked = 1.0
    for position, appeal in enumerate(appeals[:_ON_PAGE]):
        first = unclicked * attention(position, False) * appeal
        total += first + (1 - unclicked) * attention(position, True) * appeal
        unclicked -= first
    return total


def gains(attention: Attention, noise: float, seed: int) -> tuple[float, float]:
    """Over the later half of a run: the clicks of our order, and those of a perfect one, over the engine's, less 1."""
    random = Random(seed)
    shelves = []
    for query in range(_QUERIES):
        scored = [((merit := random.gauss(0, 1)) + random.gauss(0, noise), merit) for _ in range(_LISTED)]
        ranked = enumerate(sorted(scored, reverse=True))
        shelves.append({f"{query}/{n}": 0.5 / (1 + math.exp(2 - merit)) for n, (_, merit) in ranked})
    ours = engine = perfect = 0.0
    waiting: list[dict[str, Any]] = []
    with Embedded() as live:
        for number in range(searches := _QUERIES * _SEARCHES_A_QUERY):
            shelf = shelves[number % _QUERIES]
            query = "abcdefgh"[number % _QUERIES] * 6
            time_s = number * 90
            reply = live.rerank(session=number, query=query, results=[{"id": name} for name in shelf], time=at(time_s))
            page = [{"id": one["id"], "engine_rank": one["engine_rank"]} for one in reply["results"][:_ON_PAGE]]
            waiting.append(show(time_s, results=page, query=query, session=number))
            has_clicked = False
            for position, result in enumerate(page):
                if random.random() < attention(position, has_clicked) * shelf[result["id"]]:
                    has_clicked = True
                    waiting.append(click(time_s + 1 + position, result["id"], session=number, dwell_s=50))
            if number % 20 == 0:
                live.send(*waiting)
                waiting.clear()
            if number >= searches / 2:
                ours += _expected_clicks(attention, [shelf[result["id"]] for result in page])
                engine += _expected_clicks(attention, list(shelf.values()))
                perfect += _expected_clicks(attention, sorted(shelf.values(), reverse=True))
    return ours / engine - 1, perfect / engine - 1


def measure(_: object) -> dict[str, object]:
    figures: dict[str, object] = {}
    for users, attention in USERS.items():
        for engine, noise in ENGINES.items():
            won, possible = zip(*(gains(attention, noise, seed) for seed in _SEEDS), strict=True)
            figures[f"{engine} engine, users who {users}"] = {
                "won": round(mean(won), 3),
                "possible": round(mean(possible), 3),
            }
    return figures
