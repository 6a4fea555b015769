import asyncio
import json
import sys
from contextlib import closing
from typing import Any

import click

from models.events import NO_TIME
from models.keys import printable
from streams.cli.console import out, print_counts, table
from streams.cli.options import FOLDER, Sectioned, build, option, settings_options
from streams.cli.stores import is_embedded, open_state
from streams.embedded import service_on
from streams.formats.times import iso
from streams.kafka.clients import open_consumer
from streams.kafka.send import lags
from streams.kafka.topics import read_layout
from streams.serving.insights import Insights
from streams.settings import AlertSettings, KafkaSettings, PipelineSettings, RedisSettings
from streams.state.redis import RedisStore
from streams.state.schema import TaskId
from streams.state.status import Health, summary
from streams.wall import wall_ms

Report = dict[str, Any]


@click.command(cls=Sectioned)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@option("data", type=FOLDER, help="The folder of an embedded store.")
@settings_options(KafkaSettings, RedisSettings, AlertSettings)
def status(as_json: bool, **values: Any) -> None:
    """Show lag, clocks, owners and memory. Exits with 1 if a task has stalled."""
    report = asyncio.run(_of_folder(values) if is_embedded(values) else _of_workers(values))
    if as_json:
        click.echo(json.dumps(report))
    else:
        _print(report)
    sys.exit(report["status"] != "ok")


async def _of_folder(values: dict[str, Any]) -> Report:
    with open_state(values) as (store, topology):
        health = await Insights(service_on(store, topology, PipelineSettings())).health()
    size = sum(path.stat().st_size for path in values["data"].glob("goalstream.sqlite*"))
    return _report(health, {}) | {"status": "ok", "stores": [{"store": "on disk", "used_mb": _megabytes(size)}]}


async def _of_workers(values: dict[str, Any]) -> Report:
    kafka = build(KafkaSettings, values)
    with closing(RedisStore(build(RedisSettings, values))) as store:
        topology = read_layout(kafka, store).topology
        health = await Insights(service_on(store, topology, PipelineSettings())).health()
        memory = store.memory()
    async with open_consumer(kafka) as consumer:
        report = _report(health, await lags(consumer, kafka, health.tasks))
    stalled = health.progress_ms < wall_ms() - build(AlertSettings, values).stall_after_ms
    stores = [
        {"store": "Redis", "used_mb": _megabytes(m.used), "limit_mb": _megabytes(m.limit) or None, "policy": m.policy}
        for m in memory
    ]
    return report | {"status": "stalled" if stalled else "ok", "stores": stores}


def _report(health: Health, lag: dict[TaskId, int]) -> Report:
    tasks = []
    workers: dict[str, Report] = {}
    sizes: dict[str, dict[bool, int]] = {}
    for task, one in health.tasks.items():
        waited_s = round((wall_ms() - one.progress_ms) / 1000) if one.progress_ms else None
        row = {"task": str(task), "owner": one.owner or None, "lag": lag.get(task), "clock": _time(one.clock_ms)}
        tasks.append(row | {"seconds_since_progress": waited_s})
        if one.owner:
            worker = workers.setdefault(one.owner, {"worker": one.owner, "tasks": 0, "memory_mb": 0})
            worker["tasks"] += 1
            # A worker's live and learning processes each report their own size.
            of_processes = sizes.setdefault(one.owner, {})
            is_learning = task.stage in ("queries", "ranker")
            of_processes[is_learning] = max(of_processes.get(is_learning, 0), one.owner_bytes)
            worker["memory_mb"] = _megabytes(sum(of_processes.values()))
    return {
        "clock": _time(health.clock_ms),
        "outages": sorted(app for app, outage in health.apps.items() if outage),
        "tasks": tasks,
        "workers": list(workers.values()),
        "counts": summary(health.counts),
    }


def _print(report: Report) -> None:
    out.print(f"Status: {report['status']}. Clock: {report['clock'] or 'not started'}.", style="bold")
    for app in report["outages"]:
        out.print(printable(f"Drift alerts are silenced in the app {app}: its clicks are not sound."))
    for name in ("tasks", "workers", "stores"):
        if report[name]:
            out.print("", table(report[name]), width=None if out.is_terminal else 140)
    out.print()
    print_counts(report["counts"])


def _time(time_ms: int) -> str | None:
    return None if time_ms == NO_TIME else iso(time_ms)


def _megabytes(size: int) -> int:
    return -(-size // 1_000_000)
