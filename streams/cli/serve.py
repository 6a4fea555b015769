from pathlib import Path
from typing import Any

import click

from streams.cli.console import err
from streams.cli.options import FOLDER, build, option, require, settings_options
from streams.settings import KafkaSettings, PipelineSettings, RedisSettings, ServerSettings
from streams.web.server import serve_embedded, serve_kafka


@click.command()
@option("data", type=FOLDER, help="Run the pipeline in this process, with its state in this folder.")
@option("out", type=FOLDER, help="With --data: append each output to NAME.jsonl in this folder.")
@settings_options(ServerSettings, KafkaSettings, RedisSettings, PipelineSettings)
def serve(data: Path | None, out: Path | None, **values: Any) -> None:
    """Serve the HTTP API, embedded or in front of workers.

    Give either --data, or --kafka and --redis.
    """
    settings, server = build(PipelineSettings, values), build(ServerSettings, values)
    if data and values["kafka"]:
        # The one that was given more directly wins: an option over a variable, a variable over the file.
        context = click.get_current_context()
        of_data, of_kafka = (context.get_parameter_source(name) or 0 for name in ("data", "kafka"))
        if of_data == of_kafka:
            raise click.UsageError("Give --data or --kafka, not both.")
        data = data if of_data < of_kafka else None
    if data:
        serve_embedded(data, out, settings, server, err.print)
    elif values["kafka"]:
        require(values, "redis")
        serve_kafka(build(KafkaSettings, values), build(RedisSettings, values), settings, server, err.print)
    else:
        raise click.UsageError("Give --data DIR, or --kafka HOSTS and --redis URL.")
