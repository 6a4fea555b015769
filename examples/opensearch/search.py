"""Searches OpenSearch, and has goalstream re-rank and group the hits. This is the file to copy from."""

import logging
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from aiohttp import ClientError, ClientSession, ClientTimeout

Json = dict[str, Any]

APP = "shop"
INDEX = "goalstream-example"
CANDIDATES = 50
"""How many hits are re-ranked. Taking more than a page lets a result rise from a later one."""

log = logging.getLogger(__name__)


def search_request(text: str, brand: str) -> Json:
    request = {
        "query": {"multi_match": {"query": text, "fields": ["title^2", "description", "brand"]}},
        "size": CANDIDATES,
        "aggs": {"brands": {"terms": {"field": "brand.keyword"}}},
    }
    return request | {"post_filter": {"term": {"brand.keyword": brand}}} if brand else request


def as_result(hit: Json) -> Json:
    product = hit["_source"]
    return {
        "id": hit["_id"],
        "title": product["title"],
        "snippet": product["description"],
        # All of a shop's URLs have one host, so the brand is the domain that clicks are counted for.
        "domain": product["brand"],
        "score": hit["_score"],
        "fields": {"price": product["price"]},
    }


def with_boosts(request: Json, boosts: Json) -> Json:
    functions = [{"filter": {"ids": {"values": [name]}}, "weight": weight} for name, weight in boosts["urls"].items()]
    # The default mapping splits `brand` into lower-case words, and keeps the exact name in `brand.keyword`.
    for brand, weight in boosts["domains"].items():
        functions.append({"filter": {"term": {"brand.keyword": brand}}, "weight": weight})
    return request | {"query": {"function_score": {"query": request["query"], "functions": functions}}}


async def find(http: ClientSession, opensearch: str, request: Json) -> Json:
    async with http.post(f"{opensearch}/{INDEX}/_search", json=request, raise_for_status=True) as reply:
        found: Json = await reply.json()
        return found


@dataclass
class Goalstream:
    http: ClientSession
    address: str
    timeout_s: float

    async def ask(self, path: str, body: Json | None = None) -> Json | None:
        """goalstream's reply, or None if it fails or is slow. Search must work without it."""
        try:
            async with self.http.request(
                "POST" if body else "GET",
                f"{self.address}{path}?app={APP}",
                json=body,
                timeout=ClientTimeout(self.timeout_s),
                raise_for_status=True,
            ) as reply:
                answer: Json = await reply.json()
                return answer
        except (ClientError, TimeoutError) as error:
            log.warning("Going on without goalstream: %s", getattr(error, "status", type(error).__name__))
            return None

    async def rerank(self, hits: list[Json], context: Json) -> tuple[list[Json], Json | None]:
        """The hits in the order to show, and goalstream's reply. `context` has the `session` and the `query`."""
        reply = await self.ask("/v1/rerank", context | {"results": list(map(as_result, hits)), "record": True})
        if reply is None:
            return hits, None
        by_id = {hit["_id"]: hit for hit in hits}
        return [by_id[result["id"]] for result in reply["results"]], reply

    async def boost(self, request: Json, session: str) -> Json:
        """The other way to re-rank: OpenSearch itself applies the session's boosts."""
        signal = await self.ask(f"/v1/sessions/{quote(session, safe='')}")
        return with_boosts(request, signal["boosts"]) if signal else request

    async def goals(self, hits: list[Json], text: str) -> list[Json]:
        """The groups of the hits. They are in order of share, so that the tabs stay where they are."""
        reply = await self.ask("/v1/group", {"query": text, "results": list(map(as_result, hits)), "order": "share"})
        return [group for group in reply["groups"] if group["results"]] if reply else []
