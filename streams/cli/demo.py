import asyncio
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import msgspec
from rich.table import Table
from rich.text import Text

from streams.api.server import Server
from streams.cli.console import out, progress
from streams.cli.goals import goals_table
from streams.cli.options import FOLDER, Sectioned, build, require, settings_options
from streams.demo.live import KAFKA_APP, send_demo, serve_demo
from streams.demo.report import Demo, demo_traffic, run_demo
from streams.settings import AlertSettings, KafkaSettings, PipelineSettings, ServerSettings
from streams.wall import wall_ms


@click.command(cls=Sectioned)
@click.option("--data", type=FOLDER, help="Keep what is learned in this new folder, for `serve --data`.")
@click.option("--events", is_flag=True, help="Only print the simulated events, for `send -` or `replay -`.")
@click.option("--once/--live", default=None, help="Print a report and exit, or serve. Default: live on a terminal.")
@click.option("--send", is_flag=True, help=f"Only keep sending simulated traffic to Kafka, as the app `{KAFKA_APP}`.")
@settings_options(ServerSettings, KafkaSettings, PipelineSettings)
def demo(data: Path | None, events: bool, once: bool | None, send: bool, **values: Any) -> None:
    """Run simulated users through the real pipeline, with the dashboard and a search page."""
    settings = build(PipelineSettings, values)
    if events:
        click.echo(msgspec.json.Encoder().encode_lines(demo_traffic(wall_ms())), nl=False)
    elif send:
        require(values, "kafka")
        with suppress(KeyboardInterrupt):
            asyncio.run(send_demo(build(KafkaSettings, values), settings))
    elif once or (once is None and not sys.stdout.isatty()):
        _report(data, settings)
    else:
        serve_demo(Server(settings, build(ServerSettings, values), AlertSettings()), data, _invite)


def _invite(address: str) -> None:
    out.print('Simulated users are searching. Within a minute, "jaguar" will drift.')
    out.print(f"\n  Dashboard    {address}/\n  Search page  {address}/search")
    out.print("\nCtrl+C stops. `goalstream demo --once` prints a report instead.")


def _report(data: Path | None, settings: PipelineSettings) -> None:
    with progress("Simulating", 100) as report:
        result = asyncio.run(run_demo(data, settings, report))
    counts = result.counts
    out.print(f"Simulated users made {counts['impressions']:,} searches and {counts['clicks']:,} clicks.")
    _heading("1. The goals behind each query, learned from those clicks")
    out.print(goals_table(result.goals))
    _heading(f'2. The results for "{result.labelled.query}", regrouped by goal (numbered as the engine ranked them)')
    _print_groups(result)
    _heading("3. One session, re-ranked after its user kept bouncing off the top result")
    _print_reranking(result)
    out.print("\nNext: goalstream replay YOUR-LOG.jsonl --data state, then goalstream serve --data state")


def _heading(text: str) -> None:
    out.print(f"\n{text}", style="bold")


def _print_groups(result: Demo) -> None:
    groups = [(group.label, group.results) for group in result.grouped.groups]
    for label, urls in [*groups, ("Other", result.grouped.other)]:
        if urls:
            out.print(f"  {label}", style="cyan")
        for document in map(result.document, urls):
            out.print(f"  {result.labelled.documents.index(document) + 1:>4}. {document.title}")


def _print_reranking(result: Demo) -> None:
    table = Table("Now", "Was", "Result", "This session's clicks", box=None, header_style="dim", padding=(0, 0, 0, 2))
    for rank, ranked in enumerate(result.reranked.results[:5], 1):
        count = result.signal.urls.get(str(ranked.id))
        parts = [(count.sat, "satisfied"), (count.unsat, "unsatisfied")] if count else []
        clicks = ", ".join(f"{number} {kind}" for number, kind in parts if number)
        style = "green" if rank < ranked.engine_rank else "red" if rank > ranked.engine_rank else ""
        table.add_row(str(rank), str(ranked.engine_rank), Text(result.document(ranked.id).title), clicks, style=style)
    out.print(table)
