"""`goalstream goals` and `group`, which show what has been learned of queries."""

import asyncio
from collections.abc import Iterable
from typing import Any

import click
import msgspec
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from models.goals.view import GoalView
from models.grouping.sorting import INNER_ORDERS, ORDERS
from models.keys import normal_query, printable
from models.records import GoalUpdate
from models.text.terms import plain
from streams.cli.console import out, print_json, table
from streams.cli.options import Sectioned, build, settings_options
from streams.cli.stores import app_option, open_state, state_options
from streams.embedded import service_on
from streams.errors import BadRecordError, GoalstreamError
from streams.formats import native
from streams.formats.files import read_records
from streams.serving.group import Group, GroupReply
from streams.serving.insights import Insights, busiest_queries, known_results, one_query
from streams.serving.requests import GroupRequest
from streams.settings import PipelineSettings


@click.command(cls=Sectioned)
@app_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, as /v1/failing does.")
@state_options
def failing(app: str, as_json: bool, **values: Any) -> None:
    """Show where search loses people, worst first."""
    with open_state(values) as (store, topology):
        reply = asyncio.run(Insights(service_on(store, topology, PipelineSettings())).failing(app))
    if as_json:
        print_json(msgspec.json.encode(reply))
    elif reply.queries:
        rows = [msgspec.structs.asdict(one) | {"goal": one.goal and one.goal.label} for one in reply.queries]
        out.print(table(rows))
        out.print("\nLost: the recent searches that would have ended well, had the query done as others do.")
    else:
        out.print(f"No query of the app {app!r} is known to be failing. Rare queries are left out.")


@click.command(cls=Sectioned)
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


_BASIS = {
    "clicked_text": "by the text of what its users click",
    "clicks": "by the goals learned from its clicks",
    "text": "by text alone: it has too few clicks",
    "categories": "by category",
    "none": "by nothing: it has too few clicks, and no results with similar text",
}


@click.command(cls=Sectioned)
@click.argument("query")
@click.argument("file", required=False)
@click.option("--order", type=click.Choice(ORDERS), help="The order of groups.  [default: session]")
@click.option("--within", type=click.Choice(INNER_ORDERS), help="The order inside a group.  [default: engine]")
@click.option("--tree", is_flag=True, help="Show sub-goals, or subcategories.")
@click.option("--facet", help="Group by this trained facet, not by goal.")
@click.option("--session", help="The session that the list is for.")
@click.option("--seed", type=click.IntRange(0, 10**9), help="For the random order.")
@app_option
@click.option("--json", "as_json", is_flag=True, help="Print the reply of /v1/group.")
@state_options
@settings_options(PipelineSettings)
def group(query: str, file: str | None, as_json: bool, **values: Any) -> None:
    """Group a result list, as /v1/group does.

    FILE holds the results, as a JSON array or JSON lines. Without it, the results that the query is known to have
    shown are grouped. With FILE and no state, they are grouped by their text.
    """
    query = printable(query)
    with open_state(values, optional=bool(file)) as (store, topology):
        results = _read(file) if file else known_results(store, topology, values["app"], normal_query(query))
        if not (file or results):
            raise GoalstreamError(f"no results are known for {query!r}: give a FILE of them")
        choices = {name: values[name] for name in ("app", "session", "order", "within", "tree", "facet", "seed")}
        service = service_on(store, topology, build(PipelineSettings, values))
        reply = asyncio.run(service.group(GroupRequest(query, results, **choices)))
    if as_json:
        print_json(msgspec.json.encode(reply))
    else:
        _print(
            query, reply, {(name := native.sent_id(result)): native.text_of(result.title) or name for result in results}
        )


def _read(file: str) -> list[native.ResultIn]:
    results = []
    decoder = msgspec.json.Decoder(native.ResultIn, strict=False)
    for line, raw in read_records(file):
        try:
            results.append(native.decode(decoder, raw))
            native.result_id(results[-1], len(results) - 1)
        except BadRecordError as error:
            raise GoalstreamError(f"{file} line {line}: {error}") from None
        if len(results) > native.MAX_RESULTS:
            raise GoalstreamError(f"{file} has over {native.MAX_RESULTS:,} results")
    return results


def _print(query: str, reply: GroupReply, titles: dict[str, str]) -> None:
    def add(parent: Tree, one: Group) -> None:
        share = "" if one.share is None else f" ({one.share:.0%})"
        branch = parent.add(Text(printable(one.label) + share, "bold cyan"))
        for child in one.children:
            add(branch, child)
        for name in one.results:
            if not any(name in child.results for child in one.children):
                branch.add(Text(printable(plain(titles[str(name)])), no_wrap=True, overflow="ellipsis"))

    tree = Tree(Text(f'"{query}", grouped {_BASIS[reply.basis]}'), guide_style="dim")
    for one in [*reply.groups, *([Group("", "Other", reply.other)] if reply.other else [])]:
        add(tree, one)
    out.print(tree)
