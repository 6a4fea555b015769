"""Everything learned about one query, and when its goals are fitted and published."""

import math
from typing import Final

from msgspec import Struct

from models.goals.identity import inherit_ids
from models.goals.labels import LABEL_KEYWORDS, keywords
from models.goals.methods.base import Cluster, Search
from models.goals.methods.registry import open_method
from models.goals.results import ResultTable, TextLookup
from models.goals.settings import GoalSettings
from models.goals.view import GoalView
from models.keys import digest, next_version
from models.pages import Page
from models.records import Goal
from models.text.vectors import strongest, total, unit

_MAX_GOALS: Final = 10
_MIN_SHARE: Final = 0.02
_SHARE_STEP: Final = 0.02
_CENTRE_TERMS: Final = 30
_REMEMBERED_SESSIONS: Final = 2000
_SHOWN_OFTEN: Final = 20


class FirstSight(Struct, tag=0, array_like=True, gc=False):
    """Most queries are clicked on once and never again. They get these few bytes, not a model."""

    last_ms: int
    clicked: list[str]

    @classmethod
    def of(cls, page: Page, time_ms: int) -> "FirstSight":
        return cls(time_ms, [_short(page.impression.results[position]) for position in page.clicked_positions()[:6]])


class QueryState(Struct, tag=1, array_like=True):
    last_ms: int
    faded_ms: int
    results: ResultTable
    view: GoalView
    sessions: int = 0
    recent_sessions: float = 0.0
    fitted_sessions: int = 0
    goals_born: int = 0
    method: str = ""
    method_state: bytes = b""


class QueryModel:
    def __init__(self, settings: GoalSettings, state: QueryState) -> None:
        self._settings = settings
        self.state = state
        same_method = state.method == settings.goal_method
        self._method = open_method(settings.goal_method, state.method_state if same_method else b"")

    @classmethod
    def start(cls, settings: GoalSettings, first: FirstSight, page: Page, look_up: TextLookup) -> "QueryModel":
        """From a query's second clicked page, which gives back the text of what was clicked on the first."""
        view = GoalView(page.app, page.impression.query)
        model = cls(settings, QueryState(first.last_ms, first.last_ms, ResultTable(), view))
        clicked = [n for n, result in enumerate(page.impression.results) if _short(result) in first.clicked]
        model._learn(page, clicked, look_up)
        return model

    def snapshot(self) -> QueryState:
        self.state.method, self.state.method_state = self._settings.goal_method, self._method.snapshot()
        return self.state

    def learn(self, page: Page, time_ms: int, look_up: TextLookup) -> bool:
        """Takes a clicked page, shown at this time. Returns whether the published goals have changed."""
        state = self.state
        state.last_ms = max(state.last_ms, time_ms)
        long_pause = state.last_ms - state.faded_ms > self._settings.goal_half_life_ms / 16
        if long_pause:
            self._fade()
        self._learn(page, page.clicked_positions(), look_up)
        # Fits get rarer as evidence grows, so that a busy query costs little.
        due = state.sessions - state.fitted_sessions >= max(1.0, state.recent_sessions / 8)
        return due and self.fit()

    def fit(self, final: bool = False) -> bool:
        """Returns whether the published goals have changed. A `final` fit publishes even a small change."""
        state, view = self.state, self.state.view
        if state.sessions < self._settings.min_query_sessions or (final and view.sessions == state.sessions):
            return False
        self._fade()
        state.fitted_sessions = state.sessions
        # Fading makes three recent sessions weigh a little under three.
        support = max(self._settings.min_goal_sessions - 0.5, _MIN_SHARE * state.recent_sessions)
        clusters = self._method.clusters(state.results.vectors(view.query), support)
        goals = self._describe(sorted(clusters, key=lambda cluster: -cluster.sessions)[:_MAX_GOALS])
        if not (_differ(view.goals, goals) or (final and goals)):
            return False
        view.goals, view.sessions = goals, state.sessions
        view.version = next_version(view.version, state.last_ms)
        self._prepare_placing()
        return True

    def _learn(self, page: Page, clicked: list[int], look_up: TextLookup) -> None:
        state = self.state
        shown = state.results.record(page.impression, clicked, look_up)
        self._method.learn(Search(shown, clicked), state.results.vectors(state.view.query))
        state.sessions += 1
        state.recent_sessions += 1

    def _fade(self) -> None:
        state = self.state
        factor = 0.5 ** ((state.last_ms - state.faded_ms) / self._settings.goal_half_life_ms)
        # A busy query need not remember as long as a quiet one.
        factor = min(factor, _REMEMBERED_SESSIONS / max(state.recent_sessions, 1))
        state.faded_ms, state.recent_sessions = state.last_ms, state.recent_sessions * factor
        state.results.fade(factor)
        self._method.fade(factor)

    def _describe(self, clusters: list[Cluster]) -> list[Goal]:
        state, known = self.state, self.state.results.by_id
        names = {result.slot: name for name, result in known.items()}
        vectors = state.results.vectors(state.view.query)
        members = [[names[slot] for slot in sorted(c.members, key=lambda s: -c.members[s])] for c in clusters]
        earlier = {goal.id: goal for goal in state.view.goals}
        ids = inherit_ids(
            {goal.id: set(goal.results) for goal in earlier.values()},
            [set(results) for results in members],
            {name: result.clicks for name, result in known.items()},
        )
        centres = [unit(total(vectors[slot] for slot in cluster.members)) for cluster in clusters]
        sessions, goals = sum(cluster.sessions for cluster in clusters), []
        for cluster, results, centre, goal_id in zip(clusters, members, centres, ids, strict=True):
            before = earlier.get(goal_id or "")
            if before and before.keywords and set(before.results) == set(results):
                words = before.keywords
            else:
                words = keywords(centre, [c for c in centres if c is not centre], [known[name] for name in results])
            label = ", ".join(words[:LABEL_KEYWORDS]) or results[0]
            share = math.floor(cluster.sessions / sessions * 1e4) / 1e4
            goals.append(Goal(goal_id or self._new_goal_id(), label, words, share, results))
        return goals

    def _prepare_placing(self) -> None:
        view, known = self.state.view, self.state.results.by_id
        vectors = self.state.results.vectors(view.query)
        centres = [total(vectors[known[name].slot] for name in goal.results) for goal in view.goals]
        view.centres = [strongest(unit(centre), _CENTRE_TERMS) for centre in centres]
        wanted = {name for goal in view.goals for name in goal.results}
        view.unwanted = [name for name, result in known.items() if name not in wanted and result.shown >= _SHOWN_OFTEN]

    def _new_goal_id(self) -> str:
        # With the time in it, an id is not used again even after the query's state has expired.
        state = self.state
        state.goals_born += 1
        return "g" + digest(state.view.app, state.view.query, state.last_ms, state.goals_born)[:11]


def _differ(published: list[Goal], fitted: list[Goal]) -> bool:
    earlier = {goal.id: goal for goal in published}
    return len(published) != len(fitted) or any(
        (old := earlier.get(new.id)) is None
        or (old.label, set(old.results)) != (new.label, set(new.results))
        or abs(old.share - new.share) >= _SHARE_STEP
        for new in fitted
    )


def _short(result_id: str) -> str:
    return digest(result_id)[:8]
