"""The commands that change a running deployment: switches, erasure, corrections and backups."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Final

import click

from models.keys import printable
from models.ranking.settings import MODES
from streams.cli.console import out, table
from streams.cli.options import Sectioned, build, settings_options
from streams.cli.stores import app_option, deployment_options, open_deployment, open_state, state_options
from streams.control import backup
from streams.control.operator import CommandReply, Operator, server_modes, set_switch, stored_switch
from streams.embedded import service_on
from streams.formats.native import DEFAULT_APP
from streams.serving.insights import Insights
from streams.settings import PipelineSettings
from streams.stages.signals import NO_SWITCH
from streams.state.commands import EVERY_APP, Subject
from streams.state.schema import switch_address

_SERVING: Final = {
    "cautious": "its cautious start, until what it has learned proves better than the engine's order",
    "learned": "what it has learned",
    "engine": "the engine's order, because what it has learned is doing worse",
}

every_app_option = click.option("--app", help="Only this app. Default: every app.")


@click.command(cls=Sectioned)
@click.argument("switch", type=click.Choice([*MODES, NO_SWITCH]), required=False)
@every_app_option
@click.option("--details", is_flag=True, help="Also print the learned weights, and its own estimate of its gain.")
@click.option("--json", "as_json", is_flag=True, help="Print the reply of /v1/ranker, with each app's mode.")
@state_options
@settings_options(PipelineSettings)
def ranker(switch: str | None, app: str | None, details: bool, as_json: bool, **values: Any) -> None:
    """Show how re-ranking is doing, or switch it at once.

    The switch overrides --rerank in every running server, until it is set to default.
    """
    settings = build(PipelineSettings, values)
    with open_state(values) as (store, topology):
        if switch:
            set_switch(store, app or EVERY_APP, switch)
        service = service_on(store, topology, settings)
        apps = [app] if app else sorted(asyncio.run(Insights(service).health()).apps) or [DEFAULT_APP]
        running = server_modes(store)

        def report_on(name: str) -> dict[str, Any]:
            mode = stored_switch(store, switch_address(name).key)
            modes = [mode] if mode != NO_SWITCH else running or [settings.ranking.rerank]
            return asyncio.run(service.ranker(name)) | {"mode": " or ".join(modes), "is_switched": mode != NO_SWITCH}

        reports = {name: report_on(name) for name in apps}
        if as_json:
            modes = {name: report["mode"] for name, report in reports.items()}
            click.echo(json.dumps(report_on(app or DEFAULT_APP) | {"apps": modes, "server_modes": running}))
            return
    if switch:
        out.print(f"Switched to {switch}. {_reached(apps, every_app=not app)}", soft_wrap=True)
    for name, report in reports.items():
        _print_mode(name, report, running)
    if len(reports) == 1:
        _print_learning(reports[apps[0]], details)
    else:
        out.print("Give --app to see what one of them has learned.")


def _print_mode(app: str, report: dict[str, Any], running: list[str]) -> None:
    if report["is_switched"]:
        cause = "by the switch"
    elif running:
        cause = "by the servers' --rerank" + ", which differ" * (len(running) > 1)
    else:
        cause = "unless a server's --rerank says otherwise: none is running"
    learned = f"It has learned from {report['examples']:,} pages."
    out.print(printable(f"Re-ranking is {report['mode']} in the app {app}, {cause}. {learned}"), soft_wrap=True)


def _print_learning(report: dict[str, Any], details: bool) -> None:
    out.print(f"When on, it serves {_SERVING[report['serving']]}.")
    if report["holdout_warning"]:
        out.print(report["holdout_warning"], style="yellow", soft_wrap=True)
    gains = {name: gain for name, gain in report.items() if name.endswith("gain_over_holdout") and gain}
    for name, gain in gains.items():
        figures = "{mean:+.3f} [{low:+.3f}, {high:+.3f}], {verdict}".format(**gain)
        out.print(f"{name.replace('_', ' ').capitalize()}: {figures}")
    if not gains:
        out.print("No gain is measured yet: that takes --holdout, and about 20 people's closed sessions in each arm.")
    if report["arms"]:
        out.print("", table([{"arm": name, **figures} for name, figures in report["arms"].items()]))
    if details:
        out.print("", "Its own estimate of its recent gain: {mean:+.3f}".format(**report["recent_gain"]))
        out.print("", table([{"feature": name, "learned weight": value} for name, value in report["weights"].items()]))


@click.command(cls=Sectioned)
@click.option("--user", help="Erase this user's sessions.")
@click.option("--session", help="Erase this session.")
@click.option("--query", help="Erase all that is known of this query.")
@every_app_option
@deployment_options
def forget(user: str | None, session: str | None, query: str | None, app: str | None, **values: Any) -> None:
    """Erase a user, a session or a query. Reading its events again does not bring it back."""
    given: dict[Subject, str | None] = {"user": user, "session": session, "query": query}
    named = [(subject, name) for subject, name in given.items() if name is not None]
    if len(named) != 1:
        raise click.UsageError("Give one of --user, --session and --query.")
    _give(values, lambda operator: operator.forget([app] if app else [], *named[0]))


@click.command(cls=Sectioned)
@every_app_option
@deployment_options
def freeze(app: str | None, **values: Any) -> None:
    """Stop learning goals and weights. Sessions, signals and serving go on."""
    _give(values, lambda operator: operator.freeze([app] if app else [], True))


@click.command(cls=Sectioned)
@every_app_option
@deployment_options
def thaw(app: str | None, **values: Any) -> None:
    """Learn again, after `freeze`."""
    _give(values, lambda operator: operator.freeze([app] if app else [], False))


@click.command(cls=Sectioned)
@click.argument("query")
@app_option
@deployment_options
def reset(query: str, app: str, **values: Any) -> None:
    """Drop a query's goals, click rates and history, to be learned afresh."""
    _give(values, lambda operator: operator.reset(app, query))


