import click

from streams.cli.evaluate_drift import drift
from streams.cli.evaluate_goals import goals
from streams.cli.evaluate_rerank import rerank

evaluate = click.Group("evaluate", [goals, rerank, drift], help="Measure goalstream on your own data.")
