"""The queries stage: learns goals from closed impressions, makes the ranker's examples, and raises alerts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Final

from msgspec.structs import replace

from models.apps import AppState, quality_alert
from models.events import NEVER
from models.failing import Demand, Outcomes
from models.goals.learner import GoalLearner, Query
from models.goals.query import Arrival, QueryModel
from models.goals.view import GoalView
from models.impressions import ClosedImpression, SessionOutcome, Visit
from models.keys import app_scope, name_key
from models.options import MINUTE
from models.ranking.encoders.base import Encoder
from models.records import DriftAlert
from models.spans import SILENCE_MS
from models.tally import Occurrence
from models.text.terms import plain
from models.watermarks import Watermark
from streams.encoders.library import Encoders
from streams.stages.base import InnerStage, Output, TaskContext
from streams.stages.examples import ExampleMaker
from streams.stages.query_cache import QueryCache
from streams.stages.texts import TextReader
from streams.state.commands import EVERY_APP, Command, EditGoal, Forget, Freeze, Import, MergeGoals, Reset
from streams.state.messages import (
    Addressed,
    Envelope,
    RepartitionWriter,
    RoutedExample,
    RoutedFirstClick,
    RoutedImpression,
    RoutedTraffic,
    ToQueries,
)
from streams.state.schema import (
    GOALS_CODEC,
    GOALS_PREFIX,
    QUERY_CODEC,
    QUERY_PREFIX,
    ImportPart,
    QueriesCheckpoint,
    pack,
)
from streams.state.store import Changes

_KEYS_A_COMMIT: Final = 1000
_UNCOMMITTED_QUERIES: Final = 5000
_SHOWN_RESULTS: Final = 10
_SHOWN_CHARS: Final = 100
# Drift tests can bear impressions that are this far out of order.
_BEHIND_MS: Final = 10 * MINUTE


class QueriesStage(InnerStage[ToQueries, QueriesCheckpoint]):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, QueriesCheckpoint)
        settings = self._settings
        keep_ms = settings.retention.query_retention_ms
        self._watermarks.expect([str(source) for source in self._topology.session_tasks()])
        self._alerts = self._checkpoint.alerts
        self._texts = TextReader(self._store)
        self._goal_encoders = Encoders([name] if (name := settings.goals.goal_encoder) else [])
        self._to_ranker = RepartitionWriter[RoutedExample](self._name, "ranker", self._topology.ranker)
        self._learner = GoalLearner(settings.goals, keep_ms, self._goal_encoder, self._run_length)
        self._cache = QueryCache(self._name, self._store, self._learner, settings, self.status)
        self._silence_ms = min(SILENCE_MS, keep_ms)
        self.examples = ExampleMaker(self._cache, self._learner, self._store, settings, self._texts)

    @property
    def uncommitted(self) -> int:
        """How many queries are held in memory until the next commit."""
        return len(self._learner.changed)

    def count_only(self) -> None:
        """From now on it counts what would teach goals, and learns none."""
        self._learner.only_counts = True

    def propensity(self, app: str) -> list[float]:
        return list(self._cache.fading(app).propensity)

    def process(self, envelopes: Iterable[Envelope[ToQueries]]) -> Iterator[None]:
        self._texts.refresh()
        for envelope in envelopes:
            # One round trip loads the queries of the whole envelope.
            self._cache.load({name for record in envelope.records if (name := record.query_name())})
            for record in self._new_records(envelope):
                try:
                    if type(record) is RoutedImpression:
                        self._take_impression(record)
                    elif type(record) is RoutedFirstClick:
                        self._take_first_click(record)
                    elif type(record) is RoutedTraffic:
                        self._take_traffic(record)
                    else:
                        self._take_outcome(replace(record.outcome, closed_ms=record.clock_ms))
                except Exception as error:
                    self.set_aside(envelope.source, record, error)
                if self._alerts.held:
                    self._announce(self._alerts.release(self._cache.app, record.clock_ms))
            has_ended = self._update_clock(envelope)
            for model in self._learner.finish() if has_ended else ():
                self._publish(model.state.view)
            for model in self._learner.models.values() if has_ended else ():
                self._hold_alerts(model, model.state.last_ms, self.clock_ms)
            self._announce(self._alerts.release(self._cache.app, self.clock_ms, everything=has_ended))
            if self.uncommitted > _UNCOMMITTED_QUERIES:
                yield

    def take_output(self, broadcast: bool = False) -> Output:
        self._records[:0] = self._checkpoint.unpublished
        self._checkpoint.unpublished = []
        return super().take_output(broadcast)

    def take_changes(self) -> Changes:
        self._cache.flush(self._checkpoint.new_queries.per_day())
        self._delete(self._cache.expired())
        writes = self._cache.take_writes(self.clock_ms)
        return Changes(pack(self._checkpoint), self._packed_status(), owned=writes)

    # Learning

    def _redact(self, record: ToQueries) -> bool:
        if not (is_kept := super()._redact(record)) and type(record) is RoutedImpression:
            self._count_unused(record.impression, "erased")
        return is_kept

    def _take_impression(self, routed: RoutedImpression) -> None:
        closed = routed.impression
        shown = closed.impression
        is_trainable = closed.is_trainable()
        teaches_ranking = closed.teaches_ranking()
        is_search = bool(shown.query) and not (shown.offset or shown.sorted_or_filtered)
        if not (is_trainable or teaches_ranking or is_search):
            return
        app = self._cache.app(closed.app)
        if app.frozen or app.is_imported(shown.time_ms):
            self.counts["paused_pages"] += is_trainable and app.frozen
            self._count_unused(closed, "paused" if app.frozen else "erased")
            return
        arrival = self._arrival(app, routed)
        now_ms = routed.clock_ms or NEVER
        last_ms = max(closed.clicks[-1].time_ms, shown.time_ms) if closed.clicks else shown.time_ms
        # An import skips events up to `seen_ms`, so a time far ahead of the clock must not set it.
        if app.seen_ms < last_ms <= now_ms + self._settings.session.session_timeout_ms:
            app.seen_ms = last_ms
        name = closed.query_name()
        if not (closed.clicks or is_search or name in self._learner.models):
            return
        if name not in self._learner.queries:
            self._checkpoint.new_queries.add(arrival.time_ms)
        if is_trainable and closed.clicks and arrival.feeds_drift:
            self._checkpoint.rate.add(arrival.time_ms)
        if not (query := self._learner.admit(name, closed, arrival)):
            self.counts["capped_pages"] += is_trainable
            self._count_unused(closed, "capped")
            return
        if is_search:
            self._count_search(app, query, closed, arrival.time_ms)
        if teaches_ranking and (made := self.examples.take(closed, query.rates, arrival)):
            made.closed_ms = routed.clock_ms
            self._send_to_ranker(closed.app, RoutedExample(self._next_seq(), made))
        if is_trainable:
            self._learn_goals(query, closed, arrival, routed.clock_ms)
        if (model := self._learner.models.get(name)) and model.monitor.changes:
            self._hold_alerts(model, min(last_ms, now_ms), routed.clock_ms)

    def _arrival(self, app: AppState, routed: RoutedImpression) -> Arrival:
        """It is learned at its own time, so that a backlog decays as it would have live. A wrong clock ages nothing."""
        closed = routed.impression
        now_ms = routed.clock_ms or NEVER
        time_ms = min(closed.impression.time_ms, now_ms)
        closed_ms = min(routed.due_ms, now_ms)
        app.active.add(time_ms, time_ms, self._silence_ms)
        is_behind = closed.is_late and closed_ms < app.clicked_ms - _BEHIND_MS
        if closed.clicks and closed_ms > app.clicked_ms:
            app.clicked_ms = closed_ms
        # An untrusted sender could get round the limits by giving false times, so its time is the clock's.
        paced_ms = routed.clock_ms if closed.client else time_ms
        feeds_drift = not is_behind and self._is_sound(app, closed.impression.query, time_ms)
        return Arrival(time_ms, closed_ms, paced_ms, is_behind, feeds_drift)

    def _count_search(self, app: AppState, query: Query, closed: ClosedImpression, time_ms: int) -> None:
        app.outcomes = app.outcomes.at(time_ms, app.active)
        app.outcomes.add(closed)
        demand = query.demand = query.demand or Demand(Outcomes())
        if demand.add(closed, time_ms, app.active) and demand.evidence:
            results = closed.impression.results[:_SHOWN_RESULTS]
            texts = self._texts.texts(closed.app, closed.impression, range(len(results)))
            titles = [plain(texts[n].title)[:_SHOWN_CHARS] if n in texts else "" for n in range(len(results))]
            demand.evidence.shown = list(zip(results, titles, strict=True))

    def _learn_goals(self, query: Query, closed: ClosedImpression, arrival: Arrival, clock_ms: int) -> None:
        shown = closed.impression
        if closed.clicks:
            self.tally.count(closed.app, "taught_pages")
            if not query.goals:
                self.tally.note(closed.app, "clicked_queries", Occurrence(None, closed.session, shown))
        learned = state.learned if (state := query.state) else 0
        changed = self._learner.learn(closed, arrival, partial(self._texts.with_fields, closed.app, shown))
        if state := query.state:
            if learned < self._settings.goals.min_query_sessions <= state.learned:
                self.tally.count(closed.app, "busy_queries")
            if shown.as_sent:
                state.view.note_spellings(shown, state.results)
            if changed:
                self._publish(state.view, clock_ms)

    def _count_unused(self, closed: ClosedImpression, cause: str) -> None:
        """The sessions stage has counted the lists that could teach no goals anyway."""
        if closed.clicks and closed.is_trainable():
            self.tally.note(closed.app, f"unused_pages.{cause}", Occurrence(None, closed.session, closed.impression))

    def _is_sound(self, app: AppState, query: str, time_ms: int) -> bool:
        """Whether the app's traffic of this time may feed a drift test."""
        if not (outages := app.quality.outages):
            return True
        if time_ms >= outages[-1].from_ms and (model := self._learner.models.get((app.app, query))):
            model.allow_for_outage(outages[-1].from_ms)
        return not app.quality.in_outage(time_ms)

    def _goal_encoder(self, app: str) -> Encoder | None:
        return next(iter(self._goal_encoders.current(app, self._store)), None)

    def _publish(self, view: GoalView, clock_ms: int | None = None) -> None:
        view.time_ms = max(self.clock_ms if clock_ms is None else clock_ms, view.time_ms)
        self.counts["goal_updates"] += 1
        self._records.append(view.update())

    # The ranker's part

    def _take_outcome(self, outcome: SessionOutcome) -> None:
        """A freeze stops what a session would teach, and the holdout goes on."""
        app = self._cache.app(outcome.app)
        if app.frozen:
            outcome.late_conversions = {}
            outcome.visit = outcome.visit and Visit([], outcome.visit.bought)
        if not app.is_imported(outcome.time_ms):
            self._send_to_ranker(outcome.app, RoutedExample(self._next_seq(), None, outcome))

    def _send_to_ranker(self, app: str, routed: RoutedExample) -> None:
        self._to_ranker.add(self._topology.ranker_partition(app), routed)

    def _take_envelopes(self, broadcast: bool) -> list[Addressed[Any]]:
        return self._to_ranker.take(Watermark(self.clock_ms, end=self._watermarks.end), broadcast)

    # Drift and data quality

    def _take_first_click(self, routed: RoutedFirstClick) -> None:
        click = routed.click
        model = self._learner.models.get(routed.query_name())
        app = self._cache.app(routed.app)
        if not model or app.frozen or app.is_imported(click.time_ms):
            return
        if self._is_sound(app, routed.query, click.time_ms):
            model.monitor.update_first_click(click)
            self._learner.changed.add(routed.query_name())
            self._hold_alerts(model, click.time_ms, routed.clock_ms)

    def _take_traffic(self, routed: RoutedTraffic) -> None:
        """Every task hears of all traffic, and finds an outage by itself. Only one of them reports on the app."""
        traffic = routed.traffic
        app = self._cache.app(traffic.app)
        if traffic.searches and traffic.time_ms <= routed.clock_ms:
            app.active.add(traffic.time_ms, traffic.time_ms, self._silence_ms)
        alarm = app.quality.update(traffic)
        if self._topology.summary_partition(app.app) == self._partition:
            app.summary.add_traffic(traffic)
            self._list_app(app.app, app.quality.outage() is not None)
            if alarm:
                self._announce([quality_alert(app.app, alarm, routed.clock_ms)])

    def _run_length(self) -> float:
        """Queries are spread evenly over the tasks, so this task's rate tells that of all."""
        budget = self._settings.goals.false_alerts_a_day
        return self._checkpoint.rate.per_day() * self._topology.queries / budget if budget else math.inf

    def _hold_alerts(self, model: QueryModel, clicked_ms: int, clock_ms: int) -> None:
        for change in model.monitor.take_changes():
            self._alerts.add(model.state.view, change, clicked_ms, clock_ms)

    def _announce(self, alerts: Iterable[DriftAlert]) -> None:
        for alert in alerts:
            name = alert.app, alert.query
            self._records.append(alert)
            self.counts["quality_alerts" if alert.trouble else "drift_alerts"] += 1
            self._cache.app(alert.app).summary.add_alert(alert)
            self._cache.load([name])
            if model := self._learner.models.get(name):
                model.state.history.mark(alert.time, alert.kind)
                self._learner.changed.add(name)

    # Operators' commands

    def _apply(self, commands: Sequence[Command]) -> Iterator[None]:
        for command in commands:
            match command:
                case Freeze():
                    self._freeze(command)
                case Forget(subject="user" | "session"):
                    for app in self.status.apps:
                        if command.app in (app, EVERY_APP):
                            self._cache.app(app).summary.sessions.clear()
                case Forget() | Reset() if command.app != EVERY_APP:
                    self._delete_query(command)
                case EditGoal() | MergeGoals() if state := (
                    query := self._cache.take_out(command.app, command.key)
                ).state:
                    if isinstance(command, EditGoal):
                        state.view.edit(command.goal, command.label, command.hidden)
                        self._cache.app(command.app).summary.relabel(state.view, command.goal)
                    else:
                        state.view.merge(command.goal, command.into)
                    self._publish(state.view)
                    self._cache.write(command.app, command.key, query)
        yield from ()

    def _freeze(self, command: Freeze) -> None:
        if command.app == EVERY_APP:
            self.status.freezes_new_apps = command.frozen
        for app in self._cache.every_app() if command.app == EVERY_APP else [self._cache.app(command.app)]:
            app.frozen = command.frozen

    def _delete_query(self, command: Forget | Reset) -> None:
        state = self._cache.take_out(command.app, command.key).state
        if state and isinstance(command, Reset):
            self._retract(state.view)
        self._delete({command.key})
        self._cache.app(command.app).summary.drop_queries(lambda query: name_key(command.app, query) == command.key)
        self._alerts.held = [held for held in self._alerts.held if name_key(held[1].app, held[1].query) != command.key]

    def _delete(self, keys: set[str]) -> None:
        if keys:
            self._cache.drop(lambda name: name_key(*name) in keys)
        for key in keys:
            self._cache.delete(key)

    def _restore(self, command: Import, parts: Iterator[ImportPart]) -> Iterator[None]:
        """An import that is cut short can be done again."""
        app = command.app
        self._cache.drop(lambda name: name[0] == app)
        replaced = {
            key.removeprefix(GOALS_PREFIX): GoalView(view.app, view.query, view.version, view.time_ms)
            for key, raw in self._store.scan(self._name, GOALS_PREFIX + app_scope(app))
            if (view := GOALS_CODEC.decode(raw)).version
        }
        for span in command.active:
            self._cache.app(app).active.add(*span)
        imported = set()
        for part in parts:
            for stored_key, raw in part:
                key = stored_key.removeprefix(QUERY_PREFIX)
                if key == stored_key:
                    yield
                    self._cache.drop_app(app)
                    self._cache.values.write(key, raw)
                elif ("query", key) not in self._commands.forgotten:
                    self._import_query(app, key, QUERY_CODEC.decode(raw), replaced.get(key))
                    imported.add(key)
            yield
        if not command.merge:
            yield from self._delete_others(app, imported, replaced)
        state = self._cache.app(app)
        state.imported_from_ms = command.from_ms
        state.imported_ms = command.learned_ms
        state.seen_ms = max(state.seen_ms, command.learned_ms)
        self._list_app(app, state.quality.outage() is not None)

    def _import_query(self, app: str, key: str, query: Query, replaced: GoalView | None) -> None:
        if (line := query.line()) and self._commands.forgets(app, 0, query=line.query):
            return
        if query.state is None:
            self._cache.delete(key)
            self._retract(replaced)
        elif (view := query.state.view).version or replaced:
            # Whoever reads goal-updates keeps the highest version, so a rollback must go forward.
            view.version = max(view.version, (replaced or view).version) + 1
            self._publish(view)
        self._cache.write(app, key, query)

    def _delete_others(self, app: str, kept: set[str], replaced: dict[str, GoalView]) -> Iterator[None]:
        stored = {
            key.removeprefix(QUERY_PREFIX) for key, _ in self._store.scan(self._name, QUERY_PREFIX + app_scope(app))
        }
        for number, key in enumerate(sorted(stored - kept), 1):
            self._cache.delete(key)
            self._retract(replaced.get(key))
            if not number % _KEYS_A_COMMIT:
                yield
        self._cache.app(app).summary.drop_queries(lambda query: name_key(app, query) not in kept)

    def _retract(self, view: GoalView | None) -> None:
        if view and view.version:
            self._publish(GoalView(view.app, view.query, view.version + 1, view.time_ms))
