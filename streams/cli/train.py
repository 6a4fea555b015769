"""`goalstream train`: trains categories and encoders, and stores them for running servers to load."""

from typing import Any

import click

from models.events import Text
from models.grouping.categories.classifier import LabelledDocument
from models.grouping.categories.training import MAX_CATEGORIES, cross_validate
from models.grouping.categories.training import train as train_facet
from models.keys import fingerprint, printable
from models.measures.goals import ImpressionWithText
from models.ranking.encoders.base import EncoderInput
from models.ranking.encoders.towers import ARCHITECTURES, TowerEncoder, stored, untrained
from streams.cli.console import open_log, out, print_rejects, progress, table
from streams.cli.options import Sectioned, build, settings_options
from streams.cli.stores import app_option, open_state, state_options
from streams.errors import GoalstreamError
from streams.formats.labelled import read_labelled_documents
from streams.offline.evaluation import clicked_impressions
from streams.settings import PipelineSettings
from streams.state.trained import save_model

_MIN_PAIRS = 20
_HELD_OUT_ONE_IN = 5
_MAX_HELD_OUT = 2000


@click.command(cls=Sectioned)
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
    labelled = read_labelled_documents(file, facets)
    for name, documents in labelled.items():
        _check(name, documents, folds or 1)
    if values["data"] or values["redis"] or not folds:
        with open_state(values, create=True) as (store, _), progress("Training", len(labelled)) as report:
            for done, (name, documents) in enumerate(labelled.items(), 1):
                version = save_model(store, "facet", app, name, train_facet(documents))
                out.print(printable(f"Saved the facet {name!r}, from {len(documents):,} labels, as version {version}"))
                report(done)
    if folds:
        out.print(table([row for name, documents in labelled.items() for row in _measured(name, documents, folds)]))


def _check(name: str, documents: list[LabelledDocument], folds: int) -> None:
    count = len({document.path[:level] for document in documents for level in range(1, len(document.path) + 1)})
    if not 2 <= len({document.path for document in documents}) <= count <= MAX_CATEGORIES:
        raise GoalstreamError(
            f"the facet {name!r} needs from 2 to {MAX_CATEGORIES:,} categories; choose others with --facet"
        )
    if len({document[:3] for document in documents}) < folds:
        raise GoalstreamError(f"the facet {name!r} has fewer pages than --folds")


def _measured(name: str, documents: list[LabelledDocument], folds: int) -> list[dict[str, object]]:
    with progress("Measuring", folds) as report:
        accuracies = cross_validate(documents, folds, report)
    return [
        {
            "facet": name,
            "level": level,
            "categories": len({document.path[:level] for document in documents if len(document.path) >= level}),
            "accuracy": accuracy,
        }
        for level, accuracy in enumerate(accuracies, 1)
    ]


@click.command(cls=Sectioned)
@click.argument("files", nargs=-1, required=True, metavar="LOG...")
@click.option(
    "--model", "models", type=click.Choice(ARCHITECTURES), multiple=True, help="Which to train. Default: both."
)
@click.option(
    "--steps", type=click.IntRange(min=1), help="Batches of 64 pairs. Default: ten passes, from 100 to 5,000."
)
@app_option
@state_options
@settings_options(PipelineSettings)
def encoder(files: tuple[str, ...], models: tuple[str, ...], steps: int | None, app: str, **values: Any) -> None:
    """Train DSSM and CDSSM on a log's queries and satisfied clicks.

    A fifth of the queries are held out, to compare the result with untrained letter trigrams.
    """
    try:
        from models.ranking.encoders.training import TrainingPair, reciprocal_rank, train
    except ImportError:
        raise GoalstreamError('training an encoder needs an extra: pip install ".[train]" in the clone') from None
    settings = build(PipelineSettings, values)
    rows = []
    with open_state(values, create=True) as (store, _):
        with open_log(files, settings) as log, progress("Replaying", len(log)) as report:
            impressions, replayed = clicked_impressions(log, settings, report)
        print_rejects(replayed)
        pairs = [TrainingPair(*pair) for pair in _satisfied_clicks(impressions, app)]
        training = [pair for pair in pairs if fingerprint(pair.query) % _HELD_OUT_ONE_IN]
        held_out = [pair for pair in pairs if not fingerprint(pair.query) % _HELD_OUT_ONE_IN][:_MAX_HELD_OUT]
        if len(training) < _MIN_PAIRS:
            raise GoalstreamError(
                f"the app {app!r} has {len(pairs)} different pairs of a query and a title or URL: too few"
            )
        steps = steps or min(max(10 * len(training) // 64, 100), 5000)
        for name in models or ARCHITECTURES:
            with progress(f"Training {name}", 2 * steps) as report:
                towers = train(name, training, steps, report)
            version = save_model(store, "encoder", app, name, stored(name, towers))
            before, after = (
                reciprocal_rank(TowerEncoder(name, t), held_out) if held_out else None
                for t in (untrained(name), towers)
            )
            rows.append(
                {
                    "model": name,
                    "version": version,
                    "pairs": len(training),
                    "held out": len(held_out),
                    "untrained mrr": before,
                    "trained mrr": after,
                }
            )
    out.print(table(rows))


def _satisfied_clicks(impressions: list[ImpressionWithText], app: str) -> list[tuple[str, EncoderInput]]:
    """Each distinct pair of a query and a result that satisfied it, if the result has words to learn from."""
    pairs = []
    for closed, texts in impressions:
        for clicked in closed.clicks:
            if clicked.satisfied and closed.app == app:
                text = texts.get(clicked.position, Text())
                result = EncoderInput.of(closed.impression.results[clicked.position], text.title, text.snippet)
                if result.title or result.url_words:
                    pairs.append((closed.impression.query, result))
    return list(dict.fromkeys(pairs))


train = click.Group("train", [categories, encoder], help="Train a model, for running servers to pick up.")
