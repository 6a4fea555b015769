from pathlib import Path
from typing import Any

import click

from streams.api.server import Server
from streams.cli.console import err
from streams.cli.options import FOLDER, build, given_more_directly, option, require, settings_options
from streams.settings import AlertSettings, KafkaSettings, PipelineSettings, RedisSettings, ServerSettings


@click.command()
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
