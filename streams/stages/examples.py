"""The queries stage's work for the ranker: features of sampled pages, taken before the query learns from them."""

from collections.abc import Sequence

from models.arrays import Floats
from models.encoders.base import Encoder, Readable
from models.events import Text
from models.goals.view import GoalView
from models.pages import Page
from models.ranking.examples import engine_ranks
from models.ranking.features import Situation
from models.ranking.semantic import all_features
from streams.stages.texts import TextReader


def page_features(page: Page, query: GoalView, texts: TextReader, encoders: Sequence[Encoder]) -> Floats:
    shown = page.impression

    def readables() -> list[Readable]:
        found = texts.texts(page.app, shown, range(len(shown.results)))
        known = (found.get(position, Text()) for position in range(len(shown.results)))
        return [Readable.of(name, text.title, text.snippet) for name, text in zip(shown.results, known, strict=True)]

    situation = Situation(
        shown.results, engine_ranks(shown), lambda: texts.domains(page.app, shown), page.history, query
    )
    return all_features(situation, encoders, readables, page.encodings or {})
