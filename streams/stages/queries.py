"""The queries stage: makes the ranker's examples, feeds pages to the goal learner, and stores what that learns."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, Final

import msgspec

from models.arrays import Floats
from models.drift.pace import Pace
from models.encoders.base import Encoder
from models.events import NEVER
from models.goals.learner import GoalLearner, QueryName, teaches
from models.goals.mixture.browsing import Browsing
from models.goals.query import FirstSight, QueryModel, QueryState
from models.goals.view import GoalView
from models.keys import record_id
from models.pages import Page
from models.ranking.examples import Sampler, example, outcome
from models.records import DriftAlert, Source
from streams.encoders.library import Encoders
from streams.formats.validate import reject
from streams.settings import PipelineSettings
from streams.stages.base import Stage, Status, pack
from streams.stages.examples import page_features
from streams.stages.messages import ClosedPage, Envelope, Hop, Inbox, Sampled
from streams.stages.texts import TextReader
from streams.stages.topology import TaskId, Topology, browsing_key, goals_key, query_key
from streams.stages.watermarks import Mark, Watermark
from streams.stores.base import Address, Changes, Reader, Write

STORED_QUERY: Final = msgspec.msgpack.Decoder(FirstSight | QueryState)
_MODELS_IN_MEMORY: Final = 500


class _State(msgspec.Struct, array_like=True, gc=False):
    inbox: Inbox
    sampler: Sampler
    examples_sent: int = 0
    pace: Pace = msgspec.field(default_factory=Pace)


class QueriesStage(Stage):
    """Loads a query when a page for it comes, and keeps only the busiest in memory."""

    def __init__(
        self, task: TaskId, topology: Topology, settings: PipelineSettings, state: bytes, status: Status, store: Reader
    ) -> None:
        super().__init__(status)
        self._task = str(task)
        self._settings = settings
        self._store = store
        self._texts = TextReader(store)
        self._topology = topology
        self._goal_encoders = Encoders([name] if (name := settings.goals.goal_encoder) else [])
        self._hop: Hop[Sampled] = Hop(self._task, topology.ranker)
        self._state = msgspec.msgpack.decode(state, type=_State) if state else _State(Inbox(Watermark()), Sampler())
        self._inbox = self._state.inbox
        self._inbox.watermark.expect([str(source) for source in topology.session_tasks()])
        self._learner = GoalLearner(
            settings.goals, settings.retention.query_retention_ms, self.counts, self._goal_encoder, self._patience
        )
        self._browsing_stored: dict[str, float] = {}

    @property
    def clock_ms(self) -> int:
        return self._inbox.watermark.clock_ms

    @property
    def uncommitted(self) -> int:
        """How many queries are held in memory until the next commit."""
        return len(self._learner.changed)

    def view(self, app: str, query: str) -> GoalView:
        """What serving would read of a query, were it committed now."""
        self._load({(app, query)})
        model = self._learner.models.get((app, query))
        return model.for_serving() if model else GoalView(app, query)

    def attention(self, app: str) -> list[float]:
        self._load({(app, "")})
        return self._learner.browsing[app].attention()

    def process(self, envelopes: Iterable[Envelope[ClosedPage]]) -> None:
        self._texts.refresh()
        watermark, idle_after_ms = self._inbox.watermark, self._settings.clock.idle_after_ms
        for envelope in envelopes:
            pages = [closed for closed in self._inbox.fresh(envelope) if teaches(closed.page)]
            self._load({(closed.page.app, closed.page.impression.query) for closed in pages})
            for closed in pages:
                try:
                    self._learn(closed)
                except Exception as error:
                    page = closed.page
                    about = msgspec.json.encode({"impression": page.impression.id, "session": page.session})
                    source = Source(topic=envelope.source, offset=closed.seq)
                    self._records.append(reject(self._fault(error), about, source, closed.clock_ms, page.app))
            if envelope.mark and watermark.update(envelope.source, envelope.mark, idle_after_ms):
                for model in self._learner.finish():
                    self._publish(model, self.clock_ms)

    def take_changes(self) -> Changes:
        learner, keep_ms, writes = self._learner, self._settings.retention.query_retention_ms, []
        for name in learner.changed:
            if model := learner.models.get(name):
                state = model.snapshot()
                writes.append(Write(query_key(*name), pack(state), state.last_ms, keep_ms))
                writes.append(Write(goals_key(*name), pack(model.for_serving()), state.last_ms, keep_ms))
            else:
                first = learner.first_sights[name]
                writes.append(Write(query_key(*name), pack(first), first.last_ms, keep_ms))
        for app, browsing in learner.browsing.items():
            if browsing.sessions != self._browsing_stored[app]:
                self._browsing_stored[app] = browsing.sessions
                writes.append(Write(browsing_key(app), pack(browsing), self.clock_ms, keep_ms))
        self._free_memory()
        self._state.sampler.forget_full(self.clock_ms)
        return Changes(pack(self._state), self._status(), owned=writes)

    def _take_envelopes(self, broadcast: bool) -> list[tuple[str, int, Envelope[Any]]]:
        return self._hop.take("ranker", Mark(self.clock_ms, close=self._inbox.watermark.closed), broadcast)

    def _learn(self, closed: ClosedPage) -> None:
        page = closed.page
        # Its own time, so that a backlog fades as it would have live; but a wrong clock must age nothing.
        time_ms = min(page.impression.time_ms, closed.clock_ms or NEVER)
        self._send_example(page, time_ms)
        if page.clicks:
            self._state.pace.add(time_ms)
        if model := self._learner.learn(page, time_ms, partial(self._texts.texts, page.app, page.impression)):
            self._publish(model, closed.clock_ms)
        if (model := self._learner.models.get((page.app, page.impression.query))) and model.drift:
            self._alert(model, max(closed.clock_ms, time_ms))

    def _patience(self) -> float:
        """Queries are spread evenly over the tasks, so this one's pace tells that of all."""
        budget = self._settings.goals.false_alerts_a_day
        return self._state.pace.pages_a_day() * self._topology.queries / budget if budget else math.inf

    def _alert(self, model: QueryModel, clock_ms: int) -> None:
        view = model.state.view
        for change in model.drift:
            alert_id = record_id("drift", view.app, view.query, model.state.last_ms, model.state.learned)
            self._records.append(DriftAlert(alert_id, view.app, clock_ms, view.query, *change))
            self.counts["drift_alerts"] += 1
        model.drift.clear()

    def _send_example(self, page: Page, time_ms: int) -> None:
        """Before the query learns from the page: afterwards its click rates would give the answer away."""
        app, state = page.app, self._state
        if state.sampler.takes(app, time_ms, self._settings.ranking.example_every_ms):

            def features() -> Floats:
                model = self._learner.models.get((app, page.impression.query))
                view = model.for_serving(with_moves=False) if model else GoalView(app, page.impression.query)
                return page_features(page, view, self._store, self._texts, self._settings.ranking)

            made = example(page, self._learner.browsing[app].attention(), features)
        elif page.impression.arm:
            made = outcome(page)
        else:
            return
        self._hop.add(self._topology.ranker_partition(app), Sampled(state.examples_sent, made))
        state.examples_sent += 1

    def _goal_encoder(self, app: str) -> Encoder | None:
        return next(iter(self._goal_encoders.current(app, self._store)), None)

    def _free_memory(self) -> None:
        learner = self._learner
        learner.changed.clear()
        learner.first_sights.clear()
        while len(learner.models) > _MODELS_IN_MEMORY:
            learner.models.popitem(last=False)
        if len(learner.browsing) > _MODELS_IN_MEMORY:
            for app in learner.browsing.keys() - {app for app, _ in learner.models}:
                del learner.browsing[app], self._browsing_stored[app]

    def _load(self, names: set[QueryName]) -> None:
        learner = self._learner
        apps = sorted({app for app, _ in names} - learner.browsing.keys())
        missing = sorted(name for name in names if name not in learner.models and name not in learner.first_sights)
        keys = [*map(browsing_key, apps), *(query_key(*name) for name in missing)]
        stored = self._store.fetch([Address("owned", self._task, key) for key in keys]) if keys else []
        for app, raw in zip(apps, stored, strict=False):
            learner.browsing[app] = msgspec.msgpack.decode(raw, type=Browsing) if raw else Browsing()
            self._browsing_stored[app] = learner.browsing[app].sessions
        for name, raw in zip(missing, stored[len(apps) :], strict=True):
            if raw:
                learner.load(name, STORED_QUERY.decode(raw))

    def _publish(self, model: QueryModel, clock_ms: int) -> None:
        view = model.state.view
        view.time_ms = max(clock_ms, view.time_ms)
        self.counts["goal_updates"] += 1
        self._records.append(view.update())
