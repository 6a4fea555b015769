import json
from typing import Any

import click

from models.simulation.changes import SCHEDULES, two_goals
from models.simulation.corpus import TOPICS
from models.simulation.users import AUDIENCES
from streams.cli.console import out, progress, table
from streams.cli.options import build, settings_options
from streams.errors import GoalstreamError
from streams.formats.labelled import read_topics
from streams.offline.drift import measure_drift
from streams.settings import PipelineSettings

_DEPTH = 10


@click.command()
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
    listed = [topic for file in files for topic in read_topics(file, _DEPTH)] or TOPICS
    if not (topics := list({topic.query: topic for topic in listed if two_goals(topic)}.values())):
        raise GoalstreamError(f"no query has two subtopics with two results each in its top {_DEPTH}")
    schedule, settings = SCHEDULES["busy" if busy else "quiet"], build(PipelineSettings, values)
    rows: list[dict[str, object]] = []
    with progress("Evaluating", len(users) or 1) as report:
        for name in users or ("skimmer",):
            rows.append({"users": name, **measure_drift(topics, schedule, AUDIENCES[name], settings, seed)})
            report(len(rows))
    if as_json:
        click.echo(json.dumps(rows))
    else:
        figures = [
            {"": name.replace("_", " "), **{str(row["users"]): row[name] for row in rows}} for name in list(rows[0])[1:]
        ]
        out.print(table(figures), "\nClicks are simulated. Delays are in searches of the query.")
