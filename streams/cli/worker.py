from typing import Any

import click

from streams.cli.options import build, require, settings_options
from streams.kafka.worker import run_worker
from streams.settings import AlertSettings, KafkaSettings, PipelineSettings, RedisSettings, WorkerSettings


@click.command()
@settings_options(KafkaSettings, RedisSettings, WorkerSettings, AlertSettings, PipelineSettings)
def worker(**values: Any) -> None:
    """Run a Faust worker. Start more to scale."""
    require(values, "kafka", "redis")
    kafka, redis = build(KafkaSettings, values), build(RedisSettings, values)
    run_worker(
        kafka, redis, build(WorkerSettings, values), build(AlertSettings, values), build(PipelineSettings, values)
    )
