from typing import Any

import click
import msgspec

from models.keys import printable
from streams.cli.console import open_log, out, print_counts, print_json, progress
from streams.cli.options import build, settings_options
from streams.offline.check import check as examine
from streams.settings import PipelineSettings


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@settings_options(PipelineSettings)
def check(files: tuple[str, ...], as_json: bool, **values: Any) -> None:
    """Say what is in a log, and whether it will work."""
    settings = build(PipelineSettings, values)
    with open_log(files, settings) as log, progress("Checking", len(log)) as report:
        found = examine(log, settings, report)
    if as_json:
        print_json(msgspec.json.encode(found))
        return
    print_counts(found.counts)
    out.print(f"\n{found.queries_with_enough_traffic:,} of {found.queries:,} queries have enough traffic for goals.")
    out.print(f"{found.results_with_text:.0%} of the results shown have text.")
    out.print(
        "Click rate by rank: " + "  ".join(f"{n}: {rate:.0%}" for n, rate in enumerate(found.click_rate_by_rank, 1))
    )
    for problem in found.problems:
        where = f" (such as {problem.example.file} line {problem.example.line})" if problem.example else ""
        out.print("\n" + printable(f"{problem.count:,} {problem.what}{where}"), style="yellow", soft_wrap=True)
        out.print(f"    {problem.advice}", soft_wrap=True)
    if not found.problems:
        out.print("\nNo problems found.")
