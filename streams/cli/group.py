import asyncio
from typing import Any

import click
import msgspec
from rich.text import Text
from rich.tree import Tree

from models.grouping.sorting import INNER_ORDERS, ORDERS
from models.keys import normal_query, printable
from models.text.terms import plain
from streams.cli.console import out, print_json
from streams.cli.options import build, settings_options
from streams.cli.stores import app_option, open_state, service_on, state_options
from streams.errors import BadRecordError, GoalstreamError
from streams.formats import native
from streams.formats.files import read_records
from streams.serving.group import Group, GroupReply
from streams.serving.insights import known_results
from streams.serving.requests import GroupRequest
from streams.settings import PipelineSettings

_BASIS = {
    "clicked_text": "by the text of what its users click",
    "clicks": "by the goals learned from its clicks",
    "text": "by text alone: it has too few clicks",
    "categories": "by category",
    "none": "by nothing: it has too few clicks, and no results with similar text",
}


@click.command()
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
