"""Follows a query's published goals with a detector, through every change of the goals and the click model."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Final

from msgspec import Struct, field

from models.drift.detector import DetectorState, GoalLikelihoods, ShareDetector
from models.goals.method import MAX_WINDOW_IMPRESSIONS, ClickPattern, GoalMethod, ImpressionWindow, StoredWindow
from models.goals.mixture.click_model import MixtureModel
from models.goals.quota import Quota
from models.goals.results import SHOWN_OFTEN, ResultTable
from models.options import MINUTE
from models.pages import FirstClick
from models.records import Goal

ABSENT: Final = 0.04
UNNAMED: Final = "new"
"""Stands for a goal that early clicks show, and that no closed page has yet."""
Shares = dict[str, float]


_LISTS_EXPLAINED: Final = 256
_SLIPPED_PAGES: Final = 100


class Regrouping(Struct, array_like=True, gc=False):
    """New goals, or a new click model, that the detector has yet to take in."""

    shares: list[float]
    same_goals: bool


class TrackerState(Struct, array_like=True, gc=False):
    goals: dict[str, list[int]] = {}
    """The slots of each goal's results, in the detector's order."""
    detector: DetectorState = field(default_factory=DetectorState)
    regrouping: Regrouping | None = None
    latest_ms: int = 0
    unsound: bytes = b""
    """For the latest pages, newest first: 1 for one that is a repeat, out of order or from an outage."""


class ShareTracker:
    def __init__(
        self,
        state: TrackerState,
        method: GoalMethod,
        remembered: Callable[[], list[ClickPattern]],
        disorder_ms: int,
        stops: list[list[float]] | None = None,
    ) -> None:
        """A page more than `disorder_ms` behind the latest is from a backlog. `stops` overrides the click model's."""
        self._state = state
        self._method = method
        self._remembered = remembered
        self._disorder_ms = disorder_ms
        self._stops = stops
        self._detector = ShareDetector(state.detector)
        self._fitted = method.click_model()
        self._model: MixtureModel | None = None
        self._explained: dict[ClickPattern, GoalLikelihoods] = {}

    def follow(self, goals: Sequence[Goal], results: ResultTable) -> None:
        """The method has had its macro step. A new grouping is no drift, so the past is read again under it."""
        state, fitted = self._state, self._method.click_model()
        by_id = sorted(goals, key=lambda goal: goal.id)
        new = {goal.id: sorted(results.slots(goal.results)) for goal in by_id}
        if new == state.goals and fitted is self._fitted:
            return
        same_goals, state.goals, self._fitted, self._model = list(new) == list(state.goals), new, fitted, None
        self._explained.clear()
        shares = [max(goal.share, ABSENT) for goal in by_id]
        shown = {result.slot: result.shown for result in results.by_id.values()}
        long_offered = max(shown.values(), default=0) / 2
        # A goal whose results the engine has only lately shown may always have been wanted.
        if same_goals or all(any(shown[slot] > long_offered for slot in slots) for slots in new.values()):
            state.regrouping = Regrouping(shares, same_goals and (not state.regrouping or state.regrouping.same_goals))
        else:
            state.detector, state.regrouping = DetectorState.expecting(shares), None
            self._detector = ShareDetector(state.detector)

    def discard_evidence(self) -> None:
        suspects = max(int(self._detector.state.suspect.pages), _SLIPPED_PAGES)
        self._state.unsound = b"\1" * suspects + self._state.unsound[suspects:]
        self._detector.reset()

    def see(
        self, page: ClickPattern, time_ms: int, run_length: float, is_repeat: bool = False
    ) -> tuple[Shares, Shares] | None:
        """Takes a clicked page, and gives the shares before and after a change.

        `patience` is the number of pages that should pass between false alarms.
        """
        state, detector = self._state, self._detector
        is_unsound = is_repeat or time_ms < state.latest_ms - self._disorder_ms
        if is_unsound or state.unsound:
            state.unsound = (bytes([is_unsound]) + state.unsound)[:MAX_WINDOW_IMPRESSIONS].rstrip(b"\0")
        if is_unsound:
            return None
        if time_ms > state.latest_ms:
            state.latest_ms = time_ms
        if not state.goals:
            return None
        detector.pages_between_false_alarms, regrouping = run_length, state.regrouping
        if len(state.goals) == 1 or (regrouping and not detector.settled):
            detector.state.seen += 1
            return None
        if regrouping and ((pages := self._past()) or not (regrouping.same_goals and detector.state.odds)):
            detector.state.seen += 1
            detector.reread(pages, regrouping.shares, regrouping.same_goals)
        else:
            detector.update(self._explain(page))
        state.regrouping, state.detector = None, detector.state
        if not detector.drift_detected:
            return None
        detector.sharpen(self._past())
        return dict(zip(state.goals, detector.before, strict=True)), dict(zip(state.goals, detector.after, strict=True))

    def _past(self) -> list[GoalLikelihoods]:
        pages, unsound = self._remembered(), self._state.unsound
        if unsound:
            pages = [
                page
                for page, bad in zip(pages, unsound.ljust(len(pages), b"\0")[len(pages) - 1 :: -1], strict=False)
                if not bad
            ]
        return list(map(self._explain, pages))

    def _explain(self, page: ClickPattern) -> GoalLikelihoods:
        if self._fitted is None or len(self._explained) > _LISTS_EXPLAINED:
            self._explained.clear()
            self._model = None
        if (explained := self._explained.get(page)) is None:
            self._model = self._model or self._click_model()
            clicks, any_click = self._model.by_group(*page)
            explained = self._explained[page] = GoalLikelihoods(clicks[1:-1], any_click[1:-1], clicks[0] + clicks[-1])
        return explained

    def _click_model(self) -> MixtureModel:
        """The published goals, clicked as the method has found or else as the app's users do."""
        fitted = self._fitted
        goal_of = {slot: n for n, slots in enumerate(self._state.goals.values(), 1) for slot in slots}
        attractiveness = {slot: fitted.attractiveness.get(slot, 1.0) if fitted else 1.0 for slot in goal_of}
        if fitted is None:
            click_stats = self._method.context.click_stats
            usual = click_stats.params()
            fitted = MixtureModel(
                {}, {}, [], click_stats.propensity(), usual.unwanted, usual.wanted, usual.stops.tolist()
            )
        weights, stops = [0.0] * (len(self._state.goals) + 2), self._stops or fitted.stops
        return MixtureModel(goal_of, attractiveness, weights, fitted.propensity, fitted.unwanted, fitted.wanted, stops)


