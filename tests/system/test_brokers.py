"""Topics and the producer, on brokers with Kafka's defaults."""

import asyncio
import sys
from contextlib import closing

import pytest
from kafka import KafkaAdminClient
from kafka.admin import ConfigResource

from streams.errors import GoalstreamError
from streams.kafka.messages import Message
from streams.kafka.producer import open_producer
from streams.kafka.topics import MAX_MESSAGE_BYTES, create_topics
from streams.settings import KafkaSettings
from tests.events import show
from tests.running import goalstream, serving
from tests.servers import wait_until

# This shortens the 40 s after which aiokafka drops a batch, and the 10 s for which a post waits.
IMPATIENT = """
import functools
from streams.cli.main import main
from streams.kafka import intake, producer
producer.AIOKafkaProducer = functools.partial(producer.AIOKafkaProducer, request_timeout_ms=4000)
intake._DELIVERY_TIMEOUT_S = 2
main()
"""


def admin_of(address):
    return closing(KafkaAdminClient(bootstrap_servers=address))


def configs_set(admin, topic):
    found = admin.describe_configs([ConfigResource("TOPIC", topic)], config_filter="all")["topic"][topic]
    return {key: one["value"] for key, one in found.items() if one["config_source"] == "DYNAMIC_TOPIC_CONFIG"}


def check_serve_recovers(brokers, redis_url, unique, folder):
    options = ["--kafka", brokers[0].address, "--group", unique, "--topic-prefix", unique, "--redis", redis_url]
    events = [show(0, session=f"s{n}") for n in range(40)]
    with serving(folder, *options, program=[sys.executable, "-c", IMPATIENT]) as call:

        def is_up():
            return "goalstream_kafka_up 1" in call("/metrics")[1]

        wait_until(lambda: call("/v1/events", events)[0] == 200, "the first post")
        wait_until(is_up, "the metric to show health")
        brokers[2].process.terminate()
        brokers[2].process.wait()
        try:
            # The later posts outlast the time for which aiokafka keeps the first one's batch.
            assert [call("/v1/events", events)[0] for _ in range(4)] == [503] * 4
            assert "goalstream_kafka_up 0" in call("/metrics")[1]
        finally:
            brokers[2].start()
        wait_until(lambda: call("/v1/events", events)[0] == 200, "posts to be taken again", 45)
        wait_until(is_up, "the metric to recover")
        assert [call("/v1/events", events)[0] for _ in range(5)] == [200] * 5


def test_on_several_brokers(brokers, redis_url, unique, tmp_path):
    """One test, because each process that runs a part of it would start three brokers of its own."""
    address = brokers[0].address
    with admin_of(address) as admin:
        wait_until(lambda: len(admin.describe_cluster()["brokers"]) == 3, "the brokers to join")

        create_topics(KafkaSettings(address, group="default", topic_prefix="default-"), 1, None)
        assert configs_set(admin, "default-clicks") == {
            "cleanup.policy": "delete",
            "compression.type": "gzip",
            "retention.ms": "604800000",
            "segment.ms": "86400000",
            "min.insync.replicas": "2",
        }
        create_topics(KafkaSettings(address, group="two", topic_prefix="two-"), 1, 2)
        assert configs_set(admin, "two-clicks")["min.insync.replicas"] == "1"

        serverless = ["topics", "create", "--kafka", address, "--group", "serverless", "--topic-prefix", "serverless-"]
        assert "forbids setting segment.ms" in goalstream(*serverless, "--partitions", 1).stderr
        assert set(configs_set(admin, "serverless-clicks")) == {"cleanup.policy", "compression.type", "retention.ms"}
        assert "set min.insync.replicas to 2" in goalstream(*serverless).stderr

        # With one replica, a stopped broker leaves its partitions without a leader.
        leaderless = {"assignments": {number: [number] for number in range(3)}}
        admin.create_topics({f"{unique}impressions": leaderless}, wait_for_metadata=True)
        create_topics(KafkaSettings(address, group=unique, topic_prefix=unique), 1, 1)
        check_serve_recovers(brokers, redis_url, unique, tmp_path)


