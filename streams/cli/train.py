import click

from streams.cli.train_categories import categories
from streams.cli.train_encoder import encoder

train = click.Group("train", [categories, encoder], help="Train a model, for running servers to pick up.")
