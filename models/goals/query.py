"""Everything learned about one query, and when its goals are published."""

import math
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from models.board import QueryLine
from models.drift.monitor import DriftMonitor, MonitorState
from models.goals.describe import describe, differ
from models.goals.history import History, service_level
from models.goals.method import NO_FEEDBACK, Feedback, MethodContext, open_method, pattern_of
from models.goals.mixture.click_model import ClickModelStats
from models.goals.quota import Quota
from models.goals.results import ResultTable, TextLookup
from models.goals.settings import GoalSettings
from models.goals.view import GoalView
from models.keys import digest, fingerprint, next_version
from models.pages import Page, PastPage, has_clicked_for
from models.ranking.encoders.base import Encoder

_REMEMBERED_SESSIONS: Final = 2000
_CHECKS_A_MEMORY: Final = 16
_EARLIER_RESULTS: Final = 10
_HANDOVER_SESSIONS: Final = 200
_RESUME_SESSIONS: Final = 40


class FirstSight(Struct, tag=0, array_like=True, gc=False):
    """Most queries are clicked on once and never again. They get these few bytes, not a model."""

    last_ms: int
    clicked: list[int]

    @classmethod
    def of(cls, page: Page, time_ms: int) -> "FirstSight":
        return cls(time_ms, [_short(page.impression.results[position]) for position in page.clicked_positions()[:6]])


class QueryState(Struct, tag=1, array_like=True):
    last_ms: int
    faded_ms: int
    results: ResultTable
    view: GoalView
    quota: Quota = field(default_factory=Quota)
    sessions: int = 0
    """Feedback sessions, with those that the quota turned away."""
    learned: int = 0
    checked: int = 0
    """`learned` when the goals were last looked at."""
    recent: float = 0.0
    """`learned`, faded."""
    goals_born: int = 0
    method: str = ""
    method_state: bytes = b""
    monitor: MonitorState = field(default_factory=MonitorState)
    history: History = field(default_factory=History)
    unclicked: Quota = field(default_factory=Quota)
    """Pages without a click lower click rates, so they have a quota too."""

    def for_serving(self, with_moves: bool = True) -> GoalView:
        """The published goals, with what changes too often to publish."""
        return replace(self.view.as_edited(), sessions=self.sessions, usage=self.results.usage(with_moves))

    def shrink(self) -> bool:
        """Gives up its least used results, for when their ids are very long. Returns whether it had any to spare."""
        if (count := len(self.results.by_id)) <= 2:
            return False
        self.results.evict(count)
        known, view = self.results.by_id, self.view
        view.goals = [replace(goal, results=[name for name in goal.results if name in known]) for goal in view.goals]
        view.unwanted = [name for name in view.unwanted if name in known]
        return True

    def line(self) -> QueryLine:
        """For an overview."""
        recent = self.history.recent()
        goals = [service_level(goal, recent, self.results) for goal in self.view.as_edited().goals]
        since_ms = recent.start_ms or self.last_ms
        return QueryLine(self.view.query, self.sessions, goals, recent.sessions, since_ms, self.last_ms)


class AppWide(NamedTuple):
    """What an app's queries share."""

    click_stats: ClickModelStats
    encoder: Callable[[], Encoder | None]
    run_length: Callable[[], float] = lambda: math.inf
    """The clicked pages that should pass between false drift alerts."""


