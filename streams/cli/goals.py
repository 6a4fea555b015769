"""Goals, laid out for a terminal."""

from collections.abc import Iterable
from typing import Any

import click
import msgspec
from rich.table import Table
from rich.text import Text

from models.goals.view import GoalView
from models.keys import normal_query, printable
from models.records import GoalUpdate
from streams.cli.console import out, print_json
from streams.cli.stores import app_option, open_state, state_options
from streams.serving.insights import busiest_queries, one_query


@click.command()
@click.argument("words", nargs=-1, metavar="[QUERY]")
@app_option
@click.option("--limit", type=click.IntRange(min=1), default=20, show_default=True, help="How many queries to list.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON lines, as on the goal-updates topic.")
@state_options
def goals(words: tuple[str, ...], app: str, limit: int, as_json: bool, **values: Any) -> None:
    """Show the busiest queries' goals, or one query's in full."""
    with open_state(values) as (store, topology):
        if words:
            view, known = one_query(store, topology, app, normal_query(printable(" ".join(words))))
        views = [view] if words else busiest_queries(store, topology, app, limit)
    if as_json:
        for one in views:
            print_json(msgspec.json.encode(one.update()))
    elif words:
        _print_in_full(view, {name: result.title for name, result in known.items()})
    elif views:
        out.print(goals_table(view.update() for view in views))
    else:
        out.print(f"No query of the app {app!r} has enough feedback sessions for goals yet.")


def _print_in_full(view: GoalView, titles: dict[str, str]) -> None:
    too_few = "" if view.goals else ", which is too little data for goals"
    out.print(printable(f'"{view.query}" has {view.sessions:,} feedback sessions{too_few}.'))
    if view.basis == "clicked_text":
        out.print("Its goals group the clicked results by their text. Clicks have not proven the boundaries.")
    for goal in view.goals:
        out.print(f"\n{goal.share:>4.0%}  {printable(goal.label)}  ({goal.id})", style="bold cyan")
        if goal.keywords:
            out.print(f"      {printable(', '.join(goal.keywords))}", style="dim")
        for result in goal.results:
            out.print(f"      {printable(titles.get(result) or result)}", no_wrap=True, overflow="ellipsis")


def goals_table(queries: Iterable[GoalUpdate]) -> Table:
    table = Table("Query", "Share", "", "Goal", box=None, header_style="dim", padding=(0, 0, 0, 2))
    table.columns[1].justify = "right"
    for update in queries:
        for number, goal in enumerate(update.goals):
            bar = Text("█" * max(1, round(goal.share * 16)), "cyan")
            name = Text("" if number else printable(update.query))
            table.add_row(name, f"{goal.share:.0%}", bar, Text(printable(goal.label)))
    return table
