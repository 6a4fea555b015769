"""Servers on loopback: real Apache Kafka and Redis, and HTTP servers that a test scripts."""

import hashlib
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from pathlib import Path

import trustme
from cryptography.hazmat.primitives import serialization
from filelock import FileLock

POM = Path(__file__).with_name("kafka-pom.xml")
INSTALL = "Debian or Ubuntu: `sudo apt install {apt}`; macOS: `brew install {brew}`"
PASSWORD = "kafka-s3cret"
"""Of the Kafka user `limited`, who has no rights until a test gives it some."""
_FIRST_PORT = 11_000 + os.getpid() % 200 * 100
_PORTS = cycle(range(_FIRST_PORT, _FIRST_PORT + 100))


class MissingProgramError(Exception):
    pass


def free_ports(count):
    """They are below the range that clients' sockets are given, and each test process has a range of its own."""
    return list(islice(filter(_is_free, _PORTS), count))


def _is_free(port):
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False


def wait_until(condition, what, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return outcome


class Program:
    """A process that listens on a port, and can be stopped and started again."""

    def __init__(self, command, log, port):
        self.command, self.log, self.port = list(map(str, command)), log, port

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self.log.open("a") as output:
            self.process = subprocess.Popen(self.command, stdout=output, stderr=output, cwd=self.log.parent)
        try:
            wait_until(self._is_listening, f"{self.command[0]} to listen")
        except BaseException:
            self.kill()
            raise
        return self

    @contextmanager
    def frozen(self):
        """It accepts connections, and answers nothing. The wait ends once every one of its threads has stopped."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _is_listening(self):
        assert self.process.poll() is None, f"{self.command[0]} exited:\n{self.log.read_text()[-3000:]}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Redis(Program):
    def __init__(self, folder, *options, port=None):
        if not shutil.which("redis-server"):
            raise MissingProgramError("Redis is missing. " + INSTALL.format(apt="redis-server", brew="redis"))
        port = port or free_ports(1)[0]
        folder.mkdir(exist_ok=True)
        super().__init__(
            ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", *options], folder / "redis.log", port
        )
        self.url = f"redis://127.0.0.1:{port}/0"


@contextmanager
def redis_cluster(folder):
    """Three primaries. Yields them."""
    ports = free_ports(6)
    one, two, three = (
        Redis(folder / f"node-{port}", "--cluster-enabled", "yes", "--cluster-port", bus, port=port)
        for port, bus in zip(ports[:3], ports[3:], strict=True)
    )
    with one, two, three:
        nodes = [f"127.0.0.1:{port}" for port in ports[:3]]
        subprocess.run(["redis-cli", "--cluster", "create", *nodes, "--cluster-yes"], check=True, capture_output=True)
        for port in ports[:3]:
            info = ["redis-cli", "-p", str(port), "cluster", "info"]
            wait_until(lambda info=info: b"cluster_state:ok" in subprocess.check_output(info), "the cluster")
        yield one, two, three


class Kafka(Program):
    """`address` is open to all. `sasl_ssl`, `sasl_plaintext` and `ssl`, which wants a certificate, check rights."""

    def __init__(self, folder, quick_start=True):
        java = _java(folder, quick_start)
        ports = free_ports(5)
        self.address, controller, self.sasl_ssl, self.sasl_plaintext, self.ssl = (f"127.0.0.1:{port}" for port in ports)
        self.ca, self.certificate = certificates(folder)
        listeners = f"PLAINTEXT://{self.address},SASL_SSL://{self.sasl_ssl},SASL_PLAINTEXT://{self.sasl_plaintext},SSL://{self.ssl}"
        protocols = ",".join(f"{name}:{name}" for name in ("PLAINTEXT", "SASL_SSL", "SASL_PLAINTEXT", "SSL"))
        login = "sasl.jaas.config=org.apache.kafka.common.security"
        logins = "\n".join(
            f"""
            listener.name.{name}.plain.{login}.plain.PlainLoginModule required user_limited="{PASSWORD}";
            listener.name.{name}.scram-sha-256.{login}.scram.ScramLoginModule required;
            listener.name.{name}.scram-sha-512.{login}.scram.ScramLoginModule required;
            """
            for name in ("sasl_ssl", "sasl_plaintext")
        )
        config = folder / "kafka.properties"
        config.write_text(
            f"""
            process.roles=broker,controller
            node.id=1
            controller.quorum.voters=1@{controller}
            controller.listener.names=CONTROLLER
            listeners={listeners},CONTROLLER://{controller}
            advertised.listeners={listeners}
            listener.security.protocol.map=CONTROLLER:PLAINTEXT,{protocols}
            log.dirs={(folder / "kafka").as_posix()}
            log.cleaner.dedupe.buffer.size=8388608
            offsets.topic.replication.factor=1
            offsets.topic.num.partitions=1
            transaction.state.log.replication.factor=1
            transaction.state.log.min.isr=1
            transaction.state.log.num.partitions=1
            group.initial.rebalance.delay.ms=0
            group.min.session.timeout.ms=1000
            authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
            super.users=User:ANONYMOUS
            sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
            ssl.keystore.type=PEM
            ssl.keystore.location={self.certificate.as_posix()}
            ssl.truststore.type=PEM
            ssl.truststore.location={self.ca.as_posix()}
            ssl.client.auth=required
            ssl.principal.mapping.rules=RULE:.*CN=([a-z]+).*/$1/
            {logins}
            """
        )
        scram = [f"--add-scram=SCRAM-SHA-{bits}=[name=limited,password={PASSWORD}]" for bits in (256, 512)]
        _format_storage(java, config, *scram)
        super().__init__([*java, "kafka.Kafka", config], folder / "kafka.log", ports[0])


_POLICY = """
import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;

public class Policy implements org.apache.kafka.server.policy.CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        for (String key : new String[] {"segment.ms", "min.insync.replicas"})
            if (request.topic().startsWith("serverless") && request.configs().containsKey(key))
                throw new PolicyViolationException(key + " may not be set");
    }
    public void configure(Map<String, ?> configs) {}
    public void close() {}
}
"""


@contextmanager
def kafka_cluster(folder):
    """Three brokers that replicate three times by default. Yields them; the first is also the only controller.

    As on MSK Serverless, a policy forbids some settings, but only on topics whose names start with `serverless`.
    """
    java = _java(folder)
    controller, *ports = free_ports(4)
    (folder / "Policy.java").write_text(_POLICY)
    (clients,) = _kafka_jars().glob("kafka-clients-*.jar")
    javac = ["java", "-m", "jdk.compiler/com.sun.tools.javac.Main", "-cp", clients]
    subprocess.run([*javac, folder / "Policy.java"], check=True, capture_output=True)

    def broker(number, port):
        is_controller = number == 0
        config = folder / f"broker-{number}.properties"
        config.write_text(
            f"""
            process.roles=broker{",controller" * is_controller}
            node.id={number}
            controller.quorum.voters=0@127.0.0.1:{controller}
            controller.listener.names=CONTROLLER
            listeners=PLAINTEXT://127.0.0.1:{port}{f",CONTROLLER://127.0.0.1:{controller}" * is_controller}
            listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT
            log.dirs={(folder / f"broker-{number}").as_posix()}
            log.cleaner.dedupe.buffer.size=8388608
            default.replication.factor=3
            create.topic.policy.class.name=Policy
            """
        )
        _format_storage(java, config)
        program = Program([*java, "kafka.Kafka", config], folder / f"broker-{number}.log", port)
        program.address = f"127.0.0.1:{port}"
        return stack.enter_context(program)

    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            brokers = list(pool.map(broker, range(3), ports))
        yield brokers


def certificates(folder):
    """A new authority's file, and one with a key and a certificate for 127.0.0.1 and the user `limited`."""
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1", common_name="limited")
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    # Java reads only PKCS #8.
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "ca.pem").write_bytes(authority.cert_pem.bytes())
    (folder / "certificate.pem").write_bytes(pem + issued.cert_chain_pems[0].bytes())
    return folder / "ca.pem", folder / "certificate.pem"


