"""Each fault takes the deployment, breaks it, and returns once the cause has gone."""

import shutil
import signal
import time
from contextlib import closing, contextmanager, suppress

import psutil
import redis
from kafka import KafkaProducer

from models.options import HOUR, MINUTE
from streams.state.schema import STAGES
from tests.faults.load import STEADY_APP, STEADY_GAP_MS
from tests.system.cluster import signal_all

POISON = [b"\xff\xfe\x00", b"[" * 50_000, None, b'{"type":"click","time":1e400}', b"null", b"x" * 1_000_001, b"{}"]


def kill_a_worker(run):
    run.scale(2)
    victim, killed = run.pick(), time.monotonic()
    victim.kill()
    victim.wait()
    run.settle(restart=False)
    run.takeovers_s.append(time.monotonic() - killed)


def kill_a_learning_process(run):
    """The live process must exit with it, so that the supervisor starts both again."""
    victim = run.pick()
    (learning,) = psutil.Process(victim.pid).children()
    learning.kill()
    assert victim.wait(60) == 1


def kill_between_commit_and_send(run):
    signal_all(victim := run.pick(), signal.SIGUSR1)
    run.cluster.wait_until(lambda: victim.poll() is not None, "the worker to die")


def freeze_a_worker(run):
    run.scale(2)
    with _frozen(sleeper := run.pick()):
        run.settle(without=sleeper)


def three_workers_and_back(run):
    for count in (1, 3, 1):
        run.scale(count)


def restart_the_broker(run):
    run.kafka.kill()
    run.kafka.start()


def restart_redis(run):
    run.redis.kill()
    time.sleep(run.random.uniform(0, 3))
    run.redis.start()


def stall_redis(run):
    with _frozen(run.redis.process):
        time.sleep(run.random.uniform(0.3, 1.4) * run.takeover_s)


def fill_redis(run):
    client, name = run.cluster.redis, "ballast"
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 2_000_000)
    deadline = time.monotonic() + run.random.uniform(2, 6)
    while time.monotonic() < deadline:
        with suppress(redis.exceptions.OutOfMemoryError):
            client.rpush(name, b"x" * 1_000_000)
        time.sleep(0.02)
    client.delete(name)
    client.config_set("maxmemory", 0)


def restore_an_older_snapshot(run):
    """From the start of the fault before, or of this one."""
    time.sleep(1)
    run.redis.kill()
    shutil.rmtree(run.redis_files)
    shutil.copytree(run.random.choice(run.snapshots[-2:]), run.redis_files)
    run.redis.start()
    time.sleep(1)
    run.settle()


def feed_poison(run):
    settings = run.cluster.settings
    with closing(KafkaProducer(bootstrap_servers=settings.servers, metrics_enabled=False)) as producer:
        for value in POISON:
            inside = run.random.choice([*map(settings.stage_topic, STAGES), settings.topic("orders")])
            # On the items topic, a record without a value is a tombstone.
            outside = settings.topic(run.random.choice(["impressions", "clicks", "items"][: 2 + bool(value)]))
            for topic in (outside, inside):
                producer.send(topic, value, b"poison").get()
    run.poisoned += len(POISON)


def stall_a_clicks_feed(run):
    """It lasts for 45 minutes of event time, and so goes on through the faults that follow."""
    from_ms = run.load.now_ms
    until_ms = from_ms + 45 * MINUTE
    run.load.delays.append(lambda event: until_ms * (event["app"] == STEADY_APP and event["type"] == "click"))


def upload_sessions_late(run):
    """A quarter of the sessions that start in the next 20 minutes of event time come two hours late."""
    from_ms = run.load.now_ms + MINUTE

    def delay(event):
        started_ms = int(event["session"]) if event["app"] == STEADY_APP else 0
        is_late = from_ms < started_ms < from_ms + 20 * MINUTE and started_ms % (4 * STEADY_GAP_MS) == 0
        return (from_ms + 2 * HOUR) * is_late

    run.load.delays.append(delay)


def snapshot(run):
    with _frozen(run.redis.process):
        run.snapshots.append(shutil.copytree(run.redis_files, run.folder / f"snapshot-{len(run.snapshots)}"))
    for old in run.snapshots[-3:-2]:
        shutil.rmtree(old)


@contextmanager
def _frozen(process):
    parent = psutil.Process(process.pid)
    processes = [parent, *parent.children()]
    for one in processes:
        one.suspend()
    try:
        yield
    finally:
        for one in processes:
            with suppress(psutil.NoSuchProcess):
                one.resume()


FAULTS = [
    kill_a_worker,
    kill_a_learning_process,
    kill_between_commit_and_send,
    freeze_a_worker,
    three_workers_and_back,
    restart_the_broker,
    restart_redis,
    stall_redis,
    fill_redis,
    restore_an_older_snapshot,
    feed_poison,
    stall_a_clicks_feed,
    upload_sessions_late,
]
