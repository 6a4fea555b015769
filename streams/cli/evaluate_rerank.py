import dataclasses
import json
from pathlib import Path
from typing import Any

import click

from models.encoders.towers import ARCHITECTURES
from models.measures.reranking import Comparison, compare, orders
from models.ranking.semantic import feature_table
from streams.cli.console import open_log, out, print_rejects, progress, table
from streams.cli.options import FOLDER, build, settings_options
from streams.cli.stores import open_state, state_options
from streams.errors import GoalstreamError
from streams.offline.reranking import export, record
from streams.serving.report import verdict
from streams.settings import PipelineSettings
from streams.stores.trained import copies


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="LOG...")
@click.option("--export", "folder", type=FOLDER, help="Write features and judgments here, for other ranking tools.")
@click.option(
    "--app", "apps", multiple=True, default=["default"], help="Whose trained encoders to take from the state."
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@state_options
@settings_options(PipelineSettings)
def rerank(files: tuple[str, ...], folder: Path | None, apps: tuple[str, ...], as_json: bool, **values: Any) -> None:
    """Compare re-ranking with the engine's order, strictly in time order.

    It learns from the log alone. --data or --redis only supplies trained encoders, and is not changed.
    """
    settings = build(PipelineSettings, values)
    trainable, trained = [name for name in settings.ranking.encoder if name in ARCHITECTURES], []
    if trainable:
        with open_state(values, optional=True) as (store, _):
            trained = [write for app in apps for name in trainable for write in copies(store, "encoder", app, name)]
    with open_log(files, settings) as log, progress("Replaying", len(log)) as report:
        recording = record(log, settings, trained, report)
    print_rejects(recording.report)
    if not any(click.satisfied for page in recording.pages for click in page.clicks):
        raise GoalstreamError("the log has no satisfied click to judge an order by")
    features = feature_table(settings.ranking.encoder)
    groups = list(dict.fromkeys(feature.group for feature in features.values() if feature.group != "position"))
    results: dict[str, dict[str, Comparison]] = {}
    with progress("Evaluating", len(groups) + 1) as report:
        for name, seen in {"all": groups, **{group: [group] for group in groups}}.items():
            results[name] = compare(recording.pages, orders(recording.steps, features, seen, settings.ranking.max_move))
            report(len(results))
    if folder:
        export(recording, features, folder)
    overall = results["all"]["map"]
    if as_json:
        figures = {name: {m: dataclasses.asdict(c) for m, c in row.items()} for name, row in results.items()}
        click.echo(json.dumps({"verdict": verdict(overall.low, overall.high), "features": figures}))
    else:
        _print(results)


def _print(results: dict[str, dict[str, Comparison]]) -> None:
    def change(one: Comparison) -> str:
        return f"{one.gain:+.3f} [{one.low:+.3f}, {one.high:+.3f}]"

    for measure, engine in results["all"].items():
        out.print(f"\n{measure.replace('_', ' ')}: the engine has {engine.engine:.3f}", style="bold")
        out.print(
            table(
                [
                    {"features": name, "change, with its 95% interval": change(row[measure])}
                    for name, row in results.items()
                ]
            )
        )
    overall = results["all"]["map"]
    out.print("\nThe last three measures are estimates, and lower is better.")
    out.print(f"Over {overall.count:,} pages with a satisfied click, MAP shows {verdict(overall.low, overall.high)}.")
