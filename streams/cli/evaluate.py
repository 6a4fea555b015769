import click

from streams.cli.evaluate_goals import goals
from streams.cli.evaluate_rerank import rerank

evaluate = click.Group("evaluate", [goals, rerank], help="Measure goalstream on your own data.")