def test_a_new_items_topic_keeps_everything_and_one_that_does_not_is_reported(cluster):
    with admin_of(cluster.settings.kafka) as admin:
        configs = configs_set(admin, cluster.settings.topic("items"))
        admin.create_topics([f"{cluster.name}-weekly"], wait_for_metadata=True)
    assert [configs[key] for key in ("cleanup.policy", "retention.ms", "retention.bytes")] == ["delete", "-1", "-1"]
    assert not goalstream("topics", "create", *cluster.kafka).stderr
    said = goalstream("topics", "create", *cluster.kafka, "--items-topic", "weekly").stderr
    assert f"{cluster.name}-weekly: it drops old items" in said


def test_the_largest_message_fits_a_default_topic_and_only_the_broker_refuses_more(kafka_address, unique):
    roomy = f"{unique}-roomy"
    with admin_of(kafka_address) as admin:
        admin.create_topics({unique: {}, roomy: {"configs": {"max.message.bytes": str(32 << 20)}}})
        admin.wait_for_topics([unique, roomy])
    small = Message(unique, None, b"small")
    largest = Message(unique, b"key", bytes(MAX_MESSAGE_BYTES - 5), None, (("h", b"v"),))

    async def deliver():
        async with open_producer(KafkaSettings(kafka_address)) as producer:
            return await producer.deliver([small, largest, largest, small, Message(roomy, None, bytes(4 << 20))], 30)

    offsets = asyncio.run(deliver())
    assert [offset for batch in offsets[unique, 0] for offset in batch] == [0, 1, 2, 3]
    assert offsets[roomy, 0] == [range(1)]


@pytest.mark.parametrize("recovers", [True, False])
def test_after_a_refusal_only_a_producer_that_recovers_sends_more(kafka_address, unique, recovers):
    with admin_of(kafka_address) as admin:
        admin.create_topics([unique], wait_for_metadata=True)
    small = Message(unique, None, b"small")
    refusal = f"topic {unique}: .*MessageSizeTooLarge"

    async def deliver():
        async with open_producer(KafkaSettings(kafka_address), recovers=recovers) as producer:
            await producer.deliver([small], 30)
            with pytest.raises(GoalstreamError, match=refusal):
                await producer.deliver([Message(unique, None, bytes(2 << 20)), small], 30)
            assert unique in producer.failure()
            if recovers:
                assert await producer.deliver([small], 30) == {(unique, 0): [range(1, 2)]}
                assert producer.failure() is None
            else:
                with pytest.raises(GoalstreamError, match=refusal):
                    await producer.deliver([small], 30)

    asyncio.run(deliver())


def test_a_write_that_is_not_acknowledged_is_reported_until_it_is(kafka, unique):
    with admin_of(kafka.address) as admin:
        admin.create_topics([unique], wait_for_metadata=True)
    small = Message(unique, None, b"small")

    async def deliver():
        async with open_producer(KafkaSettings(kafka.address), recovers=True) as producer:
            await producer.deliver([small], 30)
            with kafka.frozen():
                with pytest.raises(GoalstreamError, match="cannot reach Kafka"):
                    await producer.deliver([small], 0.3)
                assert f"does not acknowledge writes to {unique}" in producer.failure()
            await asyncio.to_thread(wait_until, lambda: not producer._overdue, "the late acknowledgement")
            assert producer.failure() is None

    asyncio.run(deliver())


def test_more_than_a_broker_takes_in_one_request_is_delivered(kafka_address, unique):
    with admin_of(kafka_address) as admin:
        admin.create_topics({unique: {"num_partitions": 120}}, wait_for_metadata=True)
    messages = [Message(unique, None, bytes(900_000), partition) for partition in range(120)]

    async def deliver():
        async with open_producer(KafkaSettings(kafka_address)) as producer:
            return await producer.deliver(messages, 30)

    assert asyncio.run(deliver()) == {(unique, partition): [range(1)] for partition in range(120)}
