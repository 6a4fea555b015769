"""The ranker stage: learns each app's weights from a sample of its pages."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Final

import msgspec

from models.arrays import Floats
from models.events import NEVER
from models.keys import next_version
from models.ranking.ranker import MAX_POPULAR_RESULTS, Example, Popularity, Ranker, RankerState
from models.ranking.semantic import feature_table
from streams.stages.base import Stage, Start, pack
from streams.stages.messages import Envelope, Inbox, Sampled
from streams.stages.orders import Import
from streams.stages.staging import Part
from streams.stages.topology import popularity_key, ranker_key, weights_key
from streams.stages.watermarks import Watermark
from streams.stores.base import Address, Changes, Write

_APPS_IN_MEMORY: Final = 50
# The popularity table can reach 500 KB, so a large one is written less often. A crash loses only its latest counts.
_RESULTS_AN_UNWRITTEN_PAGE: Final = 50


class RankerStage(Stage):
    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self._table = feature_table(self._settings.ranking.encoder)
        self._inbox = start.decoded(Inbox) or Inbox(Watermark())
        self._inbox.watermark.expect([str(source) for source in self._topology.query_tasks()])
        self._restored: dict[str, bytes] = {}
        self._rankers: OrderedDict[str, Ranker] = OrderedDict()
        self._unwritten: dict[str, int] = {}
        self.changed: set[str] = set()
        self.on_learned: Callable[[Example, Floats], None] | None = None

    @property
    def clock_ms(self) -> int:
        return self._inbox.watermark.clock_ms

    def ranker(self, app: str) -> Ranker:
        if app not in self._rankers:
            raw, table = self._store.fetch(
                [Address("owned", self._name, key(app)) for key in (ranker_key, popularity_key)]
            )
            state = msgspec.msgpack.decode(raw, type=RankerState) if raw else RankerState()
            self._rankers[app] = Ranker(self._table, self._settings.ranking.max_move, state, Popularity(table or b""))
        self._rankers.move_to_end(app)
        return self._rankers[app]

    def process(self, envelopes: Iterable[Envelope[Sampled]]) -> None:
        for envelope in envelopes:
            for example in (sampled.example for sampled in self._inbox.fresh(envelope)):
                self.pause()
                matrix = self.ranker(example.app).take(example)
                self.changed.add(example.app)
                self._unwritten[example.app] = self._unwritten.get(example.app, 0) + bool(example.keys)
                if self.on_learned and matrix is not None:
                    self.on_learned(example, matrix)
            if envelope.mark and self._inbox.watermark.update(
                envelope.source, envelope.mark, self._settings.clock.idle_after_ms
            ):
                self._write_all_of(self._unwritten)

    def take_changes(self) -> Changes:
        leaving = list(self._rankers)[:-_APPS_IN_MEMORY]
        self._write_all_of(leaving)
        values, self._restored = self._restored, {}
        for app in self.changed:
            ranker = self._rankers[app]
            if self._unwritten.get(app, 0) * _RESULTS_AN_UNWRITTEN_PAGE > len(ranker.popularity):
                del self._unwritten[app]
                view = ranker.view()
                view.popularity_version = next_version(view.popularity_version, self.clock_ms)
                values[popularity_key(app)] = ranker.popularity.snapshot()
            state = ranker.snapshot()
            values[ranker_key(app)], values[weights_key(app)] = pack(state), pack(state.view)
        self.changed.clear()
        for app in leaving:
            del self._rankers[app]
        keep_ms = self._settings.retention.longest_ms
        # Before there is a clock, nothing must look expired to the first one.
        time_ms = self.clock_ms if self.clock_ms > 0 else NEVER
        return Changes(
            pack(self._inbox), self._status(), owned=[Write(k, v, time_ms, keep_ms) for k, v in values.items()]
        )

    def _restore(self, order: Import, parts: Iterator[Part]) -> Iterator[None]:
        app, values = order.app, {key: value for part in parts for key, value in part}
        if self._topology.ranker_partition(app) == self._partition and not (order.merge and not values):
            self._rankers.pop(app, None)
            self._unwritten.pop(app, None)
            self._restored |= {key(app): values.get(key(app), b"") for key in (ranker_key, weights_key, popularity_key)}
            yield

    def _write_all_of(self, apps: Iterable[str]) -> None:
        for app in [app for app in apps if self._unwritten.get(app)]:
            self._unwritten[app] = MAX_POPULAR_RESULTS
            self.changed.add(app)
