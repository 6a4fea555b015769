"""Opens the state, or the whole deployment, that a command's options point to."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Final, NamedTuple

import click
import msgspec

from streams.cli.options import FOLDER, Decorated, build, given_more_directly, option, require, settings_options
from streams.control.operator import CommandLog, Operator
from streams.embedded import InUseError, Pipeline, make_folder, open_reader, open_store, service_on
from streams.errors import GoalstreamError
from streams.formats.native import DEFAULT_APP
from streams.kafka.commands import KafkaCommandLog
from streams.kafka.producer import open_producer
from streams.kafka.topics import read_layout
from streams.serving.insights import Insights
from streams.settings import KafkaSettings, PipelineSettings, RedisSettings
from streams.state.commands import Command
from streams.state.migrations import upgrade_redis
from streams.state.redis import RedisStore
from streams.state.schema import EMBEDDED, Topology
from streams.state.sqlite import FILE_NAME, SqliteStore
from streams.state.store import Store
from streams.wall import wall_ms

app_option = click.option("--app", default=DEFAULT_APP, show_default=True)


def state_options(command: Decorated) -> Decorated:
    command = settings_options(RedisSettings)(command)
    command = option("group", default="goalstream", show_default=True, help="The workers' consumer group.")(command)
    return option("data", type=FOLDER, help="The folder of an embedded store.")(command)


@contextmanager
def open_state(
    values: dict[str, Any], *, create: bool = False, optional: bool = False
) -> Iterator[tuple[Store, Topology]]:
    """It takes no lock, so it works beside a running server."""
    chosen = given_more_directly(values, "data", "redis")
    if chosen == "data" or (optional and not chosen):
        if create:
            make_folder(values["data"])
        elif chosen and not (values["data"] / FILE_NAME).exists():
            raise GoalstreamError(f"{values['data']} holds no state: `goalstream replay FILE --data` makes some")
        with open_reader(values["data"]) as embedded:
            yield embedded, EMBEDDED
    elif chosen == "redis":
        with closing(RedisStore(build(RedisSettings, values))) as store:
            upgrade_redis(store, PipelineSettings())
            yield store, Topology({}, **store.layout().partitions)
    else:
        raise click.UsageError("Give --data DIR or --redis URL.")


_WAIT_S: Final = 60
_ALIVE_MS: Final = 30_000


class Deployment(NamedTuple):
    store: Store
    topology: Topology
    operator: Operator


class _FolderCommandLog:
    """A server that has the folder finds the command within a second. If none has, it is applied here."""

    def __init__(self, store: SqliteStore, folder: Path, settings: PipelineSettings) -> None:
        self._store = store
        self._folder = folder
        self._settings = settings

    async def submit(self, command: Command) -> tuple[str, int]:
        number = self._store.add_command(msgspec.json.encode(command))
        with suppress(InUseError), open_store(self._folder) as store, Pipeline(store, self._settings).transaction():
            pass
        return "", number

    async def purge(self) -> bool:
        return self._store.purge()


def deployment_options(command: Decorated) -> Decorated:
    command = settings_options(KafkaSettings, RedisSettings, PipelineSettings)(command)
    return option("data", type=FOLDER, help="The folder of an embedded store.")(command)


def is_embedded(values: dict[str, Any]) -> bool:
    if (chosen := given_more_directly(values, "data", "redis")) is None:
        raise click.UsageError("Give --data DIR, or --kafka HOSTS and --redis URL.")
    if chosen == "redis":
        require(values, "kafka")
    return chosen == "data"


@asynccontextmanager
async def open_deployment(values: dict[str, Any], create: bool = False) -> AsyncIterator[Deployment]:
    settings = build(PipelineSettings, values)

    async def opened(store: Store, topology: Topology, command_log: CommandLog) -> Deployment:
        insights = Insights(service_on(store, topology, settings))
        progress_ms = max(status.progress_ms for status in (await insights.health()).tasks.values())
        wait_s = _WAIT_S if isinstance(command_log, _FolderCommandLog) or progress_ms > wall_ms() - _ALIVE_MS else 0.1
        return Deployment(store, topology, Operator(command_log, insights, settings.clock.future_after_ms, wait_s))

    if is_embedded(values):
        with open_state(values, create=create) as (embedded, topology):
            assert isinstance(embedded, SqliteStore)
            yield await opened(embedded, topology, _FolderCommandLog(embedded, values["data"], settings))
        return
    kafka = build(KafkaSettings, values)
    with closing(RedisStore(build(RedisSettings, values))) as store:
        upgrade_redis(store, settings)
        layout = read_layout(kafka, store)
        async with open_producer(kafka) as producer:
            yield await opened(store, layout.topology, KafkaCommandLog(producer, kafka, layout.commands_id))
