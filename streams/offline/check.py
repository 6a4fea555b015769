"""Says what is in a log, and what stands in the way of learning from it."""

from array import array
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Final

import numpy as np

from models.events import NEVER, Click, Event, Impression
from models.impressions import ClosedImpression
from models.options import DAY
from models.ranking.settings import RankingSettings
from models.records import Source
from models.sessions.ubi import UbiQuery
from models.tally import Example, Occurrence
from streams.embedded import Pipeline, open_store
from streams.errors import BadRecordError
from streams.formats import recognise
from streams.formats.files import Log
from streams.formats.validate import SessionEvent, Translated
from streams.offline.replay import replay
from streams.serving.funnel import Funnel, Loss, Step, funnel
from streams.settings import PipelineSettings
from streams.stages.texts import TextReader
from streams.state.status import summary

_RANKS: Final = 20
# Looking text up is slow, so past the first so many impressions it is done for ever fewer of them.
_TEXT_SAMPLE: Final = 100
_LISTS_TO_TELL: Final = 20
_RECORDS_SEARCHED: Final = 10_000
_UNKNOWN: Final = "orphan_clicks.impression_unknown"
_EXPLAINED_ORPHANS: Final = 100_000


@dataclass
class Findings:
    counts: dict[str, object]
    funnel: list[Step]
    click_rate_by_rank: list[float]
    queries: int
    queries_with_enough_traffic: int
    results_with_text: float
    problems: list[Loss]


class Watcher:
    """Watches a replay for what no one task of a deployment could know, and finds the line of each example."""

    def __init__(self, log: Log, pipeline: Pipeline) -> None:
        self._log = log
        self._pipeline = pipeline
        self._texts = TextReader(pipeline.store)
        self._lists = array("q")
        """Four hashes for each list, as `_hashes` gives them."""
        self._orphans: list[tuple[str, Occurrence]] = []
        self._examples: dict[str, Occurrence] = {}
        self._closed = 0
        self._sampled = 0
        self._wholly_clicked = 0
        self.has_text = Counter[bool]()
        pipeline.on_closed = self.on_closed
        pipeline.sessions.stage.tally.on_note = pipeline.join.stage.tally.on_note = self._on_note

    def on_closed(self, closed: ClosedImpression) -> None:
        shown = closed.impression
        self._lists.extend(_hashes(shown.id, closed.app, closed.session))
        self._closed += 1
        if closed.clicks and len(closed.clicks) >= len(shown.results):
            self._wholly_clicked += 1
            self._examples.setdefault("notice.only_clicked", Occurrence(None, closed.session, shown))
        if (weight := self._closed - self._sampled) > self._closed // _TEXT_SAMPLE:
            self._sampled = self._closed
            self._texts.refresh()
            known = len(self._texts.texts(closed.app, shown, range(len(shown.results))))
            self.has_text.update({True: weight * known, False: weight * (len(shown.results) - known)})
            if known < len(shown.results):
                self._examples.setdefault("notice.no_text", Occurrence(None, closed.session, shown))

    def funnel(self, of_run: Counter[str]) -> Funnel:
        counts = of_run + self._log.notices.counts
        # A query's traffic adds up over all the logs that its store has had.
        whole = self._pipeline.counts
        counts["clicked_queries"] = whole["clicked_queries"]
        counts["busy_queries"] = whole["busy_queries"] or min(whole["goal_updates"], 1)
        counts["notice.no_text"] = self.has_text[False]
        counts["notice.strays"], stray = self._log.strays(DAY)
        if self._wholly_clicked >= max(_LISTS_TO_TELL, 0.9 * self._closed):
            counts["notice.only_clicked"] = self._wholly_clicked
        examples = self._log.notices.first | self._examples | {"notice.strays": Occurrence(stray)}
        for task in reversed(self._pipeline.tasks()):
            examples |= task.stage.tally.first
        explained: dict[str, Occurrence] = {}
        for name, occurrence in self._explained_orphans():
            counts[_UNKNOWN] -= 1
            counts[name] += 1
            explained.setdefault(name, occurrence)
        examples |= explained

        def example_of(name: str) -> tuple[Example, str]:
            found = examples.get(name, Occurrence())
            source = found.source or (found.event and self._line_of(found.event, found.session))
            return Example(found.event.time_ms if found.event else None, source or None), found.detail

        return funnel(counts, example_of, self._pipeline.settings.goals.min_query_sessions)

    def _on_note(self, app: str, name: str, occurrence: Occurrence) -> None:
        if name == _UNKNOWN and len(self._orphans) < _EXPLAINED_ORPHANS:
            self._orphans.append((app, occurrence))

    def _explained_orphans(self) -> list[tuple[str, Occurrence]]:
        """A session knows only that a click's list is not in it. The whole log may show where the list is."""
        clicks = [_hashes(_list_id(one.event), app, one.session) for app, one in self._orphans]
        lists = np.asarray(self._lists).reshape(-1, 4)
        near = lists[np.isin(lists[:, 0], [hashes[0] for hashes in clicks])].tolist() if clicks else []
        known = {tuple(hashes[:length]) for hashes in near for length in range(1, 5)}
        # The number of hashes that some list shares with the click says how far the two agree.
        causes = ("impression_unknown", "another_spelling", "another_app", "another_session", "too_late")
        agreed = (sum(hashes[:length] in known for length in range(1, 5)) for hashes in clicks)
        return [(f"orphan_clicks.{causes[n]}", one) for n, (_, one) in zip(agreed, self._orphans, strict=True)]

    def _line_of(self, event: Event, session: str) -> Source | None:
        """Events do not carry their lines through a session, but the log is indexed by their times."""
        nearest = None
        for source, raw in islice(self._log.records_at(event.time_ms), _RECORDS_SEARCHED):
            with suppress(BadRecordError):
                found = recognise.read(raw, None, self._pipeline.settings.formats, NEVER, 0)
                if found and _is_record_of(found, event):
                    if not isinstance(found.event, SessionEvent) or found.event.session == session:
                        return source
                    nearest = nearest or source
        return nearest


