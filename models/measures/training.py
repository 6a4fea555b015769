"""Runs the goal learner over pages that are in memory."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from models.encoders.base import Encoder
from models.events import NEVER, Text
from models.goals.learner import GoalLearner, QueryName
from models.goals.settings import GoalSettings
from models.goals.view import GoalView
from models.pages import Page


class PageWithText(NamedTuple):
    page: Page
    texts: dict[int, Text]
    """By position."""

    def look_up(self, positions: Sequence[int]) -> dict[int, Text]:
        return {position: self.texts[position] for position in positions if position in self.texts}

    def results(self) -> dict[str, Text]:
        return {name: self.texts.get(n, Text()) for n, name in enumerate(self.page.impression.results)}


def learned_goals(
    pages: Iterable[PageWithText], settings: GoalSettings, encoder: Encoder | None = None
) -> dict[QueryName, GoalView]:
    learner = GoalLearner(settings, NEVER, encoder_of=lambda _: encoder)
    for one in sorted(pages, key=lambda one: one.page.impression.time_ms):
        learner.learn(one.page, one.page.impression.time_ms, one.look_up)
    list(learner.finish())
    return {name: model.state.for_serving() for name, model in learner.models.items()}
