"""Real Apache Kafka and Redis servers on loopback."""

import hashlib
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

POM = Path(__file__).with_name("kafka-pom.xml")
INSTALL = "Debian or Ubuntu: `sudo apt install {apt}`; macOS: `brew install {brew}`"


class MissingProgramError(Exception):
    pass


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def wait_until(condition, what, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return outcome


@contextmanager
def running(command, log, port):
    """A process that is listening on the port, and is ended afterwards."""

    def listening():
        assert process.poll() is None, f"{command[0]} exited:\n{log.read_text()[-3000:]}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with log.open("a") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, cwd=log.parent)
    try:
        wait_until(listening, f"{command[0]} to listen")
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def redis_server(folder, port=None):
    """Yields its URL."""
    if not shutil.which("redis-server"):
        raise MissingProgramError("Redis is missing. " + INSTALL.format(apt="redis-server", brew="redis"))
    port = port or free_ports(1)[0]
    with running(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""], folder / "redis.log", port):
        yield f"redis://127.0.0.1:{port}/0"


@contextmanager
def kafka_server(folder):
    """Yields its address."""
    _require_java()
    java = ["java", "-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", _kafka_jars() / "*"]
    port, controller = free_ports(2)
    config = folder / "kafka.properties"
    config.write_text(
        f"""
        process.roles=broker,controller
        node.id=1
        controller.quorum.voters=1@127.0.0.1:{controller}
        controller.listener.names=CONTROLLER
        listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}
        advertised.listeners=PLAINTEXT://127.0.0.1:{port}
        log.dirs={(folder / "kafka").as_posix()}
        log.cleaner.dedupe.buffer.size=8388608
        offsets.topic.replication.factor=1
        offsets.topic.num.partitions=1
        transaction.state.log.replication.factor=1
        transaction.state.log.min.isr=1
        transaction.state.log.num.partitions=1
        group.initial.rebalance.delay.ms=0
        group.min.session.timeout.ms=1000
        """
    )
    storage = [*java, "kafka.tools.StorageTool", "format", "--cluster-id", "Z29hbHN0cmVhbS10ZXN0cw", "--config", config]
    subprocess.run(storage, check=True, capture_output=True)
    with running([*java, "kafka.Kafka", config], folder / "kafka.log", port):
        yield f"127.0.0.1:{port}"


def _require_java():
    said = shutil.which("java") and subprocess.run(["java", "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', said or "")
    if not version or int(version[1]) < 17:
        how = INSTALL.format(apt="default-jre-headless maven", brew="openjdk maven")
        raise MissingProgramError(f"Kafka needs Java 17 or later. {how}")


def _kafka_jars():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "goalstream")
    jars = cache / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not jars.exists():
            if not shutil.which("mvn"):
                raise MissingProgramError("Maven fetches Kafka's jars. " + INSTALL.format(apt="maven", brew="maven"))
            draft = jars.with_suffix(".part")
            fetch = ["mvn", "-q", "-B", "-f", POM, "dependency:copy-dependencies", f"-DoutputDirectory={draft}"]
            done = subprocess.run(fetch, capture_output=True, text=True)
            assert not done.returncode, f"Maven could not fetch Kafka:\n{done.stdout[-2000:]}"
            draft.rename(jars)
    return jars
