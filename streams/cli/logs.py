"""`goalstream check` and `replay`, which read a log in one process."""

import gc
import json
from pathlib import Path
from typing import Any, Final

import click
import msgspec

from models.keys import printable
from streams.cli.console import (
    described,
    open_log,
    out,
    print_counts,
    print_json,
    print_rejects,
    print_warnings,
    progress,
)
from streams.cli.options import FOLDER, Sectioned, build, option, settings_options
from streams.embedded import Pipeline, open_store
from streams.offline.check import Watcher
from streams.offline.check import check as examine
from streams.offline.replay import replay as run
from streams.serving.funnel import Loss
from streams.settings import PipelineSettings

_KINDS: Final = ("impressions", "clicks", "dwells", "conversions", "ends", "items", "merged")


@click.command(cls=Sectioned)
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@settings_options(PipelineSettings)
def check(files: tuple[str, ...], as_json: bool, **values: Any) -> None:
    """Say what is in a log, and whether it will work."""
    settings = build(PipelineSettings, values)
    gc.set_threshold(5_000_000)  # As in a replay, nobody waits on a collection.
    with open_log(files, settings) as log, progress("Checking", len(log)) as report:
        found = examine(log, settings, report)
    if as_json:
        print_json(msgspec.json.encode(found))
        return
    for step in found.funnel:
        whole = f", of {step.entered:,}" if step.losses else ""
        out.print(f"{step.passed:>11,}  {step.name}{whole}", style="bold")
        if step is found.funnel[1] and (kinds := [name for name in _KINDS if found.counts[name]]):
            out.print(f"{'':13}" + ", ".join(f"{found.counts[name]:,} {name}" for name in kinds), soft_wrap=True)
        _print_losses(step.losses, -1)
    out.print(f"\n{found.results_with_text:.0%} of the results shown have text.")
    rates = (f"{rank}: {rate:.0%}" for rank, rate in enumerate(found.click_rate_by_rank, 1))
    out.print("Click rate by rank: " + ("  ".join(rates) or "no list was shown"), soft_wrap=True)
    losses = [loss for step in found.funnel for loss in step.losses]
    if others := [problem for problem in found.problems if problem not in losses]:
        out.print("\nAlso:")
        _print_losses(others, 1)
    count = len(found.problems)
    out.print(f"\n{count} problem{'s' * (count > 1)}, marked with !" if count else "\nNo problems found.")


def _print_losses(losses: list[Loss], sign: int) -> None:
    """Those with the same advice go together, with the advice once below them."""
    for advice in dict.fromkeys(loss.advice for loss in losses):
        for loss in (loss for loss in losses if loss.advice == advice):
            mark, style = ("!", "yellow") if loss.is_problem else (" ", None)
            out.print(f"{mark}{sign * loss.count:>15,} {described(loss)}", style=style, soft_wrap=True)
        out.print(f"{'':17}{printable(advice)}", style="dim", soft_wrap=True)


@click.command(cls=Sectioned)
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@option("data", type=FOLDER, help="Keep the state in this folder, and continue from what is there.")
@option("out", type=FOLDER, help="Write each output to NAME.jsonl in this folder.")
@click.option("--json", "as_json", is_flag=True, help="Print the counts as one JSON object.")
@option("keep-open", is_flag=True, help="Leave sessions open at the end, for a later log to continue.")
@option("shadow", is_flag=True, help="Also write the order that /v1/rerank would have given each impression.")
@settings_options(PipelineSettings)
def replay(
    files: tuple[str, ...], data: Path | None, as_json: bool, keep_open: bool, shadow: bool, **values: Any
) -> None:
    """Run logs through the pipeline in one process.

    FILE is JSON (our events, UBI, Metarank or your own), CSV, TSV or Parquet, plain or gzipped; - is standard input.
    """
    settings = build(PipelineSettings, values)
    folder = values["out"]
    if shadow and not folder:
        raise click.UsageError("--shadow needs --out, the folder to write its rankings to.")
    gc.set_threshold(5_000_000)  # Nobody waits on a replay, so collections can be rarer and longer still.
    with (
        open_log(files, settings) as log,
        open_store(data, settings) as store,
        progress("Replaying", len(log)) as report,
    ):
        pipeline = Pipeline(store, settings)
        watcher = Watcher(log, pipeline)
        result = run(log, pipeline, folder, keep_open=keep_open, shadow=shadow, progress=report)
        problems = watcher.funnel(result.counts).problems
    if as_json:
        click.echo(json.dumps(result.summary()))
    else:
        print_counts(result.summary())
    print_rejects(result, folder)
    if result.why_nothing_learned:
        click.echo(f"Warning: the shadow rankings owe nothing to learning: {result.why_nothing_learned}.", err=True)
    print_warnings(problems)
    result.use.check()