@click.command(cls=Sectioned)
@click.argument("query")
@click.argument("goal_id")
@click.option("--label", help="Its new name; an empty one gives it its own back.")
@click.option("--hide/--show", "hidden", default=None, help="A hidden goal is neither published nor used.")
@app_option
@deployment_options
def goal(query: str, goal_id: str, label: str | None, hidden: bool | None, app: str, **values: Any) -> None:
    """Rename or hide a goal. `goalstream goals QUERY` shows the ids."""
    if label is None and hidden is None:
        raise click.UsageError("Give --label, --hide or --show.")
    _give(values, lambda operator: operator.edit_goal(app, query, goal_id, label, hidden))


@click.command(cls=Sectioned)
@click.argument("query")
@click.argument("goal_id")
@click.option("--into", help="The id of the goal that takes its results and its share.")
@click.option("--undo", is_flag=True, help="Separate the goals that were merged into this one.")
@app_option
@deployment_options
def merge(query: str, goal_id: str, into: str | None, undo: bool, app: str, **values: Any) -> None:
    """Merge a goal into another. `goalstream goals QUERY` shows the ids."""
    if (into is not None) == undo:
        raise click.UsageError("Give either --into or --undo.")
    _give(values, lambda operator: operator.merge_goals(app, query, goal_id, into))


@click.command(cls=Sectioned)
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@every_app_option
@deployment_options
def export(file: Path, app: str | None, **values: Any) -> None:
    """Back up what has been learned. That is goals, rankers, trained models, the catalogue, and the switches."""
    with open_state(values) as (store, topology):
        counts = backup.export(store, topology, file, app, build(PipelineSettings, values))
    out.print(f"Exported {_listed(counts)}.")


@click.command("import", cls=Sectioned)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--merge", is_flag=True, help="Keep the queries that the export lacks.")
@deployment_options
def import_(file: Path, merge: bool, **values: Any) -> None:
    """Replace what has been learned of an export's apps. Events that it has learned from are then skipped."""

    async def run() -> CommandReply:
        async with open_deployment(values, create=True) as (store, topology, operator):
            staging = backup.Staging(store, topology, file, merge, build(PipelineSettings, values))
            out.print(f"Importing {_listed(staging.counts)}.")
            reply = await operator.give(*staging.commands)
            if reply.applied:
                staging.clear()
            return reply

    _print_reply(asyncio.run(run()))


def _give(values: dict[str, Any], command: Callable[[Operator], Awaitable[CommandReply]]) -> None:
    async def give() -> CommandReply:
        async with open_deployment(values) as deployment:
            return await command(deployment.operator)

    _print_reply(asyncio.run(give()))


def _print_reply(reply: CommandReply) -> None:
    out.print(
        "Done." if reply.applied else f"Recorded, but not yet applied everywhere: {reply.pending}.", soft_wrap=True
    )
    if reply.apps is not None:
        out.print(_reached(reply.apps, reply.every_app), soft_wrap=True)


def _reached(apps: list[str], every_app: bool) -> str:
    names = printable(", ".join(apps))
    return (
        f"It applies to every app: {names or 'there is none yet'}." if every_app else f"It applies to the app {names}."
    )


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in sorted(counts.items()))
