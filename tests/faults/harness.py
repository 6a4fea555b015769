import sys
import time
from collections import Counter
from contextlib import suppress
from random import Random

from streams.errors import GoalstreamError
from streams.state.schema import EMBEDDED, QUERY_CODEC, QUERY_PREFIX
from streams.wall import wall_ms
from tests.faults.faults import FAULTS, snapshot
from tests.faults.load import Load, steady_traffic
from tests.running import Embedded
from tests.servers import Kafka, Redis
from tests.system.cluster import Cluster
from tests.traffic import untidy_traffic

_SESSIONS_A_FAULT = 90
_COUNTS = (
    "impressions",
    "clicks",
    "dwells",
    "conversions",
    "duplicates",
    "orphan_clicks",
    "sessions",
    "feedback_sessions",
)


class Run:
    """A deployment, and its supervisor."""

    def __init__(self, folder, kafka, redis, cluster, load, seed, takeover_s):
        self.load = load
        self.folder, self.kafka, self.redis, self.cluster, self.takeover_s = folder, kafka, redis, cluster, takeover_s
        self.random, self.redis_files = Random(seed), redis.log.with_name("appendonlydir")
        self.takeovers_s, self.snapshots, self.poisoned, self.wanted = [], [], 0, 1

    def alive(self):
        return [worker for worker in self.cluster.workers if worker.poll() is None]

    def pick(self):
        return self.random.choice(self.alive())

    def scale(self, count):
        self.wanted = count
        while len(self.alive()) > count:
            (leaving := self.pick()).terminate()
            assert leaving.wait(60) == 0, f"SIGTERM did not drain it:\n{leaving.log.read_text()}"
        self.settle()

    def restart_the_dead(self):
        for _ in range(self.wanted - len(self.alive())):
            program = (sys.executable, "-m", "tests.faults.worker")
            self.cluster.start_worker("--takeover-after", f"{self.takeover_s}s", program=program)

    def settle(self, restart=True, without=None):
        """Until the live workers, and only they, own the tasks; after a restart, until each has made progress too."""
        since_ms = wall_ms() if restart and not without else 0

        def settled():
            if restart:
                self.restart_the_dead()
            with suppress(GoalstreamError):
                statuses = self.cluster.statuses()
                owners = {status.owner.rpartition(":")[2] for status in statuses}
                live = {str(worker.pid) for worker in self.alive() if worker is not without}
                return owners == live and all(status.progress_ms >= since_ms for status in statuses)

        self.cluster.wait_until(settled, "the workers to settle", timeout_s=200)


def learned_pages(store, topology):
    """By query. A page learned twice, or never, would show here."""
    stored = (pair for task in topology.query_tasks() for pair in store.scan(str(task), QUERY_PREFIX))
    return {key: goals.sessions for key, raw in stored if (goals := QUERY_CODEC.decode(raw).goals)}


def run(folder, count, seed, takeover_s):
    """Every kind of fault comes once in each round, in an order that the seed decides."""
    events = untidy_traffic(_SESSIONS_A_FAULT * (count + 2), seed)
    events = sorted(events + steady_traffic(events[-1]["time"]), key=lambda event: event["time"])
    with Embedded() as clean:
        clean.send(*events).finish()
        counts, outputs, learned = clean.counts, clean.outputs, learned_pages(clean.pipeline.store, EMBEDDED)
    with (
        Kafka(folder) as kafka,
        Redis(folder / "redis", "--appendonly", "yes", "--auto-aof-rewrite-percentage", "0") as redis,
        Cluster(kafka.address, redis.url, "faults", folder, partitions=3) as cluster,
    ):
        load = Load(cluster, events)
        broken = Run(folder, kafka, redis, cluster, load, seed, takeover_s)
        plan = [fault for _ in range(0, count, len(FAULTS)) for fault in broken.random.sample(FAULTS, len(FAULTS))][
            :count
        ]
        broken.settle()
        load.start()
        for number, fault in enumerate(plan, 1):
            load.allowed, started = len(events) * number // (count + 2) * 2 // 3, time.monotonic()
            snapshot(broken)
            fault(broken)
            broken.settle()
            print(f"{number:>4} {fault.__name__} {time.monotonic() - started:.0f} s, {load.sent} events", flush=True)
        assert load.sent < len(events), "the load ran out before the faults did"
        load.allowed = len(events)
        load.join()
        assert load.error is None
        broken.settle()
        cluster.wait_for(records=len(events) + broken.poisoned, sessions=counts["sessions"])
        cluster.wait_until(lambda: learned_pages(cluster.store, cluster.topology) == learned, "each page, once")
        found = cluster.outputs()
        assert {name: cluster.counts()[name] for name in _COUNTS} == {name: counts[name] for name in _COUNTS}
        assert found.feedback() == outputs.feedback()
        assert found.counters() == outputs.counters()
        assert len({reject["id"] for reject in found["rejects"]}) == cluster.counts()["rejected"] == broken.poisoned
        logs = [worker.log.read_text() for worker in cluster.workers]
        assert not [log for log in logs if "jaguar" in log]
    return {
        "faults": Counter(fault.__name__ for fault in plan),
        "events": len(events),
        "events_delayed": load.delayed,
        "feedback_sessions": len(outputs.feedback()),
        "sent_again": len(found["feedback-sessions"]) - len(outputs.feedback()),
        "slowest_takeover_s": round(max(broken.takeovers_s, default=0), 1),
        "workers_that_gave_up": Counter(
            line for log in logs for line in log.splitlines() if line.startswith("Error: ")
        ),
    }