def check(log: Log, settings: PipelineSettings, progress: Callable[[int], None]) -> Findings:
    shown = Counter[tuple[int, int]]()
    clicked = Counter[int]()

    def on_closed(closed: ClosedImpression) -> None:
        watcher.on_closed(closed)
        offset = closed.impression.offset
        if offset < _RANKS:
            shown[offset, len(closed.impression.results)] += not closed.was_shown
            clicked.update([offset + position for position in closed.clicked_positions()])

    with open_store(None) as store:
        pipeline = Pipeline(store, replace(settings, ranking=RankingSettings()))
        # The ranker still runs, because only it can tell whether a conversion after its session has joined.
        pipeline.queries.stage.count_only()
        watcher = Watcher(log, pipeline)
        pipeline.on_closed = on_closed
        counts = replay(log, pipeline, progress=progress).counts
        found = watcher.funnel(counts)
    ranks = range(min(max(map(sum, shown), default=0), _RANKS))
    views = [sum(n for (offset, length), n in shown.items() if offset <= rank < offset + length) for rank in ranks]
    return Findings(
        summary(counts),
        found.steps,
        [clicked[rank] / max(views[rank], 1) for rank in ranks],
        found.steps[-1].entered,
        found.steps[-1].passed,
        watcher.has_text[True] / max(watcher.has_text.total(), 1),
        found.problems,
    )


def _hashes(list_id: str, app: str, session: str) -> tuple[int, int, int, int]:
    """Of a list's id without what a spreadsheet changes, of the id itself, of its app, and of its session."""
    return hash(list_id.casefold().removesuffix(".0").lstrip("0")), hash(list_id), hash(app), hash(session)


def _list_id(event: Event | None) -> str:
    return event.impression if isinstance(event, Click) else ""


def _is_record_of(found: Translated, event: Event) -> bool:
    if isinstance(found.ubi, UbiQuery):
        return isinstance(event, Impression) and event.id == found.search
    if not isinstance(found.event, SessionEvent) or type(written := found.event.event) is not type(event):
        return False
    if isinstance(written, Impression):
        return isinstance(event, Impression) and written.id == event.id
    return not isinstance(written, Click) or (isinstance(event, Click) and written.result == event.result)
