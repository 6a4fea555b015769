"""The commands that give an order."""

from typing import Any

import click

from streams.cli.deployment import deployment_options, give_order
from streams.cli.stores import app_option
from streams.stages.orders import Subject


@click.command()
@click.option("--user", help="Erase this user's sessions.")
@click.option("--session", help="Erase this session.")
@click.option("--query", help="Erase all that is known of this query.")
@app_option
@deployment_options
def forget(user: str | None, session: str | None, query: str | None, app: str, **values: Any) -> None:
    """Erase a user, a session or a query, so that reading its events again does not bring it back."""
    given: dict[Subject, str | None] = {"user": user, "session": session, "query": query}
    named = [(subject, name) for subject, name in given.items() if name is not None]
    if len(named) != 1:
        raise click.UsageError("Give one of --user, --session and --query.")
    give_order(values, lambda operator: operator.forget(app, *named[0]))


@click.command()
@app_option
@deployment_options
def freeze(app: str, **values: Any) -> None:
    """Stop learning goals and weights. Sessions, signals and serving go on."""
    give_order(values, lambda operator: operator.freeze(app, True))


@click.command()
@app_option
@deployment_options
def thaw(app: str, **values: Any) -> None:
    """Learn again, after `freeze`."""
    give_order(values, lambda operator: operator.freeze(app, False))


@click.command()
@click.argument("query")
@app_option
@deployment_options
def reset(query: str, app: str, **values: Any) -> None:
    """Drop a query's goals, click rates and history, to be learned afresh."""
    give_order(values, lambda operator: operator.reset(app, query))


@click.command()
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
    give_order(values, lambda operator: operator.edit_goal(app, query, goal_id, label, hidden))