_ALWAYS_STOPS: Final = [[0.999, 0.999], [0.999, 0.999]]
_WINDOW_PAGES: Final = 300
_WINDOW_CELLS: Final = 2200
# Closed pages spend the budget for false alerts. This watch adds a tenth to it.
_MORE_PATIENCE: Final = 10


class FirstClickState(Struct, array_like=True, gc=False):
    watch: TrackerState = field(default_factory=TrackerState)
    window: StoredWindow = field(default_factory=StoredWindow)
    quota: Quota = field(default_factory=Quota)


class FirstClickTracker:
    """Results that have long been shown and are in no goal are watched as one more, so that a new goal shows too."""

    def __init__(self, state: FirstClickState, method: GoalMethod, results: ResultTable) -> None:
        self._method = method
        self._results = results
        self._slots: dict[str, int] = {}
        self._open(state)

    def snapshot(self) -> FirstClickState:
        self._state.window = self._window.snapshot()
        return self._state

    def follow(self, goals: Sequence[Goal]) -> None:
        known, wanted = self._results.by_id, {name for goal in goals for name in goal.results}
        often = max(SHOWN_OFTEN, max((result.shown for result in known.values()), default=0) / 2)
        # Staying takes less, or a result would flicker.
        ignored = [n for n, one in known.items() if n not in wanted and one.shown * (1 + (n in self._slots)) > often]
        if not self._slots.keys() >= {*wanted, *ignored} & known.keys():
            # Lists will now be read further down, where other goals' users click.
            self._open(FirstClickState(quota=self._state.quota))
        self._watch.follow([*goals, Goal(UNNAMED, "", [], 0.0, ignored)] if goals and ignored else goals, self._results)
        self._slots = self._watched_slots()

    def discard_evidence(self) -> None:
        self._watch.discard_evidence()

    def see(self, click: FirstClick, run_length: float) -> tuple[Shares, Shares] | None:
        # A result that closed pages have not judged could take any goal's clicks, so the list ends above it.
        shown = tuple(map(self._slots.__getitem__, takewhile(self._slots.__contains__, click.results)))
        if click.position >= len(shown) or not self._state.quota.admits(click.who, click.time_ms):
            return None
        if self._state.quota.is_returning(click.who, click.time_ms):
            return None
        self._window.add(page := (shown, (click.position,)))
        return self._watch.see(page, click.time_ms, run_length * _MORE_PATIENCE)

    def unnamed_label(self) -> str:
        """The title of the ignored result that is now clicked most."""
        clicks = Counter(shown[clicked[0]] for shown, clicked in self._window.latest())
        slot = max(self._state.watch.goals.get(UNNAMED, ()), key=clicks.__getitem__, default=None)
        return next((known.title or name for name, known in self._results.by_id.items() if known.slot == slot), "")

    def _open(self, state: FirstClickState) -> None:
        self._state = state
        self._window = ImpressionWindow(state.window, _WINDOW_PAGES, _WINDOW_CELLS)
        self._watch = ShareTracker(state.watch, self._method, self._window.latest, MINUTE, _ALWAYS_STOPS)
        self._slots = self._watched_slots()

    def _watched_slots(self) -> dict[str, int]:
        watched = {slot for slots in self._state.watch.goals.values() for slot in slots}
        return {name: known.slot for name, known in self._results.by_id.items() if known.slot in watched}
