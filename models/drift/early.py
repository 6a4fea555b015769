"""Watches a busy query's first clicks, which come half an hour before their pages close."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import Final

from msgspec import Struct, field

from models.drift.news import UNNAMED, Shares
from models.drift.watch import Watch, WatchState
from models.goals.methods.base import GoalMethod
from models.goals.quota import Quota
from models.goals.results import SHOWN_OFTEN, ResultTable
from models.goals.window import StoredWindow, Window
from models.options import MINUTE
from models.pages import FirstClick
from models.records import Goal

_ALWAYS_STOPS: Final = [[0.999, 0.999], [0.999, 0.999]]
_WINDOW_PAGES: Final = 300
_WINDOW_CELLS: Final = 2200
# Closed pages spend the budget for false alerts. This watch adds a tenth to it.
_MORE_PATIENCE: Final = 10


class EarlyState(Struct, array_like=True, gc=False):
    watch: WatchState = field(default_factory=WatchState)
    window: StoredWindow = field(default_factory=StoredWindow)
    quota: Quota = field(default_factory=Quota)


class EarlyWatch:
    """Results that have long been shown and are in no goal are watched as one more, so that a new goal shows too."""

    def __init__(self, state: EarlyState, method: GoalMethod, results: ResultTable) -> None:
        self._method = method
        self._results = results
        self._slots: dict[str, int] = {}
        self._open(state)

    def snapshot(self) -> EarlyState:
        self._state.window = self._window.snapshot()
        return self._state

    def follow(self, goals: Sequence[Goal]) -> None:
        known, wanted = self._results.by_id, {name for goal in goals for name in goal.results}
        often = max(SHOWN_OFTEN, max((result.shown for result in known.values()), default=0) / 2)
        # Staying takes less, or a result would flicker.
        ignored = [n for n, one in known.items() if n not in wanted and one.shown * (1 + (n in self._slots)) > often]
        if not self._slots.keys() >= {*wanted, *ignored} & known.keys():
            # Lists will now be read further down, where other goals' users click.
            self._open(EarlyState(quota=self._state.quota))
        self._watch.follow([*goals, Goal(UNNAMED, "", [], 0.0, ignored)] if goals and ignored else goals, self._results)
        self._slots = self._watched_slots()

    def discard_evidence(self) -> None:
        self._watch.discard_evidence()

    def see(self, click: FirstClick, patience: float) -> tuple[Shares, Shares] | None:
        # A result that closed pages have not judged could take any goal's clicks, so the list ends above it.
        shown = tuple(map(self._slots.__getitem__, takewhile(self._slots.__contains__, click.results)))
        if click.position >= len(shown) or not self._state.quota.admits(click.who, click.time_ms):
            return None
        if self._state.quota.is_returning(click.who, click.time_ms):
            return None
        self._window.add(page := (shown, (click.position,)))
        return self._watch.see(page, click.time_ms, patience * _MORE_PATIENCE)

    def unnamed_label(self) -> str:
        """The title of the ignored result that is now clicked most."""
        clicks = Counter(shown[clicked[0]] for shown, clicked in self._window.latest())
        slot = max(self._state.watch.goals.get(UNNAMED, ()), key=clicks.__getitem__, default=None)
        return next((known.title or name for name, known in self._results.by_id.items() if known.slot == slot), "")

    def _open(self, state: EarlyState) -> None:
        self._state = state
        self._window = Window(state.window, _WINDOW_PAGES, _WINDOW_CELLS)
        self._watch = Watch(state.watch, self._method, self._window.latest, MINUTE, _ALWAYS_STOPS)
        self._slots = self._watched_slots()

    def _watched_slots(self) -> dict[str, int]:
        watched = {slot for slots in self._state.watch.goals.values() for slot in slots}
        return {name: known.slot for name, known in self._results.by_id.items() if known.slot in watched}
