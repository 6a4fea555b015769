from typing import Any

import click

from streams.cli.console import open_log, out, progress
from streams.cli.options import build, option, require, settings_options
from streams.kafka.send import send as publish
from streams.settings import ClockSettings, FormatSettings, KafkaSettings, PipelineSettings


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@option("close", is_flag=True, help="Have the workers close what is open at the end of the log.")
@settings_options(KafkaSettings, ClockSettings, FormatSettings)
def send(files: tuple[str, ...], close: bool, **values: Any) -> None:
    """Publish logs to the input topics, in time order."""
    require(values, "kafka")
    settings = PipelineSettings(formats=build(FormatSettings, values), clock=build(ClockSettings, values))
    with open_log(files, settings) as log, progress("Sending", len(log)) as report:
        sent = publish(log, build(KafkaSettings, values), settings, close, report)
    for topic, count in sent.items():
        out.print(f"{count:>11,}  to {topic}")
