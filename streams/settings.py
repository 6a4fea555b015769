"""Settings, in groups. `streams/cli/options.py` makes an option, a variable and a TOML line of each field."""

from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property, lru_cache
from typing import Final

from models.goals.settings import GoalSettings
from models.keys import normal_query
from models.options import DAY, HOUR, MINUTE, SECOND, setting
from models.ranking.settings import RankingSettings
from models.sessions.rules import SessionRules
from streams.errors import GoalstreamError


@dataclass(frozen=True, slots=True)
class ClockSettings:
    idle_after_ms: int = setting(60 * SECOND, "A caught-up partition silent for this long stops holding the clock.")
    future_after_ms: int = setting(5 * MINUTE, "An event further ahead of the wall clock is rejected as future.")


@dataclass(frozen=True, slots=True)
class Retention:
    query_retention_ms: int = setting(
        90 * DAY, "A query is kept for this much of its app's traffic after its last use."
    )
    item_retention_ms: int = setting(365 * DAY, "A catalogue item is kept this long after it was last sent.")
    text_retention_ms: int = setting(6 * HOUR, "Titles and snippets stay this long after they can last be needed.")


# These are the fields of our events, the further columns of a sheet, and the fields of UBI's records.
_MAPPED_NAMES: Final = [
    "type",
    "app",
    "session",
    "user",
    "time",
    "query",
    "impression",
    "results",
    "result",
    "action",
    "value",
    "sort",
    "filters",
    "offset",
    "arm",
    "id",
    "url",
    "title",
    "snippet",
    "domain",
    "score",
    "engine_rank",
    "fields",
    "links",
    "deleted",
    "dwell_s",
    "page",
    "rank",
    "clicked",
    "click_time",
    "dwell_ms",
    "converted",
    "added_to_cart",
    "action_name",
    "application",
    "client_id",
    "event_attributes",
    "query_id",
    "query_response_hit_ids",
    "session_id",
    "timestamp",
    "user_id",
    "user_query",
]


@dataclass(frozen=True)
class FormatSettings:
    map: tuple[str, ...] = setting((), "OURS=THEIRS: the column or field that holds one of ours, such as time=ts.")
    fields: str = setting("", "The columns of a log that are fields of its results, such as price,brand.")
    click_actions: str = setting("click,click_through,item_click", "The actions that are clicks on a result.")
    conversion_actions: str = setting("add_to_cart,purchase", "The actions that are conversions.")
    date_order: str = setting(
        "auto", "Whether a date such as 01/02/2026 has the day or the month first.", choices=("auto", "dmy", "mdy")
    )

    def __post_init__(self) -> None:
        if not all(ours and theirs for ours, theirs in self.mapping.items()):
            raise GoalstreamError("--map takes OURS=THEIRS, such as time=timestamp")
        for ours in self.mapping:
            if ours.removeprefix("results.") not in _MAPPED_NAMES:
                hint = "".join(f"; did you mean {near}?" for near in get_close_matches(ours, _MAPPED_NAMES, 1))
                raise GoalstreamError(f"--map takes OURS=THEIRS, and {ours} is not one of our names{hint}")

    @cached_property
    def pairs(self) -> tuple[tuple[str, str], ...]:
        return tuple(self.mapping.items())

    @cached_property
    def field_names(self) -> list[str]:
        return [name.strip() for name in self.fields.split(",") if name.strip()]

    @cached_property
    def mapping(self) -> dict[str, str]:
        pairs = (pair.partition("=") for some in self.map for pair in some.split(","))
        return {ours.strip(): theirs.strip() for ours, _, theirs in pairs}

    def is_click(self, action: str) -> bool:
        return _is_among(action, self.click_actions)

    def is_conversion(self, action: str) -> bool:
        return _is_among(action, self.conversion_actions)


@lru_cache(maxsize=256)
def _is_among(action: str, names: str) -> bool:
    return normal_query(action).rstrip(".") in map(normal_query, names.split(","))


@dataclass(frozen=True, slots=True)
class PipelineSettings:
    """What `replay`, `serve` and `worker` share."""

    formats: FormatSettings = field(default_factory=FormatSettings)
    session: SessionRules = field(default_factory=SessionRules)
    clock: ClockSettings = field(default_factory=ClockSettings)
    retention: Retention = field(default_factory=Retention)
    goals: GoalSettings = field(default_factory=GoalSettings)
    ranking: RankingSettings = field(default_factory=RankingSettings)


