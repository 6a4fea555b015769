"""Everything learned about one query, and when its goals are published.

A query's impressions are gathered for a tick of event time, and equal ones are then learned once, with a weight.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from models.apps import QueryLine
from models.drift.monitor import DriftMonitor, MonitorState
from models.goals.app import AppStats
from models.goals.describe import describe, differ, with_variants_joined
from models.goals.history import History, service_level
from models.goals.method import NO_FEEDBACK, Feedback, MethodContext, open_method
from models.goals.results import ResultTable, Showing, TextLookup
from models.goals.settings import GoalSettings
from models.goals.view import GoalView
from models.impressions import ClosedImpression, PastImpression
from models.keys import digest, fingerprint, name_hash, next_version
from models.options import MINUTE
from models.quota import USER_BURST
from models.ranking.encoders.base import Encoder
from models.records import Basis, Goal
from models.spans import ALWAYS, Spans
from models.text.terms import terms

_REMEMBERED_SESSIONS: Final = 2000
_DECAYS_A_HALF_LIFE: Final = 16
_CHECKS_A_MEMORY: Final = 8
_TICK_MS: Final = 5 * MINUTE
# A drift alert waits for its tick to end. On the demo's simulated traffic this many delayed it by 3%, and 250 by 85%.
_IMPRESSIONS_A_TICK: Final = 16
# However busy a query is, its goals are checked only once a tick, when it has this many sessions. With fewer, waiting
# delayed the proof of a simulated split.
_SETTLED_SESSIONS: Final = 60
_RELABEL_GROWTH: Final = 3
_EARLIER_RESULTS: Final = 10
_HANDOVER_SESSIONS: Final = 200
_RESUME_SESSIONS: Final = 40
_RARE_CLICKS: Final = 6


class RareQuery(Struct, tag=0, array_like=True, gc=False):
    """A query that too few people have clicked on. It gets these few bytes of hashes, and no model.

    Most queries never get further. One that a single person typed may identify them, so its text is not kept.
    """

    last_ms: int
    clicked: list[int]
    """The results that were clicked on its first impression."""
    people: list[int] = []
    """Who made each impression that is kept."""
    clicked_later: list[list[int]] = []
    sessions: int = 1

    @classmethod
    def of(cls, closed: ClosedImpression, time_ms: int) -> "RareQuery":
        return cls(time_ms, _clicked(closed), [closed.person()])

    def is_shared_with(self, closed: ClosedImpression) -> bool:
        """Whether, with this impression, enough people have used the query for its text to be kept."""
        people = {*self.people, closed.person()}
        named = sum(person < 0 for person in people)
        # One named user and one anonymous session may be one person, before and after logging in.
        return named > 1 or len(people) - named > 1

    def add(self, closed: ClosedImpression, time_ms: int) -> None:
        self.sessions += 1
        self.last_ms = max(self.last_ms, time_ms)
        if self.people.count(person := closed.person()) < USER_BURST:
            self.people.append(person)
            self.clicked_later.append(_clicked(closed))


class QueryState(Struct, tag=1, array_like=True):
    last_ms: int
    decayed_ms: int
    results: ResultTable
    view: GoalView
    sessions: int = 0
    """Feedback sessions, with those that the quota turned away."""
    learned: int = 0
    checked: int = 0
    """`learned` when the goals were last looked at."""
    recent: float = 0.0
    """`learned`, decayed."""
    goals_born: int = 0
    method: str = ""
    method_state: bytes = b""
    monitor: MonitorState = field(default_factory=MonitorState)
    history: History = field(default_factory=History)
    handover: int = 0
    """After a change of method, the published goals stand until `learned` reaches this."""
    relabel_at: int = 0
    checked_ms: int = 0
    tick_ms: int = 0
    """When the present tick began, by the times at which impressions close."""
    tick: list[Showing] = []
    """Its impressions that are still to be learned. The counts above include them."""

    def for_serving(self, with_moves: bool = True) -> GoalView:
        """The published goals, with what changes too often to publish."""
        return replace(self.view.as_edited(), sessions=self.sessions, usage=self.results.usage(with_moves))

    def shrink(self) -> bool:
        """Gives up its least used results, for when their ids are very long. Returns whether it had any to spare."""
        if (count := len(self.results.by_id)) <= 2:
            return False
        self.results.evict(count)
        known = self.results.by_id
        view = self.view
        view.goals = [replace(goal, results=[name for name in goal.results if name in known]) for goal in view.goals]
        view.unwanted = [name for name in view.unwanted if name in known]
        return True

    def line(self) -> QueryLine:
        """For an overview."""
        recent = self.history.recent().with_merges(self.view.merged_into)
        goals = [service_level(goal, recent, self.results) for goal in self.view.as_edited().goals]
        since_ms = recent.start_ms or self.last_ms
        return QueryLine(self.view.query, self.sessions, goals, recent.sessions, since_ms, self.last_ms)


class AppWide(NamedTuple):
    """What an app's queries share."""

    click_stats: AppStats
    encoder: Callable[[], Encoder | None]
    run_length: Callable[[], float] = lambda: math.inf
    """The clicked impressions that should pass between false drift alerts."""
    active: Spans = ALWAYS


