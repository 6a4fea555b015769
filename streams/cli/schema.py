import json

import click

from streams.api.openapi import SCHEMAS, json_schema, openapi


@click.command()
@click.argument("name", type=click.Choice([*SCHEMAS, "openapi"]))
def schema(name: str) -> None:
    """Print a JSON Schema, or the API's OpenAPI description."""
    click.echo(json.dumps(openapi() if name == "openapi" else json_schema(name), indent=2))
