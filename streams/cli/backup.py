import asyncio
from collections import Counter
from pathlib import Path
from typing import Any

import click

from streams.cli.console import out
from streams.cli.deployment import deployment_options, open_deployment, say_whether_applied
from streams.cli.options import build
from streams.cli.stores import open_state
from streams.operations import backup
from streams.settings import PipelineSettings


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--app", help="Only this app. Default: all.")
@deployment_options
def export(file: Path, app: str | None, **values: Any) -> None:
    """Back up what has been learned: goals, rankers, trained models and the catalogue."""
    with open_state(values) as (store, topology):
        counts = backup.export(store, topology, file, app, build(PipelineSettings, values))
    out.print(f"Exported {_listed(counts)}.")


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--merge", is_flag=True, help="Keep the queries that the export lacks.")
@deployment_options
def import_(file: Path, merge: bool, **values: Any) -> None:
    """Replace what has been learned of an export's apps. Events that it has learned from are then skipped."""

    async def run() -> None:
        async with open_deployment(values, create=True) as (store, topology, operator):
            staging = backup.Staging(store, topology, file, merge, build(PipelineSettings, values))
            out.print(f"Importing {_listed(staging.counts)}.")
            if applied := await operator.give(*staging.orders):
                staging.clear()
            say_whether_applied(applied)

    asyncio.run(run())


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in sorted(counts.items()))