class Arrival(Struct, gc=False):
    """How an impression has reached its query."""

    time_ms: int
    """When it was shown, unless a wrong clock has stamped it."""
    closed_ms: int
    paced_ms: int
    """The time by which its sender's quota counts it."""
    is_behind: bool = False
    """It came well after later impressions of its app."""
    feeds_drift: bool = True

    @classmethod
    def at(cls, time_ms: int) -> "Arrival":
        return cls(time_ms, time_ms, time_ms)


class QueryModel:
    def __init__(self, settings: GoalSettings, app: AppWide, state: QueryState) -> None:
        self._settings = settings
        self._app_stats = app.click_stats
        self._elapsed_ms = app.active.elapsed_ms
        self.state = state
        results = state.results
        query = state.view.query
        context = MethodContext(
            lambda: results.vectors(query), app.click_stats, settings, lambda: results.embeddings(app.encoder())
        )
        if state.method != settings.goal_method:
            # Another method starts afresh. The published goals stand until it can take over their ids.
            wanted = max(min(int(state.recent), _HANDOVER_SESSIONS), settings.min_query_sessions)
            state.checked = state.handover = max(state.handover, state.learned + wanted * bool(state.method))
            state.method = settings.goal_method
            state.method_state = b""
            state.recent = 0.0
        self.method = open_method(context, state.method_state)
        self.monitor = DriftMonitor(state.monitor, self.method, state.view, results, app.run_length)

    @classmethod
    def start(
        cls, settings: GoalSettings, app: AppWide, rare: RareQuery, closed: ClosedImpression, look_up: TextLookup
    ) -> "QueryModel":
        """Learns the earlier clicks too. This impression gives back the text of the results that they were on."""
        view = GoalView(closed.app, closed.impression.query)
        model = cls(settings, app, QueryState(rare.last_ms, rare.last_ms, ResultTable(), view, sessions=rare.sessions))
        shown = list(map(name_hash, closed.impression.results))
        for hashes in (rare.clicked, *rare.clicked_later):
            clicked = [position for position, result in enumerate(shown) if result in hashes]
            model._gather(closed, clicked, look_up, Arrival.at(rare.last_ms))
            model._learn_tick()
        return model

    def snapshot(self) -> QueryState:
        self.state.method_state = self.method.snapshot()
        self.state.monitor = self.monitor.snapshot()
        return self.state

    def learn(self, closed: ClosedImpression, arrival: Arrival, look_up: TextLookup, is_repeat: bool) -> bool:
        """Returns whether the published goals have changed."""
        state = self.state
        state.sessions += bool(closed.clicks)
        time_ms = arrival.time_ms
        if time_ms > state.last_ms:
            state.last_ms = time_ms
        elif arrival.is_behind and self._has_decayed_away(closed, time_ms):
            if closed.clicks and state.view.goals:
                self._add_to_history(closed, closed.clicked_positions(), time_ms)
            return False
        if is_new_tick := abs(arrival.closed_ms - state.tick_ms) >= _TICK_MS:
            self._learn_tick()
            state.tick_ms = arrival.closed_ms
            self._catch_up_on_decay()
        self._gather(closed, closed.clicked_positions(), look_up, arrival, is_repeat)
        # A tick's first impression does not wait, so none of a quiet query's do. A new result may need room at once.
        if is_new_tick or state.results.has_grown or len(state.tick) >= _IMPRESSIONS_A_TICK:
            self._learn_tick()
        return bool(closed.clicks) and self._is_due() and self.check()

    def allow_for_outage(self, since_ms: int) -> None:
        self.monitor.allow_for_outage(since_ms, len(self.state.tick))

    def _is_due(self) -> bool:
        """Checks get rarer as evidence grows, so that a busy query costs little."""
        state = self.state
        since = state.learned - state.checked
        has_waited = state.recent < _SETTLED_SESSIONS or state.last_ms >= state.checked_ms + _TICK_MS
        return since > 0 and ((has_waited and since >= state.recent / _CHECKS_A_MEMORY) or self.method.needs_refit)

    def check(self, final: bool = False) -> bool:
        """Returns whether the published goals have changed. A `final` check publishes even a small change."""
        state = self.state
        view = state.view
        self._learn_tick()
        if state.learned < self._settings.min_query_sessions or (final and view.sessions == state.sessions):
            return False
        if state.learned < state.handover:
            # A new method has too little evidence to overrule the published goals, even at the end of a log.
            return False
        self._decay()
        state.checked = state.learned
        state.checked_ms = state.last_ms
        self.method.refresh(final)
        results = state.results
        # Clicks move between a goal's results, so its label is looked at again as the sessions grow.
        if relabel := final or state.learned >= state.relabel_at:
            state.relabel_at = state.learned + int(_RELABEL_GROWTH * state.recent)
            clicks = {name: known.clicks for name, known in results.by_id.items()}
            self._app_stats.note_query(terms(view.query, results.language(view.query)), clicks)
        clusters = self.method.clusters()
        if not self.method.is_proven:
            clusters = with_variants_joined(clusters, results, view.query)
        searched = self._app_stats.is_searched
        goals = describe(clusters, view, results, self._settings, self._new_goal_id, searched, relabel)
        basis: Basis = "clicks" if len(goals) < 2 or self.method.is_proven else "clicked_text"
        changed = basis != view.basis or differ(view.goals, goals, state.recent) or bool(final and goals)
        if changed:
            self._keep_former_labels(goals)
            view.publish(goals, {slot for cluster in clusters for slot in cluster.members}, results)
            view.basis = basis
            view.sessions = state.sessions
            view.version = next_version(view.version, state.last_ms)
        self.monitor.follow(view.goals)
        return changed

    def _gather(
        self,
        closed: ClosedImpression,
        clicked: list[int],
        look_up: TextLookup,
        arrival: Arrival,
        is_repeat: bool = False,
    ) -> None:
        state = self.state
        earlier = self._earlier(closed.history) if clicked and closed.history else NO_FEEDBACK
        state.tick.append(state.results.showing(closed, clicked, look_up, earlier))
        if clicked:
            if state.view.goals:
                self._add_to_history(closed, clicked, arrival.time_ms)
            self.monitor.note(arrival.closed_ms, is_repeat or not arrival.feeds_drift)
            state.learned += 1
            state.recent += 1

    def _learn_tick(self) -> None:
        state = self.state
        if not (tick := state.tick):
            return
        state.tick = []
        distinct = Counter(tick)
        state.results.count(distinct, self._app_stats.propensity())
        if clicked := {one: (one.pattern(), one.earlier) for one in distinct if one.clicked}:
            impressions = list(filter(None, map(clicked.get, tick)))
            self.method.learn_many(impressions)
            self.monitor.update([pattern for pattern, _ in impressions])

    def _keep_former_labels(self, goals: list[Goal]) -> None:
        view = self.state.view
        labels = {goal.id: view.label_of(goal) for goal in goals}
        if former := {goal.id: label for goal in view.goals if (label := view.label_of(goal)) != labels.get(goal.id)}:
            self.state.history.keep_labels(former)

    def _has_decayed_away(self, closed: ClosedImpression, time_ms: int) -> bool:
        """Weights are whole, so a late impression is learned with the chance that its weight would be by now."""
        weight = 0.5 ** (self._elapsed_ms(time_ms, self.state.decayed_ms) / self._settings.goal_half_life_ms)
        return bool(fingerprint(closed.session, closed.impression.id, time_ms) / 2**64 >= weight)

    def _add_to_history(self, closed: ClosedImpression, clicked: list[int], time_ms: int) -> None:
        goal = self.state.view.goal_with_most([closed.impression.results[position] for position in clicked])
        self.state.history.add(time_ms, goal, closed.is_satisfied())

    def _earlier(self, history: Sequence[PastImpression]) -> Feedback:
        slots = self.state.results.slots
        pooled = self._settings.pseudo_document_scope == "session"
        clicked = slots([name for past in history for name in past.clicked()])
        if not (clicked or pooled):
            return NO_FEEDBACK
        skipped = slots([name for past in history for name in past.skipped()]) if pooled else ()
        return Feedback(clicked[-_EARLIER_RESULTS:], skipped[-_EARLIER_RESULTS:])

    def _catch_up_on_decay(self) -> None:
        state = self.state
        if self._elapsed_ms(state.decayed_ms, state.last_ms) > self._settings.goal_half_life_ms / _DECAYS_A_HALF_LIFE:
            before = state.recent
            self._decay()
            if state.recent < before / 4:
                # After a long pause the first few sessions outweigh the past, but are too few to overrule it.
                state.checked = max(state.checked, state.learned + min(int(before), _RESUME_SESSIONS))

    def _decay(self) -> None:
        state = self.state
        factor = 0.5 ** (self._elapsed_ms(state.decayed_ms, state.last_ms) / self._settings.goal_half_life_ms)
        # A busy query need not remember as long as a quiet one.
        factor = min(factor, _REMEMBERED_SESSIONS / max(state.recent, 1))
        state.decayed_ms = state.last_ms
        state.recent *= factor
        state.results.decay(factor)
        self.method.decay(factor)

    def _new_goal_id(self) -> str:
        # With the time in it, an id is not used again even after the query's state has expired.
        state = self.state
        state.goals_born += 1
        return "g" + digest(state.view.app, state.view.query, state.last_ms, state.goals_born)[:11]


def _clicked(closed: ClosedImpression) -> list[int]:
    return [name_hash(closed.impression.results[position]) for position in closed.clicked_positions()[:_RARE_CLICKS]]