class QueryModel:
    def __init__(self, settings: GoalSettings, app: AppWide, state: QueryState) -> None:
        self._settings = settings
        self.state = state
        results, query = state.results, state.view.query
        context = MethodContext(
            lambda: results.vectors(query), app.click_stats, settings, lambda: results.embeddings(app.encoder())
        )
        if state.method != settings.goal_method:
            # Another method starts afresh. The published goals stand until it can take over their ids.
            state.checked = state.learned + min(int(state.recent), _HANDOVER_SESSIONS)
            state.method, state.method_state, state.recent = settings.goal_method, b"", 0.0
        self.method = open_method(context, state.method_state)
        self.monitor = DriftMonitor(state.monitor, self.method, state.view, results, app.run_length)

    @classmethod
    def start(
        cls, settings: GoalSettings, app: AppWide, first: FirstSight, page: Page, look_up: TextLookup
    ) -> "QueryModel":
        """From a query's second clicked page, which gives back the text of what was clicked on the first."""
        view = GoalView(page.app, page.impression.query)
        model = cls(settings, app, QueryState(first.last_ms, first.last_ms, ResultTable(), view, sessions=1))
        clicked = [n for n, result in enumerate(page.impression.results) if _short(result) in first.clicked]
        model._learn(page, clicked, look_up, first.last_ms, first.last_ms)
        return model

    def snapshot(self) -> QueryState:
        self.state.method_state, self.state.monitor = self.method.snapshot(), self.monitor.snapshot()
        return self.state

    def admits(self, page: Page, time_ms: int) -> bool:
        """Counts a page, and says whether its client may teach this query any more."""
        state = self.state
        state.sessions += bool(page.clicks)
        return (state.quota if page.clicks else state.unclicked).admits((page.session, page.user, page.client), time_ms)

    def learn(self, page: Page, time_ms: int, look_up: TextLookup, closed_ms: int) -> bool:
        """Takes a page that was shown at `time_ms`. Returns whether the published goals have changed."""
        state = self.state
        if time_ms > state.last_ms:
            state.last_ms = time_ms
        if state.last_ms - state.faded_ms > self._settings.goal_half_life_ms / _CHECKS_A_MEMORY:
            before = state.recent
            self._fade()
            if state.recent < before / 4:
                # After a long pause the first few sessions outweigh the past, but are too few to overrule it.
                state.checked = max(state.checked, state.learned + min(int(before), _RESUME_SESSIONS))
        self._learn(page, page.clicked_positions(), look_up, time_ms, closed_ms)
        # Looks get rarer as evidence grows, so that a busy query costs little.
        since = state.learned - state.checked
        due = since > 0 and (since >= state.recent / _CHECKS_A_MEMORY or self.method.needs_refit)
        return due and self.check()

    def check(self, final: bool = False) -> bool:
        """Returns whether the published goals have changed. A `final` check publishes even a small change."""
        state, view = self.state, self.state.view
        if state.learned < self._settings.min_query_sessions or (final and view.sessions == state.sessions):
            return False
        self._fade()
        state.checked = state.learned
        self.method.refresh(final)
        goals = describe(self.method.clusters(), view, state.results, self._settings, state.recent, self._new_goal_id)
        changed = differ(view.goals, goals, state.recent) or bool(final and goals)
        if changed:
            view.publish(goals, state.sessions, next_version(view.version, state.last_ms), state.results)
        self.monitor.follow(view.goals)
        return changed

    def _learn(self, page: Page, clicked: list[int], look_up: TextLookup, time_ms: int, closed_ms: int) -> None:
        state = self.state
        search = state.results.record(page.impression, clicked, look_up, self.method.context.click_stats.propensity())
        self.method.learn_one(search, self._earlier(page.history) if clicked and page.history else NO_FEEDBACK)
        if clicked:
            names = page.impression.results
            satisfied = {names[c.position] for c in page.clicks if c.satisfied and c.position in clicked}
            state.results.credit(satisfied)
            if state.view.goals:
                state.history.add(time_ms, state.view.goal_with_most([names[n] for n in clicked]), bool(satisfied))
            if (pattern := pattern_of(search))[1]:
                self.monitor.update(pattern, closed_ms, self._is_repeat(page, time_ms))
            state.learned += 1
            state.recent += 1

    def _is_repeat(self, page: Page, time_ms: int) -> bool:
        """One person's pages all show one wish, and would pass for a crowd's."""
        if page.history and has_clicked_for(page.impression.query, page.history):
            return True
        return bool(page.user or page.client) and self.state.quota.is_returning(
            (page.session, page.user, page.client), time_ms
        )

    def _earlier(self, history: Sequence[PastPage]) -> Feedback:
        slots, pooled = self.state.results.slots, self._settings.pseudo_document_scope == "session"
        clicked = slots([name for past in history for name in past.clicked()])
        if not (clicked or pooled):
            return NO_FEEDBACK
        skipped = slots([name for past in history for name in past.skipped()]) if pooled else ()
        return Feedback(clicked[-_EARLIER_RESULTS:], skipped[-_EARLIER_RESULTS:])

    def _fade(self) -> None:
        state = self.state
        factor = 0.5 ** ((state.last_ms - state.faded_ms) / self._settings.goal_half_life_ms)
        # A busy query need not remember as long as a quiet one.
        factor = min(factor, _REMEMBERED_SESSIONS / max(state.recent, 1))
        state.faded_ms, state.recent = state.last_ms, state.recent * factor
        state.results.decay(factor)
        self.method.decay(factor)

    def _new_goal_id(self) -> str:
        # With the time in it, an id is not used again even after the query's state has expired.
        state = self.state
        state.goals_born += 1
        return "g" + digest(state.view.app, state.view.query, state.last_ms, state.goals_born)[:11]


def _short(result_id: str) -> int:
    return fingerprint(result_id) >> 32
