"""Opens the state that a command's options point to."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import click

from streams.cli.options import FOLDER, Decorated, build, given_more_directly, option, settings_options
from streams.embedded import make_folder
from streams.errors import GoalstreamError
from streams.formats.native import DEFAULT_APP
from streams.serving.service import Service
from streams.settings import PipelineSettings, RedisSettings, Retention
from streams.state.redis import RedisStore
from streams.state.schema import EMBEDDED, Topology
from streams.state.sqlite import FILE_NAME, SqliteStore
from streams.state.store import Address, Store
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
        with closing(SqliteStore(values["data"])) as embedded:
            yield embedded, EMBEDDED
    elif chosen == "redis":
        with closing(RedisStore(build(RedisSettings, values), Retention().longest_ms)) as store:
            yield store, Topology({}, **store.layout().partitions)
    else:
        raise click.UsageError("Give --data DIR or --redis URL.")


def service_on(store: Store, topology: Topology, settings: PipelineSettings) -> Service:
    async def fetch(addresses: Sequence[Address]) -> list[bytes | None]:
        return store.fetch(addresses)

    return Service(fetch, topology, settings, wall_ms)
