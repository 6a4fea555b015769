"""The queries stage: makes the ranker's examples, feeds pages to the goal learner, and raises alerts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Final

import msgspec

from models.apps import AppState, quality_alert
from models.arrays import Floats
from models.drift.monitor import ImpressionRate
from models.events import NEVER
from models.goals.learner import GoalLearner, teaches
from models.goals.query import QueryModel
from models.goals.view import GoalView
from models.keys import name_key
from models.pages import Page
from models.ranking.encoders.base import Encoder
from models.ranking.examples import BURST, Sampler, example, outcome
from models.records import DriftAlert, Source
from streams.encoders.library import Encoders
from streams.formats.validate import reject
from streams.stages.alerts import HeldAlerts
from streams.stages.base import Stage, Start, pack
from streams.stages.examples import page_features
from streams.stages.messages import ClosedPage, Counted, Envelope, Glimpse, Hop, Inbox, Sampled, ToQueries
from streams.stages.orders import Forget, Import, Order
from streams.stages.query_orders import QueryOrders
from streams.stages.query_states import QueryStates
from streams.stages.staging import Part
from streams.stages.texts import TextReader
from streams.stages.watermarks import Mark, Watermark
from streams.stores.base import Changes

_APPS_LISTED: Final = 100


class _State(msgspec.Struct, array_like=True, gc=False):
    inbox: Inbox
    sampler: Sampler = msgspec.field(default_factory=Sampler)
    examples_sent: int = 0
    pace: ImpressionRate = msgspec.field(default_factory=ImpressionRate)
    alerts: HeldAlerts = msgspec.field(default_factory=HeldAlerts)


class QueriesStage(Stage):
    def __init__(self, start: Start) -> None:
        super().__init__(start)
        settings = self._settings
        self._texts = TextReader(self._store)
        self._goal_encoders = Encoders([name] if (name := settings.goals.goal_encoder) else [])
        self._hop: Hop[Sampled] = Hop(self._name, self._topology.ranker)
        self._state = start.decoded(_State) or _State(Inbox(Watermark()))
        self._inbox = self._state.inbox
        self._inbox.watermark.expect([str(source) for source in self._topology.session_tasks()])
        self._burst_ms = BURST * settings.ranking.example_every_ms // self._topology.queries
        keep_ms = settings.retention.query_retention_ms
        self._learner = GoalLearner(settings.goals, keep_ms, self.counts, self._goal_encoder, self._run_length)
        self._states = QueryStates(self._name, self._store, self._learner, keep_ms)
        self._obeying = QueryOrders(self._states, self._orders, self._publish)

    @property
    def clock_ms(self) -> int:
        return self._inbox.watermark.clock_ms

    @property
    def uncommitted(self) -> int:
        """How many queries are held in memory until the next commit."""
        return len(self._learner.changed)

    def view(self, app: str, query: str) -> GoalView:
        """What serving would read of a query, were it committed now."""
        self._states.load([(app, query)])
        model = self._learner.models.get((app, query))
        return model.state.for_serving() if model else GoalView(app, query)

    def propensity(self, app: str) -> list[float]:
        self._states.app(app)
        return self._learner.click_stats[app].propensity()

    def process(self, envelopes: Iterable[Envelope[ToQueries]]) -> None:
        self._texts.refresh()
        watermark, alerts = self._inbox.watermark, self._state.alerts
        fresh = [(envelope, self._inbox.fresh(envelope)) for envelope in envelopes]
        self._states.load({name for _, records in fresh for record in records if (name := record.query_name())})
        for envelope, records in fresh:
            for record in records:
                self.pause()
                try:
                    if type(record) is ClosedPage:
                        self._take_page(record)
                    elif type(record) is Glimpse:
                        self._take_glimpse(record)
                    else:
                        self._take_traffic(record)
                except Exception as error:
                    app, about = record.about()
                    source = Source(topic=envelope.source, offset=record.seq)
                    self._records.append(reject(self._fault(error), about, source, record.clock_ms, app))
                if alerts.held:
                    self._announce(alerts.release(self._states, record.clock_ms))
            if envelope.mark:
                ended = watermark.update(envelope.source, envelope.mark, self._settings.clock.idle_after_ms)
                for model in self._learner.finish() if ended else ():
                    self._publish(model.state.view)
                self._announce(alerts.release(self._states, self.clock_ms, everything=bool(ended)))

    def take_changes(self) -> Changes:
        self._state.sampler.forget_full(self.clock_ms)
        return Changes(pack(self._state), self._status(), owned=self._states.take_writes(self.clock_ms))

    def _obey(self, orders: Sequence[Order]) -> None:
        for order in orders:
            self._obeying.obey(order)
        gone = {order.key for order in orders if isinstance(order, Forget) and order.subject == "query"}
        alerts = self._state.alerts
        alerts.held = [held for held in alerts.held if name_key(held[1].app, held[1].query) not in gone]

    def _restore(self, order: Import, parts: Iterator[Part]) -> Iterator[None]:
        yield from self._obeying.restore(order, parts, self._store, self._name)
        self._list(self._states.app(order.app))

    def _take_envelopes(self, broadcast: bool) -> list[tuple[str, int, Envelope[Any]]]:
        return self._hop.take("ranker", Mark(self.clock_ms, close=self._inbox.watermark.closed), broadcast)

    def _take_page(self, closed: ClosedPage) -> None:
        page, shown = closed.page, closed.page.impression
        if not teaches(page):
            return
        # Its own time, so that a backlog fades as it would have live; but a wrong clock must age nothing.
        now_ms = closed.clock_ms or NEVER
        app, time_ms = self._states.apps[page.app], shown.time_ms if shown.time_ms < now_ms else now_ms
        if not self._may_learn(app, shown.query, page.session, page.user, shown.time_ms):
            self.counts["paused_pages"] += app.is_paused(shown.time_ms)
            return
        last_ms = page.clicks[-1].time_ms if page.clicks else shown.time_ms
        app.seen_ms = max(app.seen_ms, shown.time_ms, last_ms)
        sampled = self._state.sampler.has_room(page.app, time_ms, self._burst_ms)
        if (sampled or shown.arm) and app.may_teach_ranker(page, time_ms):
            self._send_example(page, time_ms, sampled)
        if page.clicks:
            self._state.pace.add(time_ms)
        look_up = partial(self._texts.texts, page.app, shown)
        if changed := self._learner.learn(page, time_ms, look_up, closed.due_ms if closed.due_ms < now_ms else now_ms):
            self._publish(changed.state.view, closed.clock_ms)
        if (model := self._learner.models.get((page.app, shown.query))) and model.monitor.changes:
            self._hold_alerts(model, min(last_ms, now_ms), closed.clock_ms)

    def _take_glimpse(self, glimpse: Glimpse) -> None:
        click, name = glimpse.click, (glimpse.app, glimpse.query)
        model, (session, user, _) = self._learner.models.get(name), click.who
        if model and self._may_learn(self._states.apps[glimpse.app], glimpse.query, session, user, click.time_ms):
            model.monitor.update_first_click(click)
            self._learner.changed.add(name)
            self._hold_alerts(model, click.time_ms, glimpse.clock_ms)

    def _take_traffic(self, counted: Counted) -> None:
        """Every task hears of all traffic, and pauses by itself. One of them speaks for the app."""
        traffic = counted.traffic
        app = self._states.app(traffic.app)
        alarm = app.quality.update(traffic)
        if self._topology.board_partition(app.app) == self._partition:
            app.board.add_traffic(traffic)
            self._list(app)
            if alarm:
                self._announce([quality_alert(app.app, alarm, counted.clock_ms)])

    def _may_learn(self, app: AppState, query: str, session: str, user: str, time_ms: int) -> bool:
        orders = self._orders
        if time_ms <= app.imported_ms or app.is_paused(time_ms):
            return False
        if app.quality.outages and (model := self._learner.models.get((app.app, query))):
            outage = app.quality.outages[-1]
            if time_ms >= outage.until_ms:
                model.monitor.allow_for_outage(outage.from_ms)
        return not orders.forgotten or not (
            orders.forgets("query", app.app, query, time_ms) or orders.forgets_person(app.app, session, user, time_ms)
        )

    def _list(self, app: AppState) -> None:
        listed = self.status.apps
        if app.app in listed or len(listed) < _APPS_LISTED:
            listed[app.app] = app.quality.outage() is not None

    def _run_length(self) -> float:
        """Queries are spread evenly over the tasks, so this one's pace tells that of all."""
        budget = self._settings.goals.false_alerts_a_day
        return self._state.pace.per_day() * self._topology.queries / budget if budget else math.inf

    def _hold_alerts(self, model: QueryModel, clicked_ms: int, clock_ms: int) -> None:
        for change in model.monitor.changes:
            self._state.alerts.add(model.state.view, change, clicked_ms, clock_ms)
        model.monitor.changes.clear()

    def _announce(self, alerts: Iterable[DriftAlert]) -> None:
        for alert in alerts:
            self._records.append(alert)
            self.counts["quality_alerts" if alert.trouble else "drift_alerts"] += 1
            self._states.app(alert.app).board.add_alert(alert)
            self._states.load([name := (alert.app, alert.query)])
            if model := self._learner.models.get(name):
                model.state.history.mark(alert.time, alert.kind)
                self._learner.changed.add(name)

    def _send_example(self, page: Page, time_ms: int, sampled: bool) -> None:
        """Before the query learns from the page: afterwards its click rates would give the answer away."""
        app, state = page.app, self._state
        if sampled:
            state.sampler.take(app, time_ms, self._settings.ranking.example_every_ms)

            def features() -> Floats:
                model = self._learner.models.get((app, page.impression.query))
                view = model.state.for_serving(with_moves=False) if model else GoalView(app, page.impression.query)
                return page_features(page, view, self._store, self._texts, self._settings.ranking)

            made = example(page, self._learner.click_stats[app].propensity(), features)
        else:
            made = outcome(page)
        self._hop.add(self._topology.ranker_partition(app), Sampled(state.examples_sent, made))
        state.examples_sent += 1

    def _goal_encoder(self, app: str) -> Encoder | None:
        return next(iter(self._goal_encoders.current(app, self._store)), None)

    def _publish(self, view: GoalView, clock_ms: int | None = None) -> None:
        view.time_ms = max(self.clock_ms if clock_ms is None else clock_ms, view.time_ms)
        self.counts["goal_updates"] += 1
        self._records.append(view.update())
