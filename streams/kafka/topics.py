"""Creates and checks the topics."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Final, NamedTuple

from kafka import KafkaAdminClient
from kafka.admin import ConfigResource
from kafka.errors import (
    KafkaConnectionError,
    KafkaError,
    KafkaTimeoutError,
    NodeNotReadyError,
    TopicAuthorizationFailedError,
)

from models.options import DAY
from models.records import OUTPUTS
from streams.errors import GoalstreamError, UnreachableError
from streams.formats.native import INPUTS
from streams.kafka.security import connection
from streams.settings import KafkaSettings
from streams.stages.topology import STAGES, TaskId, Topology
from streams.stores.redis import RedisStore

MAX_MESSAGE_BYTES: Final = 32 * 1024 * 1024
"""A reject quotes its record and a signal lists a whole session, so ours can outgrow Kafka's usual megabyte."""
_RETENTION_MS: Final = 7 * DAY
_ORDERS_RETENTION_MS: Final = 400 * DAY
"""An order to forget must outlive the events that it is about."""


class TopicReport(NamedTuple):
    name: str
    partitions: int
    created: bool


class Topic(NamedTuple):
    partitions: int
    id: str
    """Changes if the topic is made anew. Brokers before 2.8 have none."""


class Layout(NamedTuple):
    topics: dict[str, Topic]
    topology: Topology
    epoch: str
    """Of the state in Redis."""
    orders_id: str


@contextmanager
def explained(settings: KafkaSettings) -> Iterator[None]:
    """Turns kafka-python's errors into one line."""
    try:
        yield
    except (KafkaConnectionError, KafkaTimeoutError, NodeNotReadyError):
        raise unreachable(settings) from None
    except KafkaError as error:
        raise GoalstreamError(f"Kafka at {settings.kafka} refused a request: {str(error)[:300]}") from None


def unreachable(settings: KafkaSettings) -> UnreachableError:
    # To a client, a failed handshake or login looks like a broker that hangs up.
    hint = "" if settings.kafka_security == "plaintext" else ", or its certificate or the login is wrong"
    return UnreachableError(f"cannot reach Kafka at {settings.kafka}{hint}")


def client_options(settings: KafkaSettings) -> dict[str, Any]:
    """For kafka-python."""
    return {**connection(settings), "bootstrap_timeout_ms": settings.kafka_timeout_ms}


def topic_of(task: TaskId, settings: KafkaSettings) -> str:
    """The one that the task reads."""
    return task.topic or settings.stage_topic(task.stage)


def create_topics(settings: KafkaSettings, partitions: int, replication: int | None) -> list[TopicReport]:
    """Creates the topics that are missing, and checks the rest without changing them."""
    names, orders = _all_topics(settings), settings.topic("orders")
    if len(set(names)) < len(names):
        raise GoalstreamError("two topics have been given the same name")
    wanted = dict.fromkeys(names, partitions) | {orders: 1}
    with _admin(settings) as admin:
        existing = _describe(admin, names)
        _check_configs(admin, settings, [name for name in _written_topics(settings) if name in existing])
        missing = {
            name: {
                "num_partitions": wanted[name],
                "replication_factor": replication or -1,
                "configs": {
                    "cleanup.policy": "delete",
                    "retention.ms": str(_ORDERS_RETENTION_MS if name == orders else _RETENTION_MS),
                    # Retention deletes whole segments, so a quiet topic must start new ones.
                    "segment.ms": str(DAY),
                    "max.message.bytes": str(MAX_MESSAGE_BYTES),
                },
            }
            for name in names
            if name not in existing
        }
        if missing:
            admin.create_topics(missing, wait_for_metadata=True)
    return [TopicReport(n, existing[n].partitions if n in existing else wanted[n], n in missing) for n in names]


def read_topics(settings: KafkaSettings) -> dict[str, Topic]:
    return require_topics(settings, _all_topics(settings))


def read_layout(settings: KafkaSettings, store: RedisStore, *, record: bool = False) -> Layout:
    """The topics, checked against the state in Redis. A worker will `record` them there, if it is the first."""
    topics = read_topics(settings)
    topology = topology_of(topics, settings)
    epoch = store.check_layout(topology.stateful_partitions(), record=record).epoch
    return Layout(topics, topology, epoch, topics[settings.topic("orders")].id)


@contextmanager
def topic_reader(settings: KafkaSettings) -> Iterator[Callable[[], dict[str, Topic]]]:
    """For reading them again and again, over one connection."""
    with _admin(settings) as admin:
        yield lambda: _require(admin, _all_topics(settings))


def topology_of(topics: dict[str, Topic], settings: KafkaSettings) -> Topology:
    stages = {stage: topics[settings.stage_topic(stage)].partitions for stage in STAGES}
    return Topology({name: topics[name].partitions for name in map(settings.topic, INPUTS)}, **stages)


def require_topics(settings: KafkaSettings, names: list[str]) -> dict[str, Topic]:
    with _admin(settings) as admin:
        return _require(admin, names)


def _require(admin: Any, names: list[str]) -> dict[str, Topic]:
    found = _describe(admin, names)
    if missing := [name for name in names if name not in found]:
        raise GoalstreamError(f"Kafka has no topic {', '.join(missing)}: run `goalstream topics create` first")
    return found


def _all_topics(settings: KafkaSettings) -> list[str]:
    return [*map(settings.topic, INPUTS), *_written_topics(settings), settings.topic("orders")]


def _written_topics(settings: KafkaSettings) -> list[str]:
    return [*map(settings.stage_topic, STAGES), *map(settings.topic, OUTPUTS)]


@contextmanager
def _admin(settings: KafkaSettings) -> Iterator[Any]:
    with explained(settings), closing(KafkaAdminClient(**client_options(settings))) as admin:
        yield admin


def _describe(admin: Any, names: list[str]) -> dict[str, Topic]:
    topics = admin.describe_topics(names)
    if denied := [topic["name"] for topic in topics if topic["error_code"] == TopicAuthorizationFailedError.errno]:
        raise GoalstreamError(f"this Kafka user has no rights to the topic {', '.join(denied)}")
    return {t["name"]: Topic(len(t["partitions"]), str(t.get("topic_id") or "")) for t in topics if t["partitions"]}


def _check_configs(admin: Any, settings: KafkaSettings, names: list[str]) -> None:
    resources = [ConfigResource("TOPIC", name, {"max.message.bytes": None, "cleanup.policy": None}) for name in names]
    configs = admin.describe_configs(resources, config_filter="all")["topic"] if names else {}
    keyless = [*map(settings.stage_topic, STAGES), settings.topic("rejects")]
    for name, config in configs.items():
        if int(config["max.message.bytes"]["value"]) < MAX_MESSAGE_BYTES:
            raise GoalstreamError(f"set max.message.bytes to {MAX_MESSAGE_BYTES} or more on the topic {name}")
        if name in keyless and "compact" in config["cleanup.policy"]["value"]:
            raise GoalstreamError(f"set cleanup.policy to delete on the topic {name}: its records have no keys")
