"""`goalstream worker` and `serve`, and `schema`, which describes what they take and give."""

import json
from pathlib import Path
from typing import Any

import click

from streams.api.openapi import SCHEMAS, json_schema, openapi
from streams.api.server import Server
from streams.cli.console import err
from streams.cli.options import FOLDER, Sectioned, build, given_more_directly, option, require, settings_options
from streams.settings import (
    AlertSettings,
    KafkaSettings,
    PipelineSettings,
    RedisSettings,
    ServerSettings,
    WorkerSettings,
)


@click.command(cls=Sectioned)
@settings_options(KafkaSettings, RedisSettings, WorkerSettings, AlertSettings, PipelineSettings)
def worker(**values: Any) -> None:
    """Run the Faust agents, in a live process and a learning process. Start more workers to scale."""
    # Faust takes long to import, and the other commands here do not need it.
    from streams.worker import WorkerConfig, run_worker

    require(values, "kafka", "redis")
    run_worker(build(WorkerConfig, values))


@click.command(cls=Sectioned)
@option("data", type=FOLDER, help="Run the pipeline in this process, with its state in this folder.")
@option("out", type=FOLDER, help="With --data: append each output to NAME.jsonl in this folder.")
@settings_options(ServerSettings, AlertSettings, KafkaSettings, RedisSettings, PipelineSettings)
def serve(out: Path | None, **values: Any) -> None:
    """Serve the HTTP API and the dashboard, embedded or in front of workers.

    Give either --data, or --kafka and --redis.
    """
    server = Server(build(PipelineSettings, values), build(ServerSettings, values), build(AlertSettings, values))
    chosen = given_more_directly(values, "data", "kafka")
    if chosen == "data":
        backend = server.embedded(values["data"], out)
    elif chosen == "kafka":
        require(values, "redis")
        backend = server.in_front(build(KafkaSettings, values), build(RedisSettings, values))
    else:
        raise click.UsageError("Give --data DIR, or --kafka HOSTS and --redis URL.")
    server.run(backend, lambda address: err.print(f"Serving on {address} (Ctrl+C stops)"))


@click.command(cls=Sectioned)
@click.argument("name", type=click.Choice([*SCHEMAS, "openapi"]))
def schema(name: str) -> None:
    """Print a JSON Schema, or the API's OpenAPI description."""
    click.echo(json.dumps(openapi() if name == "openapi" else json_schema(name), indent=2))
