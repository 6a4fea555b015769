"""From a click's being published to its showing in /v1/rerank, while pages close and goals are refitted."""

import asyncio
import gc
import json
import time
from itertools import count

import aiohttp
from aiokafka import TopicPartition

from benchmarks.bench import beside, cpu_s, median_round, message, percentiles, publish
from benchmarks.workload import workload
from streams.kafka.clients import open_consumer
from streams.kafka.messages import Message
from streams.kafka.producer import open_producer
from tests.running import serving

_A_SECOND = 1000
_SECONDS = 40
_STEP_S = 0.01
_POLL_S = 0.004


def measure(bench, workers=1):
    """Sessions time out in 2 minutes of event time, so that pages close from the start."""
    events = workload(bench.topics, 10_000 + _A_SECOND * _SECONDS)
    return median_round(lambda: _once(bench, events, workers), "p99_ms")


def _once(bench, events, count):
    past, live = events[:15_000], events[15_000 : 15_000 + _A_SECOND * _SECONDS]
    with bench.deployment() as cluster, serving(cluster.folder, *cluster.both) as call:
        publish(cluster, past, close=False)
        workers = cluster.start_workers(count, "--session-timeout", "2m")
        cluster.wait_for(records=len(past))
        before, before_s = cluster.counts(), cpu_s(*workers)
        cluster.redis.config_resetstat()
        ours, hops = asyncio.run(_under_load(cluster, call.address, live))
        worker_us, during = (cpu_s(*workers) - before_s) / len(live) * 1e6, cluster.counts() - before
        calls = {
            name.removeprefix("cmdstat_"): one["calls"] for name, one in cluster.redis.info("commandstats").items()
        }
    more = {"probes": len(ours), "goal_updates": during["goal_updates"], "worker_us_per_event": round(worker_us)}
    # These include what scripts call, and the probes' reads.
    more["redis_calls_a_second"] = {name: count // _SECONDS for name, count in calls.items() if count >= _SECONDS}
    return beside(percentiles(ours), percentiles(hops)) | more


async def _under_load(cluster, address, events):
    ours, hops, latest = [], [], events[0]
    # Nothing else is sent to this topic, or reads it.
    spare = TopicPartition(cluster.settings.topic("rejects"), 0)

    async def load():
        nonlocal latest
        started, step = time.perf_counter(), round(_A_SECOND * _STEP_S)
        for first in range(0, len(events), step):
            await asyncio.sleep(started + first / _A_SECOND - time.perf_counter())
            await producer.deliver([message(cluster, event) for event in events[first : first + step]], 60)
            latest = events[first]

    async def probe(name):
        common = {"session": name, "time": latest["time"]}
        search = {"query": "probe", "results": [{"id": "a"}, {"id": "b"}]}
        await prober.deliver([message(cluster, {"type": "impression", "id": "i", **common, **search})], 60)
        await asyncio.sleep(0.03)
        click = message(cluster, {"type": "click", "impression": "i", **common, "result": "b", "dwell_s": 1})
        body, started = json.dumps({"session": name, "explain": True, **search}), time.perf_counter()
        await prober.deliver([click], 60)
        while b"clickcount_url_total" not in await (await http.post(f"{address}/v1/rerank", data=body)).read():
            await asyncio.sleep(_POLL_S)
        ours.append(time.perf_counter() - started)
        started = time.perf_counter()
        await asyncio.gather(prober.deliver([Message(spare.topic, None, click.value, 0)], 60), consumer.getone())
        hops.append(time.perf_counter() - started)

    gc.freeze()
    async with (
        open_producer(cluster.settings) as producer,
        open_producer(cluster.settings) as prober,
        open_consumer(cluster.settings) as consumer,
        aiohttp.ClientSession() as http,
    ):
        consumer.assign([spare])
        loading, numbers = asyncio.create_task(load()), count()
        while not loading.done():
            await probe(f"probe{next(numbers)}")
    return ours[5:], hops[5:]
