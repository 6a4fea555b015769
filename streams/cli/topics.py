"""The commands that work on Kafka alone: topics, send and tail."""

import asyncio
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import click

from models.records import OUTPUTS
from models.tally import Example
from streams.cli.console import open_log, out, print_json, print_warnings, progress
from streams.cli.options import Sectioned, build, option, require, settings_options
from streams.embedded import service_on
from streams.errors import UnreachableError
from streams.formats.files import FileUse
from streams.formats.native import INPUTS
from streams.kafka.send import read_topic
from streams.kafka.send import send as publish
from streams.kafka.topics import create_topics
from streams.serving.funnel import notice
from streams.settings import ClockSettings, FormatSettings, KafkaSettings, PipelineSettings, RedisSettings
from streams.state.redis import RedisStore
from streams.state.schema import Topology
from streams.state.status import Forgotten


@click.group()
def topics() -> None:
    """Manage the Kafka topics."""


@topics.command(cls=Sectioned)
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


@click.command(cls=Sectioned)
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@option("close", is_flag=True, help="Have the workers close what is open at the end of the log.")
@settings_options(KafkaSettings, RedisSettings, ClockSettings, FormatSettings)
def send(files: tuple[str, ...], close: bool, **values: Any) -> None:
    """Publish logs to the input topics, in time order.

    With --redis, it also finds the records that are too late for the workers to take.
    """
    require(values, "kafka")
    settings = PipelineSettings(formats=build(FormatSettings, values), clock=build(ClockSettings, values))
    use = FileUse()
    forgotten = _forgotten(build(RedisSettings, values)) if values["redis"] else {}
    with open_log(files, settings) as log, progress("Sending", len(log)) as report:
        sent = publish(log, build(KafkaSettings, values), settings, close, forgotten, use, report)
    for topic, count in sent.items():
        out.print(f"{count:>11,}  to {topic}")
    notices = log.notices
    print_warnings(
        [
            notice(name, notices.counts[name], Example(source=one.source), one.detail)
            for name, one in notices.first.items()
        ]
    )
    use.check()


def _forgotten(redis: RedisSettings) -> Forgotten:
    try:
        with closing(RedisStore(redis)) as store:
            service = service_on(store, Topology({}, **store.layout().partitions), PipelineSettings())
            return asyncio.run(service.sessions_health()).forgotten
    except UnreachableError as error:
        # Events are safe in Kafka whether or not Redis is up.
        click.echo(f"Warning: {error}. Records that are too late will show only in the rejects topic.", err=True)
        return {}


@click.command(cls=Sectioned)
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
        for value in islice(read_topic(kafka, kafka.topic(topic), from_start or no_follow, not no_follow), limit):
            print_json(value)