def _java(folder, quick_start=True):
    _require_java()
    classes = os.pathsep.join(map(str, (_kafka_jars() / "*", folder)))
    return ["java", "-Xmx768m", *["-XX:TieredStopAtLevel=1"] * quick_start, "-XX:+UseSerialGC", "-cp", classes]


def _format_storage(java, config, *options):
    storage = [*java, "kafka.tools.StorageTool", "format", "--cluster-id", "Z29hbHN0cmVhbS10ZXN0cw", *options]
    subprocess.run([*storage, "--config", config], check=True, capture_output=True)


def _require_java():
    said = shutil.which("java") and subprocess.run(["java", "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', said or "")
    if not version or int(version[1]) < 17:
        how = INSTALL.format(apt="default-jre-headless maven", brew="openjdk maven")
        raise MissingProgramError(f"Kafka needs Java 17 or later. {how}")


def require_maven():
    if not shutil.which("mvn"):
        raise MissingProgramError("Maven fetches Kafka and OpenSearch. " + INSTALL.format(apt="maven", brew="maven"))


def _kafka_jars():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "goalstream")
    jars = cache / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not jars.exists():
            require_maven()
            draft = jars.with_suffix(".part")
            fetch = ["mvn", "-q", "-B", "-f", POM, "dependency:copy-dependencies", f"-DoutputDirectory={draft}"]
            done = subprocess.run(fetch, capture_output=True, text=True)
            assert not done.returncode, f"Maven could not fetch Kafka:\n{done.stdout[-2000:]}"
            draft.rename(jars)
    return jars


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def http_server(handler):
    """Serves from a thread, and yields its host and port."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
