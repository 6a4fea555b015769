import asyncio
import json
from typing import Any

import click

from models.options import DAY
from models.ranking.settings import MODES
from streams.cli.console import out, table
from streams.cli.options import build, settings_options
from streams.cli.stores import app_option, open_state, service_on, state_options
from streams.settings import PipelineSettings
from streams.stages.topology import switch_address
from streams.stores.base import Write
from streams.wall import wall_ms

_SERVING = {
    "cautious": "its cautious start, until what it has learned proves better than the engine's order",
    "learned": "what it has learned",
    "engine": "the engine's order, because what it has learned is doing worse",
}


@click.command()
@click.argument("switch", type=click.Choice([*MODES, "default"]), required=False)
@app_option
@click.option("--json", "as_json", is_flag=True, help="Print the reply of /v1/ranker.")
@state_options
@settings_options(PipelineSettings)
def ranker(switch: str | None, app: str, as_json: bool, **values: Any) -> None:
    """Show how re-ranking is doing, or switch it at once.

    The switch overrides --rerank in every running server, until it is set to default.
    """
    with open_state(values) as (store, topology):
        if switch:
            store.put(Write(switch_address(app).key, switch.removeprefix("default").encode(), wall_ms(), 3650 * DAY))
        report: Any = asyncio.run(service_on(store, topology, build(PipelineSettings, values)).ranker(app))
    if as_json:
        click.echo(json.dumps(report))
        return
    out.print(f"Re-ranking is {report['mode']}, and has learned from {report['examples']:,} pages.")
    out.print(f"When on, it serves {_SERVING[report['serving']]}.")
    for name in ("recent_gain", "gain_over_holdout"):
        if gain := report[name]:
            figures = "{mean:+.3f} [{low:+.3f}, {high:+.3f}], {verdict}".format(**gain)
            out.print(f"{name.replace('_', ' ').capitalize()}: {figures}")
    if report["arms"]:
        out.print("", table([{"arm": name, **figures} for name, figures in report["arms"].items()]))
    out.print("", table([{"feature": name, "learned weight": weight} for name, weight in report["weights"].items()]))
