"""Creates and checks the topics."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import combinations
from typing import Any, Final, NamedTuple

from kafka import KafkaAdminClient
from kafka.admin import ConfigResource
from kafka.errors import (
    InvalidConfigurationError,
    KafkaConnectionError,
    KafkaError,
    KafkaTimeoutError,
    NodeNotReadyError,
    PolicyViolationError,
    TopicAuthorizationFailedError,
    for_code,
)

from models.options import DAY
from models.records import OUTPUTS
from streams.errors import GoalstreamError
from streams.formats.native import INPUTS
from streams.kafka.clients import connection, unreachable
from streams.settings import KafkaSettings
from streams.state.redis import RedisStore
from streams.state.schema import STAGES, TaskId, Topology

MAX_MESSAGE_BYTES: Final = 1_040_000
"""Of key, value and headers together. With its batch's framing, such a message fits a topic of Kafka's defaults."""
_TOPIC_LIMIT_BYTES: Final = 1024 * 1024
"""The least `max.message.bytes` that will do. Kafka's default is 12 bytes more."""
_OPTIONAL_CONFIGS: Final = ("compression.type", "segment.ms", "min.insync.replicas")
"""A managed service may forbid any of these settings."""
_QUIET_PARTITIONS: Final = 4
_COMPRESSED: Final = {"compression.type": "gzip"}
"""The broker does the work, whoever produces. gzip is the one codec that every client reads without an add-on."""
_UNLIMITED: Final = "-1"
_RETENTION_MS: Final = 7 * DAY
_ORDERS_RETENTION_MS: Final = 400 * DAY
"""A command to forget must outlive the events that it is about."""


class TopicReport(NamedTuple):
    name: str
    partitions: int
    created: bool
    warnings: list[str]


class TopicInfo(NamedTuple):
    partitions: int
    id: str
    """Changes if the topic is made anew. Brokers before 2.8 have none."""
    replicas: int


class Layout(NamedTuple):
    topics: dict[str, TopicInfo]
    topology: Topology
    epoch: str
    """Of the state in Redis."""
    commands_id: str


@contextmanager
def explained(settings: KafkaSettings) -> Iterator[None]:
    """Turns kafka-python's errors into one line."""
    try:
        yield
    except (KafkaConnectionError, KafkaTimeoutError, NodeNotReadyError):
        raise unreachable(settings) from None
    except KafkaError as error:
        raise GoalstreamError(f"Kafka at {settings.kafka} refused a request: {str(error)[:300]}") from None


def client_options(settings: KafkaSettings) -> dict[str, Any]:
    """For kafka-python."""
    return {**connection(settings), "bootstrap_timeout_ms": settings.kafka_timeout_ms}


def topic_of(task: TaskId, settings: KafkaSettings) -> str:
    """The one that the task reads."""
    return task.topic or settings.stage_topic(task.stage)


def create_topics(settings: KafkaSettings, partitions: int, replication: int | None) -> list[TopicReport]:
    """Creates the topics that are missing, and checks the rest without changing them."""
    names = _all_topics(settings)
    if len(set(names)) < len(names):
        raise GoalstreamError("two topics have been given the same name")
    # Each partition costs watermarks, and these topics are too quiet to need many.
    most_partitions = dict.fromkeys([settings.topic("items"), settings.stage_topic("ranker")], _QUIET_PARTITIONS)
    most_partitions[settings.topic("orders")] = 1
    reports = {}
    with _admin(settings) as admin:
        existing = _describe(admin, names)
        for name, configs in _read_configs(admin, list(existing)).items():
            warnings = list(_check_configs(settings, name, existing[name], configs))
            reports[name] = TopicReport(name, existing[name].partitions, False, warnings)
        if missing := [name for name in names if name not in existing]:
            common = _common_configs(admin, missing[0], replication)
            for name in missing:
                count = min(partitions, most_partitions.get(name, partitions))
                warnings = _create(admin, name, count, replication, common | _own_configs(settings, name))
                reports[name] = TopicReport(name, count, True, warnings)
            admin.wait_for_topics(missing)
    return [reports[name] for name in names]


def read_topics(settings: KafkaSettings) -> dict[str, TopicInfo]:
    return require_topics(settings, _all_topics(settings))


def read_layout(settings: KafkaSettings, store: RedisStore, *, record: bool = False) -> Layout:
    """The topics, checked against the state in Redis. A worker will `record` them there, if it is the first."""
    topics = read_topics(settings)
    topology = topology_of(topics, settings)
    epoch = store.check_layout(topology.stateful_partitions(), record=record).epoch
    return Layout(topics, topology, epoch, topics[settings.topic("orders")].id)


@contextmanager
def topic_reader(settings: KafkaSettings) -> Iterator[Callable[[], dict[str, TopicInfo]]]:
    """For reading them again and again, over one connection."""
    with _admin(settings) as admin:
        yield lambda: _require(admin, _all_topics(settings))


def topology_of(topics: dict[str, TopicInfo], settings: KafkaSettings) -> Topology:
    stages = {stage: topics[settings.stage_topic(stage)].partitions for stage in STAGES}
    return Topology({name: topics[name].partitions for name in map(settings.topic, INPUTS)}, **stages)


def require_topics(settings: KafkaSettings, names: list[str]) -> dict[str, TopicInfo]:
    with _admin(settings) as admin:
        return _require(admin, names)


