from typing import Any

import click

from streams.cli.console import out
from streams.cli.options import build, option, require, settings_options
from streams.kafka.topics import create_topics
from streams.settings import KafkaSettings


@click.group()
def topics() -> None:
    """Manage the Kafka topics."""


@topics.command()
@option("partitions", type=click.IntRange(min=1), default=4, show_default=True, help="Partitions of each new topic.")
@option("replication", type=click.IntRange(min=1), help="Replicas of each new topic. Default: the broker's.")
@settings_options(KafkaSettings)
def create(partitions: int, replication: int | None, **values: Any) -> None:
    """Create the topics, or check those that exist."""
    require(values, "kafka")
    for topic in create_topics(build(KafkaSettings, values), partitions, replication):
        out.print(f"{'created' if topic.created else 'exists '}  {topic.name} ({topic.partitions} partitions)")
        for warning in topic.warnings:
            click.echo(f"Warning: {topic.name}: {warning}.", err=True)
