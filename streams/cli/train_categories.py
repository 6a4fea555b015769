from typing import Any

import click

from models.categories.model import LabelledPage
from models.categories.training import MAX_CATEGORIES, cross_validate
from models.categories.training import train as train_facet
from streams.cli.console import out, printable, progress, table
from streams.cli.stores import app_option, open_state, state_options
from streams.errors import GoalstreamError
from streams.formats.pages import read_labelled_pages
from streams.stores.trained import save_model
from streams.wall import wall_ms


@click.command()
@click.argument("file")
@click.option("--facet", "facets", multiple=True, help="A column of categories. Default: all but the text columns.")
@app_option
@click.option("--folds", type=click.IntRange(min=2), help="Also measure accuracy by cross-validation.")
@state_options
def categories(file: str, facets: tuple[str, ...], app: str, folds: int | None, **values: Any) -> None:
    """Learn to classify results, from pages labelled with categories.

    FILE is CSV or JSON lines with title, snippet and url, and a column for each facet, such as "Science > Astronomy".
    With --folds, and neither --data nor --redis, it only measures.
    """
    labelled = read_labelled_pages(file, facets)
    for name, pages in labelled.items():
        _check(name, pages, folds or 1)
    if values["data"] or values["redis"] or not folds:
        with open_state(values, create=True) as (store, _), progress("Training", len(labelled)) as report:
            for done, (name, pages) in enumerate(labelled.items(), 1):
                version = save_model(store, "facet", app, name, train_facet(pages), wall_ms())
                out.print(printable(f"Saved the facet {name!r}, from {len(pages):,} labels, as version {version}"))
                report(done)
    if folds:
        out.print(table([row for name, pages in labelled.items() for row in _measured(name, pages, folds)]))


def _check(name: str, pages: list[LabelledPage], folds: int) -> None:
    count = len({page.path[:level] for page in pages for level in range(1, len(page.path) + 1)})
    if not 2 <= len({page.path for page in pages}) <= count <= MAX_CATEGORIES:
        raise GoalstreamError(
            f"the facet {name!r} needs from 2 to {MAX_CATEGORIES:,} categories; choose others with --facet"
        )
    if len({page[:3] for page in pages}) < folds:
        raise GoalstreamError(f"the facet {name!r} has fewer pages than --folds")


def _measured(name: str, pages: list[LabelledPage], folds: int) -> list[dict[str, object]]:
    with progress("Measuring", folds) as report:
        accuracies = cross_validate(pages, folds, report)
    return [
        {
            "facet": name,
            "level": level,
            "categories": len({page.path[:level] for page in pages if len(page.path) >= level}),
            "accuracy": accuracy,
        }
        for level, accuracy in enumerate(accuracies, 1)
    ]
