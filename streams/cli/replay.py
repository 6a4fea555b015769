import gc
import json
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from streams.cli.console import open_log, print_counts, print_rejects, print_warnings, progress
from streams.cli.options import FOLDER, build, option, settings_options
from streams.embedded import Pipeline, open_store
from streams.offline.check import Watcher
from streams.offline.replay import replay as run
from streams.settings import PipelineSettings


@click.command()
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
    if click.get_current_context().get_parameter_source("late_after") is ParameterSource.DEFAULT:
        values["late_after"] = max(values["late_after"], values["query_retention"])
    settings = build(PipelineSettings, values)
    folder = values["out"]
    if shadow and not folder:
        raise click.UsageError("--shadow needs --out, the folder to write its rankings to.")
    gc.set_threshold(5_000_000)  # Nobody waits on a replay, so collections can be rarer and longer still.
    with open_log(files, settings) as log, open_store(data) as store, progress("Replaying", len(log)) as report:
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
