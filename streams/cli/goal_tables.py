"""Goals, laid out for a terminal."""

from collections.abc import Iterable

from rich.table import Table
from rich.text import Text

from models.records import GoalUpdate
from streams.cli.console import printable


def goals_table(queries: Iterable[GoalUpdate]) -> Table:
    table = Table("Query", "Share", "", "Goal", box=None, header_style="dim", padding=(0, 0, 0, 2))
    table.columns[1].justify = "right"
    for update in queries:
        for number, goal in enumerate(update.goals):
            bar = Text("█" * max(1, round(goal.share * 16)), "cyan")
            name = Text("" if number else printable(update.query))
            table.add_row(name, f"{goal.share:.0%}", bar, Text(printable(goal.label)))
    return table
