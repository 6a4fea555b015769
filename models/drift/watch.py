"""Follows a query's published goals with a detector, through every change of the goals and the click model."""

from collections.abc import Callable, Sequence
from typing import Final

from msgspec import Struct, field

from models.drift.detector import DetectorState, Explanation, ShareDetector
from models.drift.news import ABSENT, Shares
from models.goals.methods.base import GoalMethod
from models.goals.mixture.model import Model
from models.goals.mixture.sample import Pattern
from models.goals.results import ResultTable
from models.goals.window import MAX_PAGES
from models.records import Goal

_LISTS_EXPLAINED: Final = 256
_SLIPPED_PAGES: Final = 100


class Regrouping(Struct, array_like=True, gc=False):
    """New goals, or a new click model, that the detector has yet to take in."""

    shares: list[float]
    same_goals: bool


class WatchState(Struct, array_like=True, gc=False):
    goals: dict[str, list[int]] = {}
    """The slots of each goal's results, in the detector's order."""
    detector: DetectorState = field(default_factory=DetectorState)
    regrouping: Regrouping | None = None
    latest_ms: int = 0
    unsound: bytes = b""
    """For the latest pages, newest first: 1 for one that is a repeat, out of order or from an outage."""


class Watch:
    def __init__(
        self,
        state: WatchState,
        method: GoalMethod,
        remembered: Callable[[], list[Pattern]],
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
        self._model: Model | None = None
        self._explained: dict[Pattern, Explanation] = {}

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
        self._detector.acquit()

    def see(
        self, page: Pattern, time_ms: int, patience: float, is_repeat: bool = False
    ) -> tuple[Shares, Shares] | None:
        """Takes a clicked page, and gives the shares before and after a change.

        `patience` is the number of pages that should pass between false alarms.
        """
        state, detector = self._state, self._detector
        is_unsound = is_repeat or time_ms < state.latest_ms - self._disorder_ms
        if is_unsound or state.unsound:
            state.unsound = (bytes([is_unsound]) + state.unsound)[:MAX_PAGES].rstrip(b"\0")
        if is_unsound:
            return None
        if time_ms > state.latest_ms:
            state.latest_ms = time_ms
        if not state.goals:
            return None
        detector.pages_between_false_alarms, regrouping = patience, state.regrouping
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

    def _past(self) -> list[Explanation]:
        pages, unsound = self._remembered(), self._state.unsound
        if unsound:
            pages = [
                page
                for page, bad in zip(pages, unsound.ljust(len(pages), b"\0")[len(pages) - 1 :: -1], strict=False)
                if not bad
            ]
        return list(map(self._explain, pages))

    def _explain(self, page: Pattern) -> Explanation:
        if self._fitted is None or len(self._explained) > _LISTS_EXPLAINED:
            self._explained.clear()
            self._model = None
        if (explained := self._explained.get(page)) is None:
            self._model = self._model or self._click_model()
            clicks, any_click = self._model.by_group(*page)
            explained = self._explained[page] = Explanation(clicks[1:-1], any_click[1:-1], clicks[0] + clicks[-1])
        return explained

    def _click_model(self) -> Model:
        """The published goals, clicked as the method has found or else as the app's users do."""
        fitted = self._fitted
        goal_of = {slot: n for n, slots in enumerate(self._state.goals.values(), 1) for slot in slots}
        appeal = {slot: fitted.appeal.get(slot, 1.0) if fitted else 1.0 for slot in goal_of}
        if fitted is None:
            browsing = self._method.context.browsing
            usual = browsing.habits()
            fitted = Model({}, {}, [], browsing.attention(), usual.unwanted, usual.wanted, usual.stops.tolist())
        weights, stops = [0.0] * (len(self._state.goals) + 2), self._stops or fitted.stops
        return Model(goal_of, appeal, weights, fitted.attention, fitted.unwanted, fitted.wanted, stops)
