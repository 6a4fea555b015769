from pathlib import Path
from typing import Any

import click

from streams.cli.console import err
from streams.cli.options import FOLDER, build, given_more_directly, option, require, settings_options
from streams.settings import KafkaSettings, PipelineSettings, RedisSettings, ServerSettings
from streams.web.server import serve_embedded, serve_kafka


@click.command()
@option("data", type=FOLDER, help="Run the pipeline in this process, with its state in this folder.")
@option("out", type=FOLDER, help="With --data: append each output to NAME.jsonl in this folder.")
@settings_options(ServerSettings, KafkaSettings, RedisSettings, PipelineSettings)
def serve(out: Path | None, **values: Any) -> None:
    """Serve the HTTP API, embedded or in front of workers.

    Give either --data, or --kafka and --redis.
    """
    settings, server = build(PipelineSettings, values), build(ServerSettings, values)
    chosen = given_more_directly(values, "data", "kafka")
    if chosen == "data":
        serve_embedded(values["data"], out, settings, server, err.print)
    elif chosen == "kafka":
        require(values, "redis")
        serve_kafka(build(KafkaSettings, values), build(RedisSettings, values), settings, server, err.print)
    else:
        raise click.UsageError("Give --data DIR, or --kafka HOSTS and --redis URL.")
