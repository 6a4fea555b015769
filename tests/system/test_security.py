"""TLS, SASL and ACLs, with no rights beyond our own topics, groups and keys."""

import json
from contextlib import closing

import pytest
import redis
from kafka import KafkaAdminClient
from kafka.admin import ACL, ACLOperation, ACLPermissionType, ACLResourcePatternType, ResourcePattern, ResourceType

from tests.events import click, show
from tests.receiver import receiver
from tests.running import goalstream, serving
from tests.servers import PASSWORD, Redis, certificates, free_ports, wait_until
from tests.system.cluster import Cluster

REDIS_PASSWORD = "redis-s3cret"
REDIS_RIGHTS = "+@read +@write +@scripting +@connection -@dangerous"


def allow(kafka, prefix, topic_rights=("READ", "WRITE")):
    acls = [
        ACL(
            "User:limited",
            "*",
            ACLOperation[right],
            ACLPermissionType.ALLOW,
            ResourcePattern(kind, prefix, ACLResourcePatternType.PREFIXED),
        )
        for kind, rights in ((ResourceType.TOPIC, topic_rights), (ResourceType.GROUP, ["READ"]))
        for right in rights
    ]
    with closing(KafkaAdminClient(bootstrap_servers=kafka.address)) as admin:
        assert not admin.create_acls(acls)["failed"]


def login(kafka, security, mechanism="plain", password=PASSWORD):
    options = ["--kafka", getattr(kafka, security), "--kafka-security", security]
    options += ["--kafka-ca", kafka.ca] * security.endswith("ssl")
    if security == "ssl":
        return [*options, "--kafka-cert", kafka.certificate]
    return [*options, "--kafka-sasl", mechanism, "--kafka-user", "limited", "--kafka-password", password]


@pytest.fixture(scope="module")
def guarded_redis(tmp_path_factory):
    """Yields its open URL, and a function from a key prefix to the TLS URL of a user who has only that."""
    folder, (port,) = tmp_path_factory.mktemp("redis"), free_ports(1)
    ca, certificate = certificates(folder)
    tls = [
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        certificate,
        "--tls-auth-clients",
        "no",
    ]
    with Redis(folder, *tls) as server, redis.Redis.from_url(server.url) as client:

        def url_for(prefix):
            client.execute_command(
                "ACL", "SETUSER", prefix, "on", f">{REDIS_PASSWORD}", f"~{prefix}:*", *REDIS_RIGHTS.split()
            )
            return f"rediss://{prefix}:{REDIS_PASSWORD}@127.0.0.1:{port}/0?ssl_ca_certs={ca}"

        yield server.url, url_for


@pytest.mark.parametrize(
    ("security", "mechanism"),
    [("sasl_ssl", "plain"), ("sasl_ssl", "SCRAM-SHA-512"), ("sasl_plaintext", "scram-sha-256"), ("ssl", "")],
)
def test_the_whole_pipeline(kafka, guarded_redis, unique, tmp_path, security, mechanism):
    open_url, url_for = guarded_redis
    allow(kafka, unique)
    with Cluster(kafka.address, open_url, unique, tmp_path, partitions=1) as cluster, receiver() as hook:
        limited = [*login(kafka, security, mechanism), "--redis", url_for(unique)]
        worker = cluster.start_worker(*limited, "--webhook", hook.url)
        with serving(tmp_path, *cluster.both, *limited) as call:
            call("/v1/events", [show(0, query="private", user="private"), click(1, "a", dwell_s=1)])
            cluster.wait_until(lambda: call("/v1/sessions/s")[1]["urls"], "the click")
            cluster.wait_until(lambda: all(one.progress_ms for one in cluster.statuses()), "both processes")
            assert call("/v1/admin/forget", {"user": "private"}) == (
                200,
                {"applied": True, "apps": ["default"], "every_app": True},
            )
            assert "goalstream_kafka_up 1" in call("/metrics")[1]
        assert json.loads(goalstream("status", "--json", *cluster.both, *limited).stdout)["counts"]["clicks"] == 1
    logs = worker.log.read_text() + (tmp_path / "serve.log").read_text()
    assert not [word for word in ("ERROR", "s3cret", "private", "secret-path") if word in logs], logs


def test_topics_send_and_tail(kafka, unique):
    options = [*login(kafka, "sasl_ssl", "scram-sha-256"), "--group", unique, "--topic-prefix", unique]
    assert "no rights to the topic" in goalstream("topics", "create", *options, check=False).stderr
    allow(kafka, unique, ("READ", "WRITE", "CREATE"))
    wait_until(lambda: not goalstream("topics", "create", *options, check=False).returncode, "the rights to hold")
    goalstream("send", "-", *options, input=json.dumps(show(0)))
    assert json.loads(goalstream("tail", "impressions", "--no-follow", *options).stdout) == show(0)


def test_a_wrong_password_or_an_unknown_authority_is_one_line_without_the_secret(
    kafka, guarded_redis, unique, tmp_path
):
    stranger, _ = certificates(tmp_path)
    url = guarded_redis[1](unique)
    for command, cause in [
        (["topics", "create", *login(kafka, "sasl_ssl", password="wrong-s3cret")], "Kafka"),
        (["topics", "create", *login(kafka, "sasl_ssl"), "--kafka-ca", stranger], "certificate"),
        (["export", tmp_path / "x", "--redis", url.replace(REDIS_PASSWORD, "wrong-s3cret")], "refused the login"),
        (["export", tmp_path / "x", "--redis", url.partition("?")[0]], "certificate"),
    ]:
        said = goalstream(*command, "--kafka-timeout", "1s", check=False).stderr
        assert (len(said.splitlines()), cause in said, "s3cret" in said) == (1, True, False), said
