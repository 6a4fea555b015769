"""Latency of /v1/rerank and /v1/group, for 100 results with text."""

import asyncio
import gc
import json
import signal
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from random import Random

import aiohttp

from benchmarks.bench import beside, percentiles, publish
from benchmarks.workload import workload
from tests.running import serving
from tests.servers import Program, free_ports

_A_SECOND = 300
_ROUTES = ("/v1/rerank", "/v1/group")


def latency(bench):
    """The routes take turns, so that each meets the same noise."""
    (port,), seconds, slow, degraded = free_ports(1), defaultdict(list), {}, 0
    with _served(bench) as (cluster, address, bodies):
        plain = [sys.executable, Path(__file__).with_name("plain_route.py"), port, cluster.redis_server.url]
        with Program(plain, cluster.folder / "plain.log", port):
            for turn in range(6):
                for name, url in {"plain": f"http://127.0.0.1:{port}/", **{r: address + r for r in _ROUTES}}.items():
                    replies = asyncio.run(_fire(url, bodies, _A_SECOND, 3))
                    seconds[name] += [took for took, _ in replies if turn]
                    degraded += sum(was for _, was in replies if turn)
        # The slow ways: text that has never been met, with goals to place it under and without.
        for name, query in (("new text", None), ("new text, no goals", "unknown")):
            fresh = [_with_new_text(body, number, query) for number, body in enumerate(bodies[:100])]
            slow[f"/v1/group, {name}, 20 a second"] = percentiles(
                [took for took, _ in asyncio.run(_fire(address + "/v1/group", fresh, 20, 5))]
            )
    return (
        slow
        | {route: beside(percentiles(seconds[route]), percentiles(seconds["plain"])) for route in _ROUTES}
        | {"degraded": degraded}
    )


def with_fields(bench):
    """Every result has ten fields of its own, in the log and in the requests."""
    (port,), seconds = free_ports(1), defaultdict(list)
    with _served(bench, _with_fields) as (cluster, address, bodies):
        plain = [sys.executable, Path(__file__).with_name("plain_route.py"), port, cluster.redis_server.url]
        with Program(plain, cluster.folder / "plain.log", port):
            for turn in range(6):
                for name, url in {"plain": f"http://127.0.0.1:{port}/", "ours": f"{address}/v1/rerank"}.items():
                    seconds[name] += [took for took, _ in asyncio.run(_fire(url, bodies, _A_SECOND // 3, 3)) if turn]
    return beside(percentiles(seconds["ours"]), percentiles(seconds["plain"]))


def _with_fields(result):
    return result | {"fields": _fields_of(result["url"])}


@cache
def _fields_of(url):
    random = Random(url)
    numbers = {name: round(random.uniform(1, 500), 2) for name in ("price", "rating", "reviews", "margin", "weight")}
    flags = {name: random.random() < 0.7 for name in ("in_stock", "on_sale")}
    strings = {"brand": f"brand {random.randrange(40)}", "colour": f"colour {random.randrange(12)}"}
    return numbers | flags | strings | {"tags": [f"tag {number}" for number in random.sample(range(200), 3)]}


def degraded(bench):
    found = {}
    with _served(bench) as (cluster, address, bodies):

        def note(name, a_second):
            replies = asyncio.run(_fire(address + "/v1/rerank", bodies, a_second, 5))
            found[name] = percentiles([took for took, _ in replies]) | {
                "degraded": round(sum(was for _, was in replies) / len(replies), 2)
            }

        note("healthy", 20)
        for a_second in (1000, 1500):
            note(f"{a_second} requests a second", a_second)
        cluster.redis_server.process.send_signal(signal.SIGSTOP)
        for a_second in (20, _A_SECOND):
            note(f"Redis stalled, {a_second} a second", a_second)
        cluster.redis_server.kill()
        note("Redis down", _A_SECOND)
    return found


@contextmanager
def _served(bench, enrich=lambda result: result):
    """Each request is for an open session with clicks, and a query with goals; 90 of its results are new to both."""
    events, random = workload(bench.topics, bench.searches // 5, a_second=5), Random(1)
    others = [document.as_result() for topic in bench.topics for document in topic.documents]
    lists = {
        topic.query: [d.as_result() for d in topic.documents]
        + [r | {"url": f"{r['url']}/{n}"} for n, r in enumerate(random.choices(others, k=90))]
        for topic in bench.topics[:20]
    }
    lists = {query: list(map(enrich, results)) for query, results in lists.items()}
    events = [e | {"results": list(map(enrich, e["results"]))} if "results" in e else e for e in events]
    clicked = {event["session"] for event in events if event["type"] == "click"}
    latest = [event for event in events[-6000:] if event.get("query") in lists and event["session"] in clicked]
    bodies = [
        json.dumps({"session": e["session"], "query": e["query"], "results": lists[e["query"]]}).encode()
        for e in latest
    ]
    with bench.deployment() as cluster:
        publish(cluster, events, close=False)
        worker = cluster.start_worker("--idle-after", "2s")
        cluster.wait_for(records=len(events), feedback_sessions=bench.searches // 20)
        time.sleep(5)
        worker.terminate()
        worker.wait()
        with serving(cluster.folder, *cluster.both) as call:
            assert call("/v1/overview")[1]["top"], "no query has goals"
            yield cluster, call.address, bodies


def _with_new_text(body, number, query):
    request = json.loads(body)
    results = [result | {"snippet": f"{result['snippet']} {number} {query}"} for result in request["results"]]
    return json.dumps(request | {"query": query or request["query"], "results": results}).encode()


async def _fire(url, bodies, a_second, seconds):
    """At a steady rate, whether or not replies keep up. Gives each one's time, and whether it was degraded."""

    async def one(body):
        started = time.perf_counter()
        async with http.post(url, data=body) as reply:
            assert reply.status == 200
            said = await reply.read()
        return time.perf_counter() - started, b'"degraded":true' in said[-30:]

    gc.freeze()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        started, sent = time.perf_counter(), []
        for number in range(a_second * seconds):
            await asyncio.sleep(started + number / a_second - time.perf_counter())
            sent.append(asyncio.create_task(one(bodies[number % len(bodies)])))
        return await asyncio.gather(*sent)
