import gc
from typing import Any, Final

import click
import msgspec

from models.keys import printable
from streams.cli.console import described, open_log, out, print_json, progress
from streams.cli.options import build, settings_options
from streams.offline.check import check as examine
from streams.serving.funnel import Loss
from streams.settings import PipelineSettings

_KINDS: Final = ("impressions", "clicks", "dwells", "conversions", "ends", "items", "merged")


@click.command()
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
