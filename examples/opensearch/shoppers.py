"""Invents a day of searches, so that the shop's two ambiguous queries have goals from the start."""

import random
import time
from collections.abc import Iterator

from search import APP, Json, as_result

SHOPPERS = 300
"""For each query."""
SHARES = {
    "mouse": {"computers": 0.5, "pets": 0.3, "garden": 0.2},
    "filter": {"kitchen": 0.45, "cameras": 0.3, "pets": 0.25},
}
"""The share of each query's shoppers who want each department."""
DAY_MS = 86_400_000
CLICK_CHANCE = 0.6


def past_events(query: str, hits: list[Json]) -> Iterator[Json]:
    """Each shopper reads the whole list, and opens some products of the one department that they want."""
    chance = random.Random(query)
    shares = SHARES[query]
    for number in range(SHOPPERS):
        (wanted,) = chance.choices(list(shares), list(shares.values()))
        at_ms = time.time_ns() // 1_000_000 - DAY_MS + number * DAY_MS // (2 * SHOPPERS)
        shopper = {"app": APP, "session": f"{query}-{number}"}
        results = list(map(as_result, hits))
        yield shopper | {"type": "impression", "id": "list", "time": at_ms, "query": query, "results": results}
        for hit in hits:
            if hit["_source"]["department"] == wanted and chance.random() < CLICK_CHANCE:
                at_ms += 60_000
                yield shopper | {"type": "click", "impression": "list", "time": at_ms, "result": hit["_id"]}
