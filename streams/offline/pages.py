"""Collects a log's clicked pages, for measuring."""

from collections.abc import Callable
from dataclasses import replace

from models.events import Text
from models.goals.learner import teaches
from models.measures.training import PageWithText
from models.pages import Page
from models.ranking.settings import RankingSettings
from streams.embedded import Pipeline, open_store
from streams.formats.files import Log
from streams.offline.replay import Report, replay
from streams.settings import PipelineSettings
from streams.stages.texts import TextReader


def clicked_pages(
    log: Log, settings: PipelineSettings, progress: Callable[[int], None]
) -> tuple[list[PageWithText], Report]:
    pages: list[PageWithText] = []
    known: dict[Text, Text] = {}

    def keep(page: Page) -> None:
        if page.clicks and teaches(page):
            texts = reader.texts(page.app, page.impression, range(len(page.impression.results)))
            pages.append(PageWithText(page, {position: known.setdefault(t, t) for position, t in texts.items()}))

    with open_store(None) as store:
        reader = TextReader(store)
        pipeline = Pipeline(store, replace(settings, ranking=RankingSettings()), learns=False)
        pipeline.on_page = keep
        return pages, replay(log, pipeline, progress=progress)
