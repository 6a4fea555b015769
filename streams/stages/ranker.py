"""The ranker stage: learns each app's weights from a sample of its impressions, and compares the holdout's arms."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final

from models.arrays import Floats
from models.events import NEVER
from models.impressions import SessionOutcome
from models.keys import next_version
from models.options import DAY, MINUTE
from models.ranking.examples import Buyer, Example
from models.ranking.experiment import HELD_OUT
from models.ranking.features import Columns, Lookups
from models.ranking.ranker import Ranker, RankerState
from models.ranking.rates import MAX_APP_ROWS, RateTable
from models.ranking.semantic import feature_table
from streams.stages.base import InnerStage, TaskContext
from streams.state.commands import EVERY_APP, Command, Forget, Import
from streams.state.messages import Envelope, RoutedExample
from streams.state.schema import (
    BUYER_CODEC,
    RANKER_CODEC,
    RATES_CODEC,
    ImportPart,
    RankerCheckpoint,
    app_rates_key,
    buyer_key,
    compress,
    pack,
    ranker_key,
    weights_key,
)
from streams.state.store import Address, Changes, Write

_APPS_IN_MEMORY: Final = 50
# An app's rates can reach 1.2 MB, so a large table is written less often. A crash loses only its latest counts.
_ROWS_AN_UNWRITTEN_EXAMPLE: Final = 50
_LONGEST_UNWRITTEN_MS: Final = 10 * MINUTE
# A conversion is credited to one of its user's last few examples, for this long.
_BUYER_EXAMPLES: Final = 5
_BUYER_MS: Final = 7 * DAY
_UNCOMMITTED_BUYERS: Final = 1000
_EARLY_OUTCOMES: Final = 1000


class RankerStage(InnerStage[RoutedExample, RankerCheckpoint]):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, RankerCheckpoint)
        self._table = feature_table(self._settings.ranking.encoder)
        self._watermarks.expect([str(source) for source in self._topology.query_tasks()])
        self._imported: dict[str, bytes] = {}
        self._rankers: OrderedDict[str, Ranker] = OrderedDict()
        self._unwritten: dict[str, int] = {}
        """By app: the examples that its stored rates lack."""
        self._buyers: dict[str, dict[str, Buyer]] = {}
        """Those that have been read since the last commit, by key and app."""
        self._changed_buyers: set[str] = set()
        self.changed: set[str] = set()
        self.on_learned: Callable[[Example, Columns, Floats], None] | None = None

    def ranker(self, app: str) -> Ranker:
        if app not in self._rankers:
            raw, rates = self._fetch([ranker_key(app), app_rates_key(app)])
            state = RANKER_CODEC.read(raw) or RankerState.empty()
            limits = self._settings.ranking.max_move, self._settings.goals.goal_half_life_ms
            self._rankers[app] = Ranker(self._table, *limits, state, RateTable(RATES_CODEC.read(rates)))
        self._rankers.move_to_end(app)
        return self._rankers[app]

    def process(self, envelopes: Iterable[Envelope[RoutedExample]]) -> Iterator[None]:
        for envelope in envelopes:
            self._load_buyers(record.example.buyer for record in envelope.records if record.example)
            for routed in self._unseen(envelope):
                if len(self._rankers) > 2 * _APPS_IN_MEMORY or len(self._changed_buyers) > _UNCOMMITTED_BUYERS:
                    yield
                try:
                    if routed.outcome:
                        self._take_outcome(routed.outcome)
                    elif routed.example and routed.example.keys:
                        self._take_example(routed.example)
                except Exception as error:
                    self.set_aside(envelope.source, routed, error)
            has_ended = self._update_clock(envelope)
            self._credit_due(NEVER if has_ended else self.clock_ms)
            if has_ended:
                self._write_whole(self._unwritten)

    def take_changes(self) -> Changes:
        leaving = list(self._rankers)[:-_APPS_IN_MEMORY]
        self._write_whole(leaving)
        values = self._imported
        self._imported = {}
        for app in self.changed:
            ranker = self._rankers[app]
            view = ranker.view
            unwritten = self._unwritten.get(app, 0)
            is_stale = unwritten and self.clock_ms > view.rates_version + _LONGEST_UNWRITTEN_MS
            if is_stale or unwritten * _ROWS_AN_UNWRITTEN_EXAMPLE > len(ranker.rates):
                del self._unwritten[app]
                view.rates_version = next_version(view.rates_version, self.clock_ms)
                values[app_rates_key(app)] = pack(ranker.rates.snapshot())
            values[ranker_key(app)] = pack(ranker.snapshot())
            values[weights_key(app)] = pack(view)
        self.changed.clear()
        for app in leaving:
            del self._rankers[app]
        # What is written before there is a clock must not look expired to the first one.
        time_ms = self.clock_ms if self.clock_ms > 0 else NEVER
        writes = [Write(key, value, time_ms, self._settings.retention.longest_ms) for key, value in values.items()]
        for key in self._changed_buyers:
            apps = self._buyers[key]
            writes.append(Write(key, compress(pack(apps)) if apps else b"", time_ms, _BUYER_MS))
        self._buyers.clear()
        self._changed_buyers.clear()
        return Changes(pack(self._checkpoint), self._packed_status(), owned=writes)

    def _take_example(self, example: Example) -> None:
        self._note_lesson(example, self.ranker(example.app).take(example))
        if example.buyer and (buyer := self._buyer_to_change(example.buyer, example.app, example.time_ms)):
            # The strings are most of an example's size, and a conversion needs only the query.
            example.lookups = Lookups(example.lookups.query)
            recent = [one for one in buyer.examples if one.time_ms > example.time_ms - _BUYER_MS]
            buyer.examples = [example, *recent][:_BUYER_EXAMPLES]

    def _note_lesson(self, example: Example, lesson: tuple[Columns, Floats] | None) -> None:
        self.changed.add(example.app)
        self._unwritten[example.app] = self._unwritten.get(example.app, 0) + 1
        if self.on_learned and lesson:
            self.on_learned(example, *lesson)

    def _take_outcome(self, outcome: SessionOutcome) -> None:
        self._compare(outcome)
        is_running = HELD_OUT in self.ranker(outcome.app).experiment.buckets or self._settings.ranking.holdout
        arms = [arm for arm in outcome.arms if arm not in ("", "engine")]
        if is_running and outcome.user and arms:
            key = buyer_key("user", outcome.user)
            if buyer := self._buyer_to_change(key, outcome.app, outcome.time_ms):
                buyer.arm = arms[-1]
        if outcome.late_conversions:
            self._credit(outcome)
        if outcome.late_conversions:
            self._checkpoint.early.append(outcome)

    def _compare(self, outcome: SessionOutcome) -> None:
        self.ranker(outcome.app).experiment.add(outcome, self._settings.ranking.holdout)
        self.changed.add(outcome.app)

    def _credit_due(self, clock_ms: int) -> None:
        """Tries conversions once more. Another queries task may be behind with an example until the clock is here."""
        early = self._checkpoint.early
        timeout_ms = self._settings.session.session_timeout_ms
        while early and (early[0].time_ms + timeout_ms <= clock_ms or len(early) > _EARLY_OUTCOMES):
            self._credit(early.pop(0))

    def _credit(self, outcome: SessionOutcome) -> None:
        app = outcome.app
        keys = [buyer_key("session", outcome.session), *[buyer_key("user", outcome.user)] * bool(outcome.user)]
        self._load_buyers(keys)
        for key in (key for key in keys if app in self._buyers[key]):
            buyer = self._buyers[key][app]
            if buyer.arm and "" in outcome.arms:
                outcome.arms = {buyer.arm: outcome.arms[""]}
                self._compare(outcome)
            for result, cause in list(outcome.late_conversions.items()):
                if (found := buyer.find(result)) and found[0].time_ms > outcome.time_ms - _BUYER_MS:
                    self._note_lesson(found[0], self.ranker(app).take_conversion(*found))
                    self._changed_buyers.add(key)
                    del outcome.late_conversions[result]
                    if cause:
                        self.tally.count(app, f"orphan_conversions.{cause}", -1)
                        self.tally.count(app, "joined")

    def _load_buyers(self, keys: Iterable[str]) -> None:
        missing = list({key for key in keys if key and key not in self._buyers})
        for key, raw in zip(missing, self._fetch(missing), strict=True):
            self._buyers[key] = BUYER_CODEC.read(raw) or {}

    def _buyer_to_change(self, key: str, app: str, time_ms: int) -> Buyer | None:
        """There is none for somebody who was forgotten while their records were on their way here."""
        if any(time_ms <= self._commands.forgotten_buyers.get((scope, key), -1) for scope in (app, EVERY_APP)):
            return None
        self._load_buyers([key])
        self._changed_buyers.add(key)
        return self._buyers[key].setdefault(app, Buyer())

    def _apply(self, commands: Sequence[Command]) -> None:
        forgets = [command for command in commands if isinstance(command, Forget) and command.buyer]
        self._load_buyers(command.buyer for command in forgets)
        for command in forgets:
            apps = self._buyers[command.buyer]
            self._buyers[command.buyer] = {app: one for app, one in apps.items() if command.app not in (app, EVERY_APP)}
            self._changed_buyers.add(command.buyer)
        forgets_person = self._commands.forgets_person
        early = self._checkpoint.early
        early[:] = [one for one in early if not forgets_person(one.app, one.session, one.user, one.time_ms)]

    def _restore(self, command: Import, parts: Iterator[ImportPart]) -> Iterator[None]:
        app = command.app
        values = {key: value for part in parts for key, value in part}
        if self._topology.ranker_partition(app) == self._partition and (values or not command.merge):
            self._rankers.pop(app, None)
            self._unwritten.pop(app, None)
            keys = ranker_key(app), weights_key(app), app_rates_key(app)
            self._imported |= {key: values.get(key, b"") for key in keys}
            yield

    def _write_whole(self, apps: Iterable[str]) -> None:
        """Has the next commit write these apps' rates, however large they are."""
        for app in [app for app in apps if self._unwritten.get(app)]:
            self._unwritten[app] = MAX_APP_ROWS
            self.changed.add(app)

    def _fetch(self, keys: list[str]) -> list[bytes | None]:
        return self._store.fetch([Address("owned", self._name, key) for key in keys]) if keys else []
