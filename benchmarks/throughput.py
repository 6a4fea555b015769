"""CPU for each event, and how it changes with the traffic's size and shape."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.bench import beside, cpu_s, median_round, publish, wait_until_done, with_children
from benchmarks.workload import copies, workload
from streams.settings import WorkerSettings
from streams.wall import wall_ms
from tests.events import write_log
from tests.running import goalstream, serving
from tests.servers import redis_cluster
from tests.system.cluster import Cluster

_IDLE_S = 40
_TAKEOVER = f"{WorkerSettings().takeover_after_ms}ms"


def replay(bench):
    events = workload(bench.topics, bench.searches)
    log, count = write_log(bench.new_folder() / "log", events), len(events)
    del events  # Or the collector would slow the baseline.

    def once():
        folder, started = bench.new_folder(), time.process_time()
        with log.open("rb") as lines:
            for line in lines:
                json.loads(line)
        parsing_s = time.process_time() - started
        replay_s = _command_cpu_s("replay", log, "--data", folder, "--out", folder)
        return beside(_per_event(replay_s, count), _per_event(parsing_s, count))

    return median_round(once, "us_per_event")


def worker(bench):
    events = workload(bench.topics, bench.searches)

    def once():
        with bench.deployment() as cluster:
            before = cpu_s(cluster.redis_server.process), _log_bytes(bench)
            ours = _through_workers(cluster, events)
            redis_s, kafka_bytes = cpu_s(cluster.redis_server.process) - before[0], _log_bytes(bench) - before[1]
            cluster.workers[0].kill()
            topics = [cluster.settings.topic(name) for name in ("impressions", "clicks")]
            script = Path(__file__).with_name("empty_agent.py")
            command = [sys.executable, script, cluster.settings.kafka, cluster.name + "-empty", str(len(events))]
            empty_s = float(subprocess.check_output([*command, *topics], cwd=cluster.folder))
        more = {
            "redis_us_per_event": _per_event(redis_s, len(events))["us_per_event"],
            "kafka_bytes_per_event": kafka_bytes // len(events),
            "events_a_search": round(len(events) / bench.searches, 2),
        }
        return ours | beside(ours, _per_event(empty_s, len(events))) | more

    return median_round(once, "us_per_event")


def growth(bench):
    """The usual size is long enough, in event time, for sessions to expire."""
    searches, topics = bench.searches // 5, bench.topics
    sizes = {
        "usual": (topics, searches, 3),
        "10x events": (topics, 10 * searches, 3),
        "10x events and open sessions": (topics, 10 * searches, 30),
        "10x events and queries": (copies(topics, 10), 10 * searches, 3),
        "10x queries, same events": (copies(topics, 10), searches, 3),
    }
    return _compared({name: _on_a_new_deployment(bench, workload(*size)) for name, size in sizes.items()})


def shapes(bench):
    events, folder = workload(bench.topics, bench.searches), bench.new_folder()
    found = {
        "usual": _on_a_new_deployment(bench, events),
        "one query has half": _on_a_new_deployment(bench, workload(bench.topics, bench.searches, hot=True)),
        "two workers": _on_a_new_deployment(bench, events, workers=2),
    }
    with (
        redis_cluster(folder) as nodes,
        Cluster(bench.kafka.address, nodes[0].url, folder.name, folder, redis_cluster=True) as cluster,
    ):
        found["Redis Cluster"] = _through_workers(cluster, events)
    return _compared(found)


def partitions(bench):
    """The same backlog on 4 and on 64 partitions, and then what the worker spends while no event comes."""
    events, found = workload(bench.topics, bench.searches), {}
    for name, count in (("usual", 4), ("64 partitions", 64)):
        with bench.deployment(partitions=count) as cluster:
            found[name] = _through_workers(cluster, events)
            time.sleep(70)
            before = cpu_s(*cluster.workers), _offsets(cluster)
            time.sleep(_IDLE_S)
            found[name]["idle_cores"] = round((cpu_s(*cluster.workers) - before[0]) / _IDLE_S, 3)
            found[name]["idle_messages_a_second"] = round((_offsets(cluster) - before[1]) / _IDLE_S)
    return _compared(found)


def _offsets(cluster):
    return sum(status.offset for status in cluster.statuses())


def forgets(bench):
    """A replay into a store that has had a thousand commands to forget, against one that has had none."""
    events = [event | {"user": f"user of {event['session']}"} for event in workload(bench.topics, bench.searches)]
    log, count = write_log(bench.new_folder() / "log", events), len(events)
    del events

    def replay_after(commands):
        folder = bench.new_folder()
        with serving(folder, "--data", folder) as call:
            for number in range(commands):
                assert call("/v1/admin/forget", {("user", "session", "query")[number % 3]: f"gone {number}"})[0] == 200
        return _per_event(_command_cpu_s("replay", log, "--data", folder), count)

    return median_round(lambda: beside(replay_after(1000), replay_after(0)), "us_per_event")


def _command_cpu_s(*words):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    goalstream(*words)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])


def rebalance(bench):
    """From a signal to one of two workers until the other has loaded every task."""
    events, found = workload(bench.topics, 2 * bench.searches, a_second=500), {}
    with bench.deployment() as cluster:
        publish(cluster, events, close=False)
        survivor = cluster.start_worker("--takeover-after", _TAKEOVER)
        cluster.wait_until(
            lambda: cluster.counts()["clicks"] + cluster.counts()["impressions"] == len(events), "the log", 900
        )
        keys = cluster.redis.keys("*sessions*residents")
        found["open_sessions"] = sum(map(cluster.redis.hlen, keys))
        for name in ("terminate", "kill"):
            leaving = cluster.start_worker("--takeover-after", _TAKEOVER)
            _until_owned_by(cluster, [survivor, leaving])
            time.sleep(5)
            getattr(leaving, name)()
            found[f"{name}_s"] = _until_owned_by(cluster, [survivor])
    return found


def _until_owned_by(cluster, workers):
    started_ms, pids = wall_ms(), {str(worker.pid) for worker in workers}
    cluster.wait_until(lambda: {status.owner.rpartition(":")[2] for status in cluster.statuses()} == pids, "new owners")
    return round((wall_ms() - started_ms) / 1000, 1)


def _on_a_new_deployment(bench, events, workers=1):
    with bench.deployment() as cluster:
        return _through_workers(cluster, events, workers)


def _through_workers(cluster, events, count=1):
    """A backlog, from the workers' joining to the end of the log's close."""
    publish(cluster, events)
    searches = sum(event["type"] == "impression" for event in events)
    workers, peaks = [cluster.start_worker() for _ in range(count)], [0] * 4
    cluster.wait_until(lambda: any(status.owner for status in cluster.statuses()), "a worker")
    started, started_cpu_s = time.monotonic(), cpu_s(*workers)

    def note_memory():
        quarter = min(4 * cluster.counts()["impressions"] // searches, 3)
        peaks[quarter] = max(peaks[quarter], *map(_megabytes, workers))

    wait_until_done(cluster, events, note_memory)
    pace = round(len(events) / (time.monotonic() - started))
    return _per_event(cpu_s(*workers) - started_cpu_s, len(events)) | {
        "events_a_second": pace,
        "peak_mb_by_quarter": peaks,
    }


def _megabytes(worker):
    """What its two processes share counts once."""
    return sum(one.memory_full_info().pss for one in with_children(worker)) // 10**6


def _compared(found):
    return {
        name: one | {"cpu_ratio": round(one["us_per_event"] / found["usual"]["us_per_event"], 2)}
        for name, one in found.items()
    }


def _per_event(seconds, events):
    return {"us_per_event": round(seconds / events * 1e6, 1)}


def _log_bytes(bench):
    return sum(path.stat().st_size for path in bench.folder.glob("kafka/run*/*.log"))
