import dataclasses
import json
from collections.abc import Callable, Sequence
from statistics import mean
from typing import Any

import click

from models.encoders.base import Encoder
from models.goals.settings import METHODS, GoalSettings
from models.measures.on_clicks import MIN_SESSIONS, QueryScore, score_log
from models.measures.on_labels import efforts, fit_gamma, learned_views, score_views, simulate_clicks, text_views
from models.simulation.corpus import TOPICS
from models.simulation.users import AUDIENCES
from streams.cli.console import open_log, out, print_rejects, progress, table
from streams.cli.options import build, settings_options
from streams.encoders.library import built_in
from streams.errors import GoalstreamError
from streams.formats.labelled import is_labelled, read_topics
from streams.offline.pages import clicked_pages
from streams.settings import PipelineSettings

Row = dict[str, Any]
_BY_CAP = ("kmeans", "bisecting", "fuzzy")


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("--compare", type=click.Choice([*METHODS, "all"]), multiple=True, help="Goal methods to compare.")
@click.option("--users", type=click.Choice([*AUDIENCES, "all"]), multiple=True, help="Simulated users [skimmer].")
@click.option("--sessions", type=click.IntRange(min=0), default=300, help="Simulated, a query [300]; 0: text alone.")
@click.option("--fit-gamma", is_flag=True, help="Fit CAP's γ on half of the labelled lists, and score the other half.")
@click.option("--depth", type=click.IntRange(min=2), default=20, show_default=True, help="Results shown to them.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@settings_options(PipelineSettings)
def goals(
    files: tuple[str, ...], compare: tuple[str, ...], users: tuple[str, ...], as_json: bool, **values: Any
) -> None:
    """Score goals on a click log, or on labelled lists with simulated users.

    With no FILE, it uses the demo's lists.
    """
    settings = build(PipelineSettings, values)
    methods = METHODS if "all" in compare else compare or (settings.goals.goal_method,)
    if files and (files[0] == "-" or not is_labelled(files[0])):
        rows, show = _on_clicks(files, methods, settings), _print_clicks
    else:
        audiences = tuple(AUDIENCES) if "all" in users else users or ("skimmer",)
        rows, show = _on_labels(files, methods, audiences, values), _print_labels
    if as_json:
        click.echo(json.dumps(rows))
    else:
        show(rows)


def _on_labels(files: Sequence[str], methods: Sequence[str], audiences: Sequence[str], values: Row) -> list[Row]:
    topics = [topic for file in files for topic in read_topics(file, values["depth"])] or TOPICS
    # γ is fitted on every other query, and judged on the rest.
    fitting, judged = (topics[::2], topics[1::2] or topics) if values["fit_gamma"] else ((), topics)
    rows: list[Row] = []
    with progress("Evaluating", len(methods) * len(audiences)) as report:
        for audience in audiences:
            practice, simulation = (
                simulate_clicks(t, AUDIENCES[audience], values["sessions"]) for t in (fitting, judged)
            )
            for method in methods:
                settings, row = dataclasses.replace(build(GoalSettings, values), goal_method=method), Row()
                if fitting and method in _BY_CAP:
                    settings = dataclasses.replace(settings, cap_gamma=fit_gamma(practice, settings))
                if fitting:
                    row["gamma"] = settings.cap_gamma if method in _BY_CAP else None
                views = (
                    learned_views(simulation, settings, _encoder(settings))
                    if values["sessions"]
                    else text_views(judged, settings)
                )
                row |= dataclasses.asdict(score_views(simulation, views)) | {"effort": efforts(simulation, views)}
                rows.append({"method": method, "users": audience, **row})
                report(len(rows))
    return rows


def _on_clicks(files: Sequence[str], methods: Sequence[str], settings: PipelineSettings) -> list[Row]:
    with open_log(files, settings) as log, progress("Replaying", len(log)) as report:
        pages, replayed = clicked_pages(log, settings, report)
    print_rejects(replayed)
    rows = []
    with progress("Evaluating", len(methods)) as report:
        for method in methods:
            scores = score_log(pages, dataclasses.replace(settings.goals, goal_method=method), _encoder(settings.goals))
            if not scores:
                raise GoalstreamError(f"no query has the {MIN_SESSIONS} feedback sessions that it takes to judge goals")
            rows.append({"method": method, **_overall(scores), "by_query": list(map(dataclasses.asdict, scores))})
            report(len(rows))
    return rows


def _encoder(settings: GoalSettings) -> Encoder | None:
    return built_in(settings.goal_encoder) if settings.goal_encoder else None


def _overall(scores: list[QueryScore]) -> Row:
    """Means over queries, so that one busy query does not speak for all."""
    split = [score for score in scores if score.goals > 1]

    def of_split(figure: Callable[[QueryScore], float]) -> float | None:
        return mean(map(figure, split)) if split else None

    return {
        "queries": len(scores),
        "split": len(split),
        "better": sum(score.gain > 0 for score in split),
        "gain": of_split(lambda score: score.gain),
        "agreement": of_split(lambda score: score.agreement),
        **{name: mean(getattr(score.grouped, name) for score in scores) for name in ("cap", "vap", "risk")},
        "one_goal_cap": mean(score.one_goal.cap for score in scores),
    }


def _print_labels(rows: list[Row]) -> None:
    """One table: a column for each run, and a row for each figure."""
    several = len({row["users"] for row in rows}) > 1
    columns = {f"{row['method']}\n{row['users']}" if several else row["method"]: row for row in rows}
    figures = [name for name in rows[0] if name not in ("method", "users", "queries", "effort")]
    lines = [{"": name.replace("_", " "), **{head: row[name] for head, row in columns.items()}} for name in figures]
    for order in sorted(rows[0]["effort"], key=rows[0]["effort"].get):
        lines.append({"": f"effort: {order}", **{head: f"{row['effort'][order]:.2f}" for head, row in columns.items()}})
    out.print(f"{rows[0]['queries']} queries, with simulated clicks\n")
    out.print(table(lines))


def _print_clicks(rows: list[Row]) -> None:
    if len(rows) == 1:
        by_query = [
            {
                "query": one["query"],
                "later sessions": one["later_sessions"],
                "goals": one["goals"],
                "gain": f"{one['gain']:+.3f} ± {one['gain_error']:.3f}" if one["goals"] > 1 else None,
                "agreement": one["agreement"],
                "cap": one["grouped"]["cap"],
                "one goal cap": one["one_goal"]["cap"],
            }
            for one in rows[0]["by_query"][:30]
        ]
        out.print(table(by_query), "")
    out.print(table([{name: value for name, value in row.items() if name != "by_query"} for row in rows]))
    out.print(
        "\nGoals are learned on each query's earlier half. Gain is log-likelihood a later session, over one goal's."
    )
