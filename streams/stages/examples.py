"""The queries stage's work for the ranker: features of sampled pages, taken before the query learns from them."""

from models.arrays import Floats
from models.events import Text
from models.goals.view import GoalView
from models.pages import Page
from models.ranking.encoders.base import EncoderInput
from models.ranking.examples import engine_ranks
from models.ranking.features import Situation
from models.ranking.semantic import SemanticInputs, all_features
from models.ranking.settings import RankingSettings
from streams.encoders.library import Encoders
from streams.stages.encodings import read_prepared, wanted_encodings
from streams.stages.texts import TextReader
from streams.stores.base import Reader


def page_features(page: Page, query: GoalView, store: Reader, texts: TextReader, settings: RankingSettings) -> Floats:
    app, shown, semantics = page.app, page.impression, None
    if settings.encoder:
        encoders, found = (
            Encoders(settings.encoder).current(app, store),
            texts.texts(app, shown, range(len(shown.results))),
        )
        known = (found.get(position, Text()) for position in range(len(shown.results)))
        results = [
            EncoderInput.of(name, text.title, text.snippet) for name, text in zip(shown.results, known, strict=True)
        ]
        ready = read_prepared(store, wanted_encodings(app, encoders, shown.query, results), shown.time_ms)
        semantics = SemanticInputs(encoders, results, page.encodings or {}, ready, settings.unseen_text == "encode")
    situation = Situation(shown.results, engine_ranks(shown), lambda: texts.domains(app, shown), page.history, query)
    return all_features(situation, semantics)
