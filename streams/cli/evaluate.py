"""`goalstream evaluate`: measures goals, re-ranking and drift alerts."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any, get_args

import click

from models.goals.settings import METHODS, GoalSettings
from models.measures.goals import (
    MIN_SESSIONS,
    ImpressionWithText,
    QueryScore,
    busy_queries,
    efforts,
    fit_gamma,
    learned_views,
    score_log,
    score_views,
    simulate_clicks,
    text_views,
)
from models.measures.known_answers import merged_queries, redrawn_clicks, score_known
from models.measures.reranking import Baseline, Comparison, Lesson, group_of, impression_key, served_orders
from models.ranking.encoders.base import Encoder
from models.ranking.encoders.towers import ARCHITECTURES
from models.ranking.features import FIELD_FEATURE
from models.ranking.semantic import feature_table
from models.records import Basis
from models.simulation.corpus import DEMO_QUERIES
from models.simulation.traffic import AUDIENCES, SCHEDULES, two_goals
from streams.cli.console import open_log, out, print_rejects, progress, table
from streams.cli.options import FOLDER, Sectioned, build, settings_options
from streams.cli.stores import open_state, state_options
from streams.encoders.library import built_in
from streams.errors import GoalstreamError
from streams.formats.labelled import is_labelled, read_labelled_queries
from streams.offline.evaluation import clicked_impressions, export_recording, measure_drift, record_reranking
from streams.serving.reports import verdict
from streams.settings import PipelineSettings
from streams.state.trained import copies

Row = dict[str, Any]
# These methods choose their number of goals by CAP, so γ matters to them.
_BY_CAP = ("kmeans", "bisecting", "fuzzy")
_DRIFT_DEPTH = 10
_KNOWN_ANSWERS = {"merge": merged_queries, "redraw": redrawn_clicks}


@click.command(cls=Sectioned)
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("--compare", type=click.Choice([*METHODS, "all"]), multiple=True, help="Goal methods to compare.")
@click.option("--users", type=click.Choice([*AUDIENCES, "all"]), multiple=True, help="Simulated users [skimmer].")
@click.option("--sessions", type=click.IntRange(min=0), default=300, help="Simulated, a query [300]; 0: text alone.")
@click.option("--fit-gamma", is_flag=True, help="Fit CAP's γ on half of the labelled lists, and score the other half.")
@click.option("--merge", is_flag=True, help="On a log: make unrelated queries pose as one, and part them again.")
@click.option("--redraw", is_flag=True, help="On a log: redraw the clicks by popularity, so that every split is false.")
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
    is_log = bool(files) and (files[0] == "-" or not is_labelled(files[0]))
    if tests := [name for name in _KNOWN_ANSWERS if values[name]]:
        if not is_log:
            raise click.UsageError(f"--{tests[0]} needs a click log")
        rows = _on_known_answers(_clicked(files, settings), tests, methods, settings.goals)
        show = _print_known_answers
    elif is_log:
        rows = _on_clicks(_clicked(files, settings), methods, settings.goals)
        show = _print_clicks
    else:
        audiences = tuple(AUDIENCES) if "all" in users else users or ("skimmer",)
        rows = _on_labels(files, methods, audiences, values)
        show = _print_labels
    if as_json:
        click.echo(json.dumps(rows))
    else:
        show(rows)


def _on_labels(files: Sequence[str], methods: Sequence[str], audiences: Sequence[str], values: Row) -> list[Row]:
    queries = [labelled for file in files for labelled in read_labelled_queries(file, values["depth"])] or DEMO_QUERIES
    # γ is fitted on every other query, and judged on the rest.
    fitting, judged = (queries[::2], queries[1::2] or queries) if values["fit_gamma"] else ((), queries)
    rows: list[Row] = []
    with progress("Evaluating", len(methods) * len(audiences)) as report:
        for audience in audiences:
            practice, simulation = (
                simulate_clicks(t, AUDIENCES[audience], values["sessions"]) for t in (fitting, judged)
            )
            for method in methods:
                settings = dataclasses.replace(build(GoalSettings, values), goal_method=method)
                row = Row()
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


def _clicked(files: Sequence[str], settings: PipelineSettings) -> list[ImpressionWithText]:
    with open_log(files, settings) as log, progress("Replaying", len(log)) as report:
        impressions, replayed = clicked_impressions(log, settings, report)
    print_rejects(replayed)
    if not busy_queries(impressions):
        raise GoalstreamError(f"no query has the {MIN_SESSIONS} feedback sessions that it takes to judge goals")
    return impressions


def _on_clicks(impressions: list[ImpressionWithText], methods: Sequence[str], settings: GoalSettings) -> list[Row]:
    rows = []
    with progress("Evaluating", len(methods)) as report:
        for method in methods:
            scores = score_log(impressions, dataclasses.replace(settings, goal_method=method), _encoder(settings))
            rows.append({"method": method, **_overall(scores), "by_query": list(map(dataclasses.asdict, scores))})
            report(len(rows))
    return rows


def _on_known_answers(
    impressions: list[ImpressionWithText], tests: list[str], methods: Sequence[str], settings: GoalSettings
) -> list[Row]:
    rows = []
    with progress("Evaluating", len(methods) * len(tests)) as report:
        for test in tests:
            if not (queries := _KNOWN_ANSWERS[test](impressions)):
                raise GoalstreamError("no two busy queries have different enough clicks to be merged")
            for method in methods:
                score = score_known(queries, dataclasses.replace(settings, goal_method=method), _encoder(settings))
                rows.append({"test": test, "method": method, **dataclasses.asdict(score)})
                report(len(rows))
    return rows


def _encoder(settings: GoalSettings) -> Encoder | None:
    return built_in(settings.goal_encoder) if settings.goal_encoder else None


def _overall(scores: list[QueryScore]) -> Row:
    """Means over queries, so that one busy query does not speak for all."""
    goals = sum(score.goals for score in scores)
    return {
        "queries": len(scores),
        **_of_splits(scores),
        "by_basis": {basis: _of_splits([s for s in scores if s.basis == basis]) for basis in get_args(Basis)},
        "misnamed": sum(score.misnamed for score in scores) / max(goals, 1),
        **{name: mean(getattr(score.grouped, name) for score in scores) for name in ("cap", "vap", "risk")},
        "one_goal_cap": mean(score.one_goal.cap for score in scores),
    }


def _of_splits(scores: list[QueryScore]) -> Row:
    split = [score for score in scores if score.goals > 1]
    return {
        "split": len(split),
        "better": sum(score.gain > 0 for score in split),
        "gain": mean(score.gain for score in split) if split else None,
        "agreement": mean(score.agreement for score in split) if split else None,
    }


def _print_known_answers(rows: list[Row]) -> None:
    out.print(table(rows))
    out.print("\nMerged queries should come apart, with an ARI near 1. Redrawn clicks should give no split by clicks.")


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
                "basis": one["basis"],
                "gain": f"{one['gain']:+.3f} ± {one['gain_error']:.3f}" if one["goals"] > 1 else None,
                "agreement": one["agreement"],
                "cap": one["grouped"]["cap"],
                "one goal cap": one["one_goal"]["cap"],
            }
            for one in rows[0]["by_query"][:30]
        ]
        out.print(table(by_query), "")
    apart = [{"method": row["method"], "basis": b, **split} for row in rows for b, split in row["by_basis"].items()]
    out.print(table(apart), "")
    overall = ("method", "queries", "misnamed", "cap", "vap", "risk", "one_goal_cap")
    out.print(table([{name: row[name] for name in overall} for row in rows]))
    out.print(
        "\nGoals are learned on each query's earlier half. Gain is log-likelihood a later session, over one goal's."
    )


@click.command(cls=Sectioned)
@click.argument("files", nargs=-1, required=True, metavar="LOG...")
@click.option("--export", "folder", type=FOLDER, help="Write features and judgments here, for other ranking tools.")
@click.option(
    "--app", "apps", multiple=True, default=["default"], help="Whose trained encoders to take from the state."
)
@click.option("--details", is_flag=True, help="Print every measure, and not only mean average precision (MAP).")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@state_options
@settings_options(PipelineSettings)
def rerank(files: tuple[str, ...], folder: Path | None, apps: tuple[str, ...], as_json: bool, **values: Any) -> None:
    """Compare re-ranking with the engine's order, strictly in time order.

    It learns from the log alone. --data or --redis only supplies trained encoders, and is not changed.
    """
    settings = build(PipelineSettings, values)
    trainable = [name for name in settings.ranking.encoder if name in ARCHITECTURES]
    trained = []
    if trainable:
        with open_state(values, optional=True) as (store, _):
            trained = [write for app in apps for name in trainable for write in copies(store, "encoder", app, name)]
    with open_log(files, settings) as log, progress("Replaying", len(log)) as report:
        recording = record_reranking(log, settings, trained, report)
    print_rejects(recording.report)
    if not any(click.satisfied for closed in recording.impressions for click in closed.clicks):
        raise GoalstreamError("the log has no satisfied click to judge an order by: `goalstream check` says why")
    if cause := recording.report.why_nothing_learned:
        raise GoalstreamError(f"nothing could be learned from the log in time to rank any of it: {cause}")
    features = feature_table(settings.ranking.encoder)
    judged = {impression_key(closed) for closed in recording.impressions if closed.clicks}
    steps = [step for step in recording.steps if isinstance(step, Lesson) or impression_key(step.closed) in judged]
    used = {group_of(name, features) for name in {name for step in steps for name in step.columns}}
    known = dict.fromkeys(feature.group for feature in (*features.values(), FIELD_FEATURE))
    groups = [group for group in known if group != "position"]
    results: dict[str, dict[str, Comparison]] = {}
    baseline = Baseline(recording.impressions)
    compared: dict[frozenset[str], dict[str, Comparison]] = {}
    with progress("Evaluating", len(groups) + 1) as report:
        for name, seen in {"all": groups, **{group: [group] for group in groups}}.items():
            # Groups that the log has no feature of all give the same orders.
            if (present := frozenset(used.intersection(seen))) not in compared:
                orders = served_orders(steps, features, present, settings.ranking.max_move)
                compared[present] = baseline.compare(orders)
            results[name] = compared[present]
            report(len(results))
    if folder:
        export_recording(recording, features, folder)
    overall = results["all"]["map"]
    if as_json:
        figures = {name: {m: dataclasses.asdict(c) for m, c in row.items()} for name, row in results.items()}
        click.echo(json.dumps({"verdict": verdict(overall.low, overall.high), "features": figures}))
    else:
        _print_rerank(results, values["details"])


def _print_rerank(results: dict[str, dict[str, Comparison]], details: bool) -> None:
    def change(one: Comparison) -> str:
        return f"{one.gain:+.3f} [{one.low:+.3f}, {one.high:+.3f}]"

    for measure in results["all"] if details else ["map"]:
        out.print(f"{measure.replace('_', ' ')}: the engine has {results['all'][measure].engine:.3f}", style="bold")
        rows = [{"features": name, "change, with its 95% interval": change(results[name][measure])} for name in results]
        out.print(table(rows), "")
    if details:
        out.print("The last three measures are estimates, and lower is better.")
    overall = results["all"]["map"]
    out.print("Logged clicks favour the order that was shown, so this understates any gain. A holdout does not.")
    if overall.low == overall.high == 0:
        out.print("What was learned never beat the engine's order, so the guard kept that order throughout.")
    out.print(f"Over {overall.count:,} pages with a satisfied click, MAP shows {verdict(overall.low, overall.high)}.")


@click.command(cls=Sectioned)
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("--users", type=click.Choice(list(AUDIENCES)), multiple=True, help="Simulated users [skimmer].")
@click.option("--busy", is_flag=True, help="A search a second for each query, and not one in ten minutes.")
@click.option("--seed", type=int, default=1, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@settings_options(PipelineSettings)
def drift(files: tuple[str, ...], users: tuple[str, ...], busy: bool, seed: int, as_json: bool, **values: Any) -> None:
    """Score drift alerts on labelled lists, with simulated users who change their minds or do not.

    With no FILE, it uses the demo's lists.
    """
    listed = [labelled for file in files for labelled in read_labelled_queries(file, _DRIFT_DEPTH)] or DEMO_QUERIES
    if not (queries := list({labelled.query: labelled for labelled in listed if two_goals(labelled)}.values())):
        raise GoalstreamError(f"no query has two subtopics with two results each in its top {_DRIFT_DEPTH}")
    schedule = SCHEDULES["busy" if busy else "quiet"]
    settings = build(PipelineSettings, values)
    rows: list[dict[str, object]] = []
    with progress("Evaluating", len(users) or 1) as report:
        for name in users or ("skimmer",):
            rows.append({"users": name, **measure_drift(queries, schedule, AUDIENCES[name], settings, seed)})
            report(len(rows))
    if as_json:
        click.echo(json.dumps(rows))
    else:
        figures = [
            {"": name.replace("_", " "), **{str(row["users"]): row[name] for row in rows}} for name in list(rows[0])[1:]
        ]
        out.print(table(figures), "\nClicks are simulated. Delays are in searches of the query.")


evaluate = click.Group("evaluate", [goals, rerank, drift], help="Measure goalstream on your own data.")
