from typing import Any

import click

from streams.cli.options import build, require, settings_options
from streams.settings import AlertSettings, KafkaSettings, PipelineSettings, RedisSettings, WorkerSettings
from streams.worker import WorkerConfig, run_worker


@click.command()
@settings_options(KafkaSettings, RedisSettings, WorkerSettings, AlertSettings, PipelineSettings)
def worker(**values: Any) -> None:
    """Run the Faust agents, in a live process and a learning process. Start more workers to scale."""
    require(values, "kafka", "redis")
    run_worker(build(WorkerConfig, values))
