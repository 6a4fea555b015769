"""The ranker stage: learns each app's weights from a sample of its impressions, and compares the holdout's arms."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Final

from models.arrays import Floats
from models.events import NEVER
from models.impressions import ArmTotals, SessionOutcome
from models.keys import next_version
from models.ranking.buyers import CREDIT_MS, USER_MS, VISITS, Buyer
from models.ranking.examples import Example, find_example
from models.ranking.features import Columns, Lookups
from models.ranking.ranker import Ranker, RankerState
from models.ranking.rates import RateTable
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
# A conversion is credited to one of a session's last few examples.
_BUYER_EXAMPLES: Final = 5
_UNARMED_SESSIONS: Final = 20
_UNCOMMITTED_BUYERS: Final = 1000
_EARLY_OUTCOMES: Final = 1000


class RankerStage(InnerStage[RoutedExample, RankerCheckpoint]):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, RankerCheckpoint)
        self._table = feature_table(self._settings.ranking.encoder)
        self._watermarks.expect([str(source) for source in self._topology.query_tasks()])
        self._imported: dict[str, bytes] = {}
        self._rankers: OrderedDict[str, Ranker] = OrderedDict()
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
            # A commit drops the buyers that have been read ahead, so it comes between envelopes if it can.
            if len(self._changed_buyers) > _UNCOMMITTED_BUYERS:
                yield
            examples = [record.example for record in envelope.records if record.example]
            keys = [key for example in examples for key in (example.buyer, example.user)]
            outcomes = [record.outcome for record in envelope.records if record.outcome]
            self._load_buyers([*keys, *chain.from_iterable(map(_buyer_keys, outcomes))])
            for routed in self._new_records(envelope):
                if len(self._rankers) > 2 * _APPS_IN_MEMORY:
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
            for app, ranker in self._rankers.items() if has_ended else ():
                ranker.update_rates()
                self.changed.add(app)

    def take_changes(self) -> Changes:
        leaving = list(self._rankers)[:-_APPS_IN_MEMORY]
        values = self._imported
        self._imported = {}
        for app in self.changed:
            ranker = self._rankers[app]
            view = ranker.view
            if ranker.has_new_rates:
                ranker.has_new_rates = False
                view.rates_version = next_version(view.rates_version, self.clock_ms)
                values[app_rates_key(app)] = pack(ranker.rates.snapshot())
            values[ranker_key(app)] = pack(ranker.snapshot())
            values[weights_key(app)] = pack(view)
        self.changed.clear()
        for app in leaving:
            del self._rankers[app]
        writes = list(map(Write, values, values.values()))
        for key in self._changed_buyers:
            apps = self._buyers[key]
            is_anonymous = all(buyer.examples and not buyer.user for buyer in apps.values())
            writes.append(Write(key, compress(pack(apps)) if apps else b"", CREDIT_MS if is_anonymous else USER_MS))
        self._buyers.clear()
        self._changed_buyers.clear()
        return Changes(pack(self._checkpoint), self._packed_status(), owned=writes)

    def liked(self, app: str, user: str, time_ms: int) -> list[int]:
        """What had satisfied a user by this time. `user` is a `buyer_key`, or empty."""
        return self._buyer(user, app).liked_before(time_ms) if user else []

    def _take_example(self, example: Example) -> None:
        liked = self.liked(example.app, example.user, example.time_ms)
        self._note_lesson(example, self.ranker(example.app).take(example, liked))
        if example.user:
            self._user_of(example.buyer, example.user, example.app)
        if example.buyer:
            buyer = self._buyer_to_change(example.buyer, example.app)
            # The strings are most of an example's size, and a conversion needs only the query.
            example.lookups = Lookups(example.lookups.query)
            recent = [one for one in buyer.examples if one.time_ms > example.time_ms - CREDIT_MS]
            buyer.examples = [example, *recent][:_BUYER_EXAMPLES]

    def _note_lesson(self, example: Example, lesson: tuple[Columns, Floats] | None) -> None:
        self.changed.add(example.app)
        if self.on_learned and lesson:
            self.on_learned(example, *lesson)

    def _take_outcome(self, outcome: SessionOutcome) -> None:
        session, user = _buyer_keys(outcome)
        self._load_buyers([session])
        is_kept = bool(outcome.visit) or outcome.app in self._buyers[session]
        buyer = self._user_of(session * is_kept, user, outcome.app) if user else None
        for one in (outcome, *(buyer.take_visit(session, outcome, outcome.visit) if buyer and outcome.visit else ())):
            self._compare(one, buyer)
            if buyer:
                self._give_arm(buyer, one)
        if outcome.late_conversions:
            self._credit(outcome)
        if outcome.late_conversions:
            self._checkpoint.early.append(outcome)

    def _give_arm(self, buyer: Buyer, outcome: SessionOutcome) -> None:
        """Conversions with no arm count in that of their user's earlier searches, whichever arrived first."""
        for arm, totals in outcome.arms.items():
            if not arm:
                earlier = buyer.unarmed.get(outcome.time_ms, ArmTotals())
                buyer.unarmed[outcome.time_ms] = ArmTotals(*map(sum, zip(earlier, totals, strict=True)))
            elif arm != "engine" and totals.sessions > 0:
                buyer.armed_ms = min(buyer.armed_ms, outcome.time_ms) if buyer.arm else outcome.time_ms
                buyer.arm = arm
        for time_ms, totals in list(buyer.unarmed.items()):
            if is_armed := buyer.arm and time_ms >= buyer.armed_ms:
                self._compare(SessionOutcome(outcome.app, "", outcome.user, time_ms, {buyer.arm: totals}, {}))
            if is_armed or len(buyer.unarmed) > _UNARMED_SESSIONS:
                del buyer.unarmed[time_ms]

    def _compare(self, outcome: SessionOutcome, user: Buyer | None = None) -> None:
        if outcome.arms:
            self.ranker(outcome.app).experiment.add(outcome, self._settings.ranking.holdout, user)
            self.changed.add(outcome.app)

    def _credit_due(self, clock_ms: int) -> None:
        """Tries conversions once more. Another queries task may be behind with an example until the clock is here."""
        early = self._checkpoint.early
        timeout_ms = self._settings.session.session_timeout_ms
        while early and (early[0].time_ms + timeout_ms <= clock_ms or len(early) > _EARLY_OUTCOMES):
            self._credit(early.pop(0))

    def _credit(self, outcome: SessionOutcome) -> None:
        app = outcome.app
        session, user = _buyer_keys(outcome)
        keys = list(dict.fromkeys([session, user, *self._buyer(user, app).sessions]))
        self._load_buyers(keys)
        owned = [(one, key) for key in keys for one in self._buyer(key, app).examples]
        # An example that closed later could be here already only by the luck of batches.
        examples = [
            one for one, _ in owned if outcome.time_ms - CREDIT_MS < one.time_ms and one.closed_ms <= outcome.closed_ms
        ]
        for result, cause in list(outcome.late_conversions.items()):
            if found := find_example(examples, result):
                self._note_lesson(found[0], self.ranker(app).take_conversion(*found))
                self._changed_buyers.update(key for one, key in owned if one is found[0])
                del outcome.late_conversions[result]
                if cause:
                    self.tally.count(app, f"credited_conversions.{cause}")

    def _buyer(self, key: str, app: str) -> Buyer:
        self._load_buyers([key])
        return self._buyers.get(key, {}).get(app) or Buyer()

    def _user_of(self, session: str, user: str, app: str) -> Buyer:
        """Lists a session under its user. One that falls off the list is deleted, or a forget would miss it."""
        buyer = self._buyer_to_change(user, app)
        if session:
            self._buyer_to_change(session, app).user = user
            keys = list(dict.fromkeys([session, *buyer.sessions]))
            buyer.sessions = keys[:VISITS]
            self._delete_buyers(keys[VISITS:], app)
        return buyer

    def _delete_buyers(self, keys: list[str], scope: str) -> None:
        self._load_buyers(keys)
        for key in keys:
            for app in [app for app in self._buyers[key] if scope in (app, EVERY_APP)]:
                self._changed_buyers.add(key)
                gone = self._buyers[key].pop(app)
                self._delete_buyers(gone.sessions, app)
                if gone.user:
                    self._buyer(gone.user, app).drop_session(key)
                    self._changed_buyers.add(gone.user)

    def _load_buyers(self, keys: Iterable[str]) -> None:
        missing = list({key for key in keys if key and key not in self._buyers})
        for key, raw in zip(missing, self._fetch(missing), strict=True):
            self._buyers[key] = BUYER_CODEC.read(raw) or {}

    def _buyer_to_change(self, key: str, app: str) -> Buyer:
        self._load_buyers([key])
        self._changed_buyers.add(key)
        return self._buyers[key].setdefault(app, Buyer())

    def _apply(self, commands: Sequence[Command]) -> Iterator[None]:
        for command in commands:
            if isinstance(command, Forget) and command.buyer:
                self._delete_buyers([command.buyer], command.app)
        early = self._checkpoint.early
        early[:] = [one for one in early if not self._commands.forgets_outcome(one)]
        yield from ()

    def _restore(self, command: Import, parts: Iterator[ImportPart]) -> Iterator[None]:
        app = command.app
        values = {key: value for part in parts for key, value in part}
        if self._topology.ranker_partition(app) == self._partition and (values or not command.merge):
            self._rankers.pop(app, None)
            keys = ranker_key(app), weights_key(app), app_rates_key(app)
            self._imported |= {key: values.get(key, b"") for key in keys}
            yield

    def _fetch(self, keys: list[str]) -> list[bytes | None]:
        return self._store.fetch([Address("owned", self._name, key) for key in keys]) if keys else []


def _buyer_keys(outcome: SessionOutcome) -> tuple[str, str]:
    return buyer_key("session", outcome.session), outcome.user and buyer_key("user", outcome.user)
