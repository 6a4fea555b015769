"""Creates and checks the topics."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Final, NamedTuple

from kafka import KafkaAdminClient
from kafka.admin import ConfigResource
from kafka.errors import KafkaConnectionError, KafkaError, KafkaTimeoutError

from models.options import DAY
from models.records import OUTPUTS
from streams.errors import GoalstreamError, UnreachableError
from streams.formats.native import INPUTS
from streams.settings import KafkaSettings
from streams.stages.topology import STAGES, Topology

MAX_MESSAGE_BYTES: Final = 32 * 1024 * 1024
"""A reject quotes its record and a signal lists a whole session, so ours can outgrow Kafka's usual megabyte."""
_RETENTION_MS: Final = 7 * DAY


class TopicReport(NamedTuple):
    name: str
    partitions: int
    created: bool


@contextmanager
def explained(settings: KafkaSettings) -> Iterator[None]:
    """Turns kafka-python's errors into one line."""
    try:
        yield
    except (KafkaConnectionError, KafkaTimeoutError):
        raise UnreachableError(f"cannot reach Kafka at {settings.kafka}") from None
    except KafkaError as error:
        raise GoalstreamError(f"Kafka at {settings.kafka} refused a request: {str(error)[:300]}") from None


def connection(settings: KafkaSettings) -> dict[str, Any]:
    """Options common to every kafka-python client."""
    if not settings.servers or not all(server.rpartition(":")[2].isdecimal() for server in settings.servers):
        raise GoalstreamError(f"--kafka must be HOST:PORT[,HOST:PORT...], not {settings.kafka!r}")
    return {
        "bootstrap_servers": settings.servers,
        "bootstrap_timeout_ms": settings.kafka_timeout_ms,
        "client_id": "goalstream",
    }


def create_topics(settings: KafkaSettings, partitions: int, replication: int | None) -> list[TopicReport]:
    """Creates the topics that are missing, and checks the rest without changing them."""
    inputs, written = _input_topics(settings), _written_topics(settings)
    if len({*inputs, *written}) < len(inputs) + len(written):
        raise GoalstreamError("two topics have been given the same name")
    with _admin(settings) as admin:
        existing = _partition_counts(admin)
        _check_message_size(admin, [name for name in written if name in existing])
        ours = {"retention.ms": str(_RETENTION_MS), "max.message.bytes": str(MAX_MESSAGE_BYTES)}
        missing = {
            name: {"num_partitions": partitions, "replication_factor": replication or -1, "configs": ours}
            for name in (*inputs, *written)
            if name not in existing
        }
        if missing:
            admin.create_topics(missing, wait_for_metadata=True)
    return [TopicReport(name, existing.get(name, partitions), name in missing) for name in (*inputs, *written)]


def read_topology(settings: KafkaSettings) -> Topology:
    counts = require_topics(settings, [*_input_topics(settings), *_written_topics(settings)])
    stages = {stage: counts[settings.stage_topic(stage)] for stage in STAGES}
    return Topology({name: counts[name] for name in _input_topics(settings)}, **stages)


def require_topics(settings: KafkaSettings, names: list[str]) -> dict[str, int]:
    """Each topic's number of partitions."""
    with _admin(settings) as admin:
        counts = _partition_counts(admin)
    if missing := [name for name in names if name not in counts]:
        raise GoalstreamError(f"Kafka has no topic {', '.join(missing)}: run `goalstream topics create` first")
    return {name: counts[name] for name in names}


def _input_topics(settings: KafkaSettings) -> list[str]:
    return [settings.topic(name) for name in INPUTS]


def _written_topics(settings: KafkaSettings) -> list[str]:
    return [*map(settings.stage_topic, STAGES), *map(settings.topic, OUTPUTS)]


@contextmanager
def _admin(settings: KafkaSettings) -> Iterator[Any]:
    with explained(settings), closing(KafkaAdminClient(**connection(settings))) as admin:
        yield admin


def _partition_counts(admin: Any) -> dict[str, int]:
    # Asking for every topic, because asking for one by name can make the broker create it.
    return {topic["name"]: len(topic["partitions"]) for topic in admin.describe_topics()}


def _check_message_size(admin: Any, names: list[str]) -> None:
    resources = [ConfigResource("TOPIC", name, {"max.message.bytes": None}) for name in names]
    configs = admin.describe_configs(resources, config_filter="all")["topic"] if names else {}
    if small := [
        name for name, config in configs.items() if int(config["max.message.bytes"]["value"]) < MAX_MESSAGE_BYTES
    ]:
        raise GoalstreamError(f"set max.message.bytes to {MAX_MESSAGE_BYTES} or more on the topic {', '.join(small)}")