@dataclass(frozen=True, slots=True)
class KafkaSettings:
    kafka: str = setting("", "Kafka's bootstrap servers: HOST:PORT[,HOST:PORT...].")
    group: str = setting("goalstream", "The workers' consumer group. It also names their internal topics.")
    topic_prefix: str = setting("", "Put before the name of every input and output topic.")
    impressions_topic: str = setting("impressions", "Input topic of impressions.")
    clicks_topic: str = setting("clicks", "Input topic of clicks, dwells, conversions and ends.")
    items_topic: str = setting("items", "Input topic of catalogue items.")
    feedback_sessions_topic: str = setting("feedback-sessions", "Output topic of feedback sessions.")
    goal_updates_topic: str = setting("goal-updates", "Output topic of goal updates.")
    rerank_signals_topic: str = setting("rerank-signals", "Output topic of re-rank signals.")
    drift_alerts_topic: str = setting("drift-alerts", "Output topic of drift alerts.")
    rejects_topic: str = setting("rejects", "Output topic of rejected records.")
    orders_topic: str = setting("goalstream-orders", "Carries operators' commands, such as to forget a user.")
    kafka_timeout_ms: int = setting(10 * SECOND, "How long to wait for Kafka at start-up.")
    kafka_security: str = setting(
        "plaintext", "Kafka's security protocol.", choices=("plaintext", "ssl", "sasl_plaintext", "sasl_ssl")
    )
    kafka_sasl: str = setting("plain", "The SASL mechanism.", choices=("plain", "scram-sha-256", "scram-sha-512"))
    kafka_user: str = setting("", "The SASL user.")
    kafka_password: str = setting("", "The SASL password.", secret=True)
    kafka_ca: str = setting("", "A PEM file of the authorities to trust. Default: the system's.")
    kafka_cert: str = setting("", "A PEM file with this client's certificate, for mutual TLS.")
    kafka_cert_key: str = setting("", "A PEM file with that certificate's key, if it does not hold it.")
    schema_registry: str = setting("", "A schema registry's URL, for input topics in Avro.", secret=True)

    def __post_init__(self) -> None:
        if self.schema_registry and not self.schema_registry.startswith(("http://", "https://")):
            raise GoalstreamError("--schema-registry must be an http:// or https:// URL")
        if {bool(self.kafka_user), bool(self.kafka_password)} != {self.uses_sasl}:
            raise GoalstreamError(
                "--kafka-user and --kafka-password go with --kafka-security sasl_ssl or sasl_plaintext"
            )
        if (self.kafka_ca or self.kafka_cert) and not self.uses_tls:
            raise GoalstreamError("--kafka-ca and --kafka-cert go with --kafka-security ssl or sasl_ssl")

    @property
    def uses_tls(self) -> bool:
        return self.kafka_security.endswith("ssl")

    @property
    def uses_sasl(self) -> bool:
        return self.kafka_security.startswith("sasl")

    @property
    def servers(self) -> list[str]:
        return [server.strip() for server in self.kafka.split(",") if server.strip()]

    def topic(self, name: str) -> str:
        """The topic that carries an input or output, such as `clicks` or `goal-updates`."""
        return self.topic_prefix + str(getattr(self, f"{name.replace('-', '_')}_topic"))

    def stage_topic(self, stage: str) -> str:
        """The internal topic that feeds a stage."""
        return f"{self.group}-to-{stage}"


@dataclass(frozen=True, slots=True)
class RedisSettings:
    redis: str = setting("", "Redis's URL, such as redis://127.0.0.1:6379/0; rediss:// for TLS.", secret=True)
    redis_prefix: str = setting("", "Put before every Redis key. Default: the consumer group.")
    redis_cluster: bool = setting(False, "The URL names a node of a Redis Cluster.")


@dataclass(frozen=True, slots=True)
class AlertSettings:
    webhook: str = setting("", "Post each drift alert to this URL, such as a Slack incoming webhook.", secret=True)
    stall_after_ms: int = setting(2 * MINUTE, "/healthz fails once a worker's task has made no progress for this long.")

    def __post_init__(self) -> None:
        if self.webhook and not self.webhook.startswith(("http://", "https://")):
            raise GoalstreamError("--webhook must be an http:// or https:// URL")


@dataclass(frozen=True, slots=True)
class WorkerSettings:
    role: str = setting(
        "both",
        "Run the live stages, the learning stages, or both in two processes.",
        choices=("both", "live", "learning"),
    )
    change_settings: bool = setting(False, "Make this worker's settings the group's. Workers with others then exit.")
    start: str = setting("earliest", "Where a new group starts reading: earliest, latest or a time.")
    takeover_after_ms: int = setting(8 * SECOND, "A silent worker's partitions move to the others after this long.")
    accept_loss: bool = setting(False, "Go on, and only log it, when unread records or state are found to be gone.")
    health_port: int = setting(0, "Serve this worker's /healthz and /metrics on this port; 0 for none.")
    health_host: str = setting("127.0.0.1", "The address for --health-port.")


@dataclass(frozen=True, slots=True)
class ServerSettings:
    host: str = setting("127.0.0.1", "The address to listen on. Any but loopback needs --key.")
    port: int = setting(8000, "The port to listen on.")
    key: tuple[str, ...] = setting(
        (), "ROLE:SECRET or ROLE:SECRET:APP,APP. The roles are browser, send, read, search and admin.", secret=True
    )
    allow_origin: tuple[str, ...] = setting(
        (), "A site whose pages may send events, such as https://shop.example; * for any."
    )
    trust_proxy: tuple[str, ...] = setting(
        ("private",), "Whose X-Forwarded-For is believed: an address, a network, private (with loopback) or none."
    )
    read_timeout_ms: int = setting(35, "Without Redis's answer by then, lists come back in the engine's order.")
