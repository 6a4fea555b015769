from contextlib import suppress
from itertools import islice
from typing import Any

import click

from models.records import OUTPUTS
from streams.cli.options import build, require, settings_options
from streams.formats.native import INPUTS
from streams.kafka.tail import tail as read
from streams.settings import KafkaSettings


@click.command()
@click.argument("topic", type=click.Choice([*OUTPUTS, *INPUTS]), default="goal-updates")
@click.option("--from-start", is_flag=True, help="Begin with the oldest record, not the next one.")
@click.option("--no-follow", is_flag=True, help="Print what the topic holds now, from the start, and stop.")
@click.option("--limit", type=click.IntRange(min=1), help="Stop after this many records.")
@settings_options(KafkaSettings)
def tail(topic: str, from_start: bool, no_follow: bool, limit: int | None, **values: Any) -> None:
    """Print a topic's records as JSON lines, as they come."""
    require(values, "kafka")
    kafka = build(KafkaSettings, values)
    with suppress(KeyboardInterrupt):
        for value in islice(read(kafka, kafka.topic(topic), from_start or no_follow, not no_follow), limit):
            click.echo(value)