def _require(admin: Any, names: list[str]) -> dict[str, TopicInfo]:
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


def _describe(admin: Any, names: list[str]) -> dict[str, TopicInfo]:
    topics = admin.describe_topics(names)
    if denied := [topic["name"] for topic in topics if topic["error_code"] == TopicAuthorizationFailedError.errno]:
        raise GoalstreamError(f"this Kafka user has no rights to the topic {', '.join(denied)}")
    return {
        topic["name"]: TopicInfo(len(parts), str(topic.get("topic_id") or ""), len(parts[0]["replica_nodes"]))
        for topic in topics
        if (parts := topic["partitions"])
    }


def _read_configs(admin: Any, names: list[str]) -> dict[str, dict[str, str]]:
    resources = [ConfigResource("TOPIC", name) for name in names]
    found = admin.describe_configs(resources, config_filter="all")["topic"] if names else {}
    return {name: _values(found.get(name)) for name in names}


def _values(configs: dict[str, Any] | None) -> dict[str, str]:
    return {key: config["value"] for key, config in (configs or {}).items() if config["value"] is not None}


def _check_configs(settings: KafkaSettings, name: str, topic: TopicInfo, configs: dict[str, str]) -> Iterator[str]:
    """Raises for a setting that would stop the workers, and yields a warning for one that could lose records."""
    if not configs:
        yield "its settings were not checked: this Kafka user may not describe them"
        return
    policy = configs.get("cleanup.policy", "delete")
    if int(configs.get("max.message.bytes", _TOPIC_LIMIT_BYTES)) < _TOPIC_LIMIT_BYTES:
        advice = f"set max.message.bytes to {_TOPIC_LIMIT_BYTES} or more on the topic {name}"
        if name in _written_topics(settings):
            raise GoalstreamError(advice)
        yield f"large posts will be refused: {advice}"
    if "compact" in policy and name in [*map(settings.stage_topic, STAGES), settings.topic("rejects")]:
        raise GoalstreamError(f"set cleanup.policy to delete on the topic {name}: its records have no keys")
    limits = [key for key in ("retention.ms", "retention.bytes") if configs.get(key, _UNLIMITED) != _UNLIMITED]
    if name == settings.topic("items") and "delete" in policy and limits:
        yield f"it drops old items, which a rebuild would then lack: set {' and '.join(limits)} to -1"
    in_sync = _min_in_sync(topic.replicas)
    if int(configs.get("min.insync.replicas", in_sync)) < in_sync:
        yield f"an acknowledged record may be on one broker only: set min.insync.replicas to {in_sync}"


def _min_in_sync(replicas: int) -> int:
    """Two copies, if that still lets writes go on while one broker is down."""
    return 2 if replicas > 2 else 1


def _common_configs(admin: Any, name: str, replication: int | None) -> dict[str, str]:
    """A dry run tells which replication factor and settings the broker would give a new topic."""
    trial = {name: {"num_partitions": 1, "replication_factor": replication or -1}}
    (reply,) = admin.create_topics(trial, validate_only=True, raise_errors=False)["topics"]
    defaults = _values(reply.get("configs"))
    # Retention deletes whole segments, so a quiet topic must start new ones.
    configs = {"cleanup.policy": "delete", "segment.ms": str(DAY)}
    if int(defaults.get("max.message.bytes", _TOPIC_LIMIT_BYTES)) < _TOPIC_LIMIT_BYTES:
        configs["max.message.bytes"] = str(_TOPIC_LIMIT_BYTES)
    if (replicas := replication or reply.get("replication_factor", -1)) > 0:
        in_sync = max(_min_in_sync(replicas), int(defaults.get("min.insync.replicas", 1)))
        configs["min.insync.replicas"] = str(min(in_sync, replicas))
    return configs


def _own_configs(settings: KafkaSettings, name: str) -> dict[str, str]:
    if name == settings.topic("items"):
        # Compaction would refuse items without a key, and would lose items that share a key or are sent in parts.
        return _COMPRESSED | {"retention.ms": _UNLIMITED, "retention.bytes": _UNLIMITED}
    if name == settings.topic("orders"):
        return {"retention.ms": str(_ORDERS_RETENTION_MS)}
    # Envelopes are compressed already.
    return {"retention.ms": str(_RETENTION_MS)} | ({} if name in map(settings.stage_topic, STAGES) else _COMPRESSED)


def _create(admin: Any, name: str, partitions: int, replication: int | None, configs: dict[str, str]) -> list[str]:
    """Returns a warning for each setting that had to be left to the broker."""
    for left_out in (some for size in range(4) for some in combinations(_OPTIONAL_CONFIGS, size)):
        kept = {key: value for key, value in configs.items() if key not in left_out}
        wanted = {"num_partitions": partitions, "replication_factor": replication or -1, "configs": kept}
        (reply,) = admin.create_topics({name: wanted}, raise_errors=False)["topics"]
        if not reply["error_code"]:
            warnings = [f"the broker forbids setting {key}, so its own applies" for key in configs if key not in kept]
            if "min.insync.replicas" not in configs:
                warnings.append("min.insync.replicas is the broker's: give --replication to have it set")
            return warnings
        if reply["error_code"] not in (PolicyViolationError.errno, InvalidConfigurationError.errno):
            break
    cause = reply.get("error_message") or for_code(reply["error_code"]).__name__
    raise GoalstreamError(f"Kafka refused to create the topic {name}: {cause}")
