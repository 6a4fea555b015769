"""The ranker stage: learns each app's weights from a sample of its impressions."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Final

from models.arrays import Floats
from models.events import NEVER
from models.keys import next_version
from models.ranking.ranker import MAX_POPULAR_RESULTS, Example, Popularity, Ranker, RankerState
from models.ranking.semantic import feature_table
from streams.stages.base import InnerStage, TaskContext
from streams.state.commands import Import
from streams.state.messages import Envelope, RoutedExample
from streams.state.schema import RANKER_CODEC, Checkpoint, ImportPart, pack, popularity_key, ranker_key, weights_key
from streams.state.store import Address, Changes, Write

_APPS_IN_MEMORY: Final = 50
# The popularity table can reach 500 KB, so a large one is written less often. A crash loses only its latest counts.
_RESULTS_AN_UNWRITTEN_EXAMPLE: Final = 50


class RankerStage(InnerStage[RoutedExample, Checkpoint]):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, Checkpoint)
        self._table = feature_table(self._settings.ranking.encoder)
        self._watermarks.expect([str(source) for source in self._topology.query_tasks()])
        self._imported: dict[str, bytes] = {}
        self._rankers: OrderedDict[str, Ranker] = OrderedDict()
        self._unwritten: dict[str, int] = {}
        """By app: the examples that its stored popularity table lacks."""
        self.changed: set[str] = set()
        self.on_learned: Callable[[Example, Floats], None] | None = None

    def ranker(self, app: str) -> Ranker:
        if app not in self._rankers:
            addresses = [Address("owned", self._name, key) for key in (ranker_key(app), popularity_key(app))]
            raw, table = self._store.fetch(addresses)
            state = RANKER_CODEC.read(raw) or RankerState()
            self._rankers[app] = Ranker(self._table, self._settings.ranking.max_move, state, Popularity(table or b""))
        self._rankers.move_to_end(app)
        return self._rankers[app]

    def process(self, envelopes: Iterable[Envelope[RoutedExample]]) -> Iterator[None]:
        for envelope in envelopes:
            for routed in self._unseen(envelope):
                if len(self._rankers) > 2 * _APPS_IN_MEMORY:
                    yield
                try:
                    self._learn(routed.example)
                except Exception as error:
                    self.set_aside(envelope.source, routed, error)
            if self._update_clock(envelope):
                self._write_whole(self._unwritten)

    def take_changes(self) -> Changes:
        leaving = list(self._rankers)[:-_APPS_IN_MEMORY]
        self._write_whole(leaving)
        values = self._imported
        self._imported = {}
        for app in self.changed:
            ranker = self._rankers[app]
            if self._unwritten.get(app, 0) * _RESULTS_AN_UNWRITTEN_EXAMPLE > len(ranker.popularity):
                del self._unwritten[app]
                view = ranker.view()
                view.popularity_version = next_version(view.popularity_version, self.clock_ms)
                values[popularity_key(app)] = ranker.popularity.snapshot()
            state = ranker.snapshot()
            values[ranker_key(app)] = pack(state)
            values[weights_key(app)] = pack(state.view)
        self.changed.clear()
        for app in leaving:
            del self._rankers[app]
        # What is written before there is a clock must not look expired to the first one.
        time_ms = self.clock_ms if self.clock_ms > 0 else NEVER
        writes = [Write(key, value, time_ms, self._settings.retention.longest_ms) for key, value in values.items()]
        return Changes(pack(self._checkpoint), self._packed_status(), owned=writes)

    def _learn(self, example: Example) -> None:
        matrix = self.ranker(example.app).take(example)
        self.changed.add(example.app)
        self._unwritten[example.app] = self._unwritten.get(example.app, 0) + bool(example.keys)
        if self.on_learned and matrix is not None:
            self.on_learned(example, matrix)

    def _restore(self, command: Import, parts: Iterator[ImportPart]) -> Iterator[None]:
        app = command.app
        values = {key: value for part in parts for key, value in part}
        if self._topology.ranker_partition(app) == self._partition and (values or not command.merge):
            self._rankers.pop(app, None)
            self._unwritten.pop(app, None)
            self._imported |= {
                key: values.get(key, b"") for key in (ranker_key(app), weights_key(app), popularity_key(app))
            }
            yield

    def _write_whole(self, apps: Iterable[str]) -> None:
        """Has the next commit write these apps' popularity tables, however large they are."""
        for app in [app for app in apps if self._unwritten.get(app)]:
            self._unwritten[app] = MAX_POPULAR_RESULTS
            self.changed.add(app)
