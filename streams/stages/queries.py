"""The queries stage: learns each query's goals from its pages."""

from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from typing import Final

import msgspec

from models.events import NEVER
from models.goals.query import FirstSight, QueryModel, QueryState
from models.goals.view import GoalView
from streams.settings import PipelineSettings
from streams.stages.base import Stage, Status, pack
from streams.stages.messages import ClosedPage, Envelope, Inbox
from streams.stages.texts import TextReader
from streams.stages.topology import TaskId, Topology, goals_key, query_key
from streams.stages.watermarks import Watermark
from streams.stores.base import Address, Changes, Reader, Write

STORED_GOALS: Final = msgspec.msgpack.Decoder(GoalView)
_STORED_QUERY: Final = msgspec.msgpack.Decoder(FirstSight | QueryState)
_MODELS_IN_MEMORY: Final = 500

_Name = tuple[str, str]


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
        self._inbox = msgspec.msgpack.decode(state, type=Inbox) if state else Inbox(Watermark())
        self._inbox.watermark.expect([str(source) for source in topology.session_tasks()])
        self._models: OrderedDict[_Name, QueryModel] = OrderedDict()
        self._first_sights: dict[_Name, FirstSight] = {}
        self._changed: set[_Name] = set()

    @property
    def clock_ms(self) -> int:
        return self._inbox.watermark.clock_ms

    @property
    def uncommitted(self) -> int:
        """How many queries are held in memory until the next commit."""
        return len(self._changed)

    def process(self, envelopes: Iterable[Envelope[ClosedPage]]) -> None:
        self._texts.refresh()
        for envelope in envelopes:
            pages = [closed for closed in self._inbox.fresh(envelope) if _teaches(closed)]
            self._load({(closed.page.app, closed.page.impression.query) for closed in pages})
            for closed in pages:
                self._learn(closed)
            watermark, idle_after_ms = self._inbox.watermark, self._settings.clock.idle_after_ms
            if envelope.mark and watermark.update(envelope.source, envelope.mark, idle_after_ms):
                for name, model in sorted(self._models.items()):
                    if model.fit(final=True):
                        self._publish(name, model, self.clock_ms)

    def take_changes(self) -> Changes:
        keep_ms, writes = self._settings.retention.query_retention_ms, []
        for name in self._changed:
            if model := self._models.get(name):
                state = model.snapshot()
                view = msgspec.structs.replace(state.view, sessions=state.sessions)
                writes.append(Write(query_key(*name), pack(state), state.last_ms, keep_ms))
                writes.append(Write(goals_key(*name), pack(view), state.last_ms, keep_ms))
            else:
                first = self._first_sights[name]
                writes.append(Write(query_key(*name), pack(first), first.last_ms, keep_ms))
        self._changed.clear()
        self._first_sights.clear()
        while len(self._models) > _MODELS_IN_MEMORY:
            self._models.popitem(last=False)
        return Changes(pack(self._inbox), self._status(), owned=writes)

    def _load(self, names: set[_Name]) -> None:
        missing = sorted(name for name in names if name not in self._models and name not in self._first_sights)
        addresses = [Address("owned", self._task, query_key(*name)) for name in missing]
        for name, raw in zip(missing, self._store.fetch(addresses) if missing else [], strict=True):
            stored = raw and _STORED_QUERY.decode(raw)
            if isinstance(stored, FirstSight):
                self._first_sights[name] = stored
            elif isinstance(stored, QueryState):
                self._models[name] = QueryModel(self._settings.goals, stored)

    def _learn(self, closed: ClosedPage) -> None:
        page = closed.page
        # Its own time, so that a backlog fades as it would have live; but a wrong clock must age nothing.
        time_ms = min(page.impression.time_ms, closed.clock_ms or NEVER)
        name = page.app, page.impression.query
        self._changed.add(name)
        self._drop_if_expired(name, time_ms)
        look_up = partial(self._texts.texts, page.app, page.impression)
        if name not in self._models:
            first = self._first_sights.pop(name, None)
            if first is None:
                self._first_sights[name] = FirstSight.of(page, time_ms)
                return
            self._models[name] = QueryModel.start(self._settings.goals, first, page, look_up)
        self._models.move_to_end(name)
        if self._models[name].learn(page, time_ms, look_up):
            self._publish(name, self._models[name], closed.clock_ms)

    def _drop_if_expired(self, name: _Name, time_ms: int) -> None:
        """The store drops expired state in its own time. What is learned must not depend on when."""
        oldest_ms = time_ms - self._settings.retention.query_retention_ms
        if name in self._models and self._models[name].state.last_ms <= oldest_ms:
            del self._models[name]
        elif name in self._first_sights and self._first_sights[name].last_ms <= oldest_ms:
            del self._first_sights[name]

    def _publish(self, name: _Name, model: QueryModel, clock_ms: int) -> None:
        model.state.view.time_ms = max(clock_ms, model.state.view.time_ms)
        self._changed.add(name)
        self.counts["goal_updates"] += 1
        self._records.append(model.state.view.update())


def _teaches(closed: ClosedPage) -> bool:
    impression = closed.page.impression
    return bool(closed.page.clicks and impression.query and not impression.sorted_or_filtered)
