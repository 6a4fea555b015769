from typing import Any

import click

from models.encoders.base import Readable
from models.encoders.towers import ARCHITECTURES, TowerEncoder, stored, untrained
from models.events import Text
from models.keys import fingerprint
from streams.cli.console import open_log, out, print_rejects, progress, table
from streams.cli.options import build, settings_options
from streams.cli.stores import app_option, open_state, state_options
from streams.errors import GoalstreamError
from streams.offline.pages import clicked_pages
from streams.settings import PipelineSettings
from streams.stores.trained import save_model
from streams.wall import wall_ms

_MIN_PAIRS = 20
_HELD_OUT_ONE_IN = 5
_MAX_HELD_OUT = 2000


@click.command()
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
        from models.encoders.training import Pair, reciprocal_rank, train
    except ImportError:
        raise GoalstreamError('training an encoder needs an extra: pip install ".[train]" in the clone') from None
    settings, rows = build(PipelineSettings, values), []
    with open_state(values, create=True) as (store, _):
        with open_log(files, settings) as log, progress("Replaying", len(log)) as report:
            pages, replayed = clicked_pages(log, settings, report)
        print_rejects(replayed)
        clicks = [
            (p.page.impression, c.position, p.texts.get(c.position, Text()))
            for p in pages
            for c in p.page.clicks
            if c.satisfied and p.page.app == app
        ]
        pairs = [
            Pair(shown.query, Readable.of(shown.results[n], text.title, text.snippet)) for shown, n, text in clicks
        ]
        pairs = [pair for pair in dict.fromkeys(pairs) if pair.result.title or pair.result.url_words]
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
            version = save_model(store, "encoder", app, name, stored(name, towers), wall_ms())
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
