"""All that watches one query for drift."""

from collections.abc import Callable, Sequence
from typing import Final

from msgspec import Struct, field

from models.drift.early import EarlyState, EarlyWatch
from models.drift.news import UNNAMED, Change, News, Shares
from models.drift.watch import Watch, WatchState
from models.goals.methods.base import GoalMethod
from models.goals.mixture.sample import Pattern
from models.goals.results import ResultTable
from models.goals.view import GoalView
from models.options import MINUTE
from models.pages import FirstClick
from models.records import Goal

_DISORDER_MS: Final = 10 * MINUTE


class MonitorState(Struct, array_like=True, gc=False):
    closed: WatchState = field(default_factory=WatchState)
    early: EarlyState | None = None
    news: News = field(default_factory=News)
    pages: int = 0
    outage_ms: int = 0
    """The start of the latest outage that it has allowed for."""


class Monitor:
    def __init__(
        self,
        state: MonitorState,
        method: GoalMethod,
        view: GoalView,
        results: ResultTable,
        patience: Callable[[], float],
    ) -> None:
        self._state = state
        self._method = method
        self._view = view
        self._results = results
        self._patience = patience
        self._closed = Watch(state.closed, method, method.pages, _DISORDER_MS)
        self._early = EarlyWatch(state.early, method, results) if state.early else None
        self.changes: list[Change] = []
        """Those that have yet to be announced."""

    def snapshot(self) -> MonitorState:
        self._state.early = self._early.snapshot() if self._early else None
        return self._state

    def follow(self, goals: Sequence[Goal]) -> None:
        self._closed.follow(goals, self._results)
        if self._early:
            self._early.follow(goals)

    def see_page(self, page: Pattern, closed_ms: int, is_repeat: bool) -> None:
        self._state.pages += 1
        if moved := self._closed.see(page, closed_ms, self._patience(), is_repeat):
            self._judge(*moved, closed_ms)

    def see_first_click(self, click: FirstClick) -> None:
        if self._early is None:
            self._early = EarlyWatch(EarlyState(), self._method, self._results)
            self._early.follow(self._view.goals)
        if moved := self._early.see(click, self._patience()):
            self._judge(*moved, click.time_ms)

    def allow_for_outage(self, since_ms: int) -> None:
        """Some unsound pages came before the outage was noticed."""
        if since_ms > self._state.outage_ms:
            self._state.outage_ms = since_ms
            self._state.news.retract(since_ms)
            self._closed.discard_evidence()
            if self._early:
                self._early.discard_evidence()

    def _judge(self, before: Shares, after: Shares, time_ms: int) -> None:
        labels = {goal.id: self._view.label_of(goal) for goal in self._view.goals}
        if self._early and UNNAMED in after:
            labels[UNNAMED] = self._early.unnamed_label()
        if change := self._state.news.judge(before, after, labels, time_ms, self._state.pages):
            self.changes.append(change)
