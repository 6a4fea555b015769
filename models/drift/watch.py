"""Follows a query's published goals with a detector, and decides which changes are news."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from msgspec import Struct, field

from models.drift.detector import DetectorState, Explanation, ShareDetector
from models.goals.methods.base import GoalMethod, Search
from models.goals.mixture.model import Model
from models.goals.results import ResultTable
from models.options import HOUR
from models.records import DriftKind, Goal, GoalShare

_ABSENT: Final = 0.04
_REMEMBERED_MS: Final = 30 * HOUR
_REMEMBERED_PAGES: Final = 1500
_REMEMBERED_MOVES: Final = 16
_FURTHER_STILL: Final = 0.3
_LISTS_EXPLAINED: Final = 256


class Change(NamedTuple):
    kind: DriftKind
    before: list[GoalShare]
    after: list[GoalShare]


class Move(Struct, array_like=True, gc=False):
    time_ms: int
    page: int
    goal: str
    rose: bool
    share: float


class WatchState(Struct, array_like=True, gc=False):
    goals: dict[str, list[int]] = {}
    """The slots of each goal's results, in the detector's order."""
    detector: DetectorState = field(default_factory=DetectorState)
    pages: int = 0
    moves: list[Move] = []
    stale: bool = False
    """The detector has yet to take in new goals or a new click model."""
    same_goals: bool = False
    published: list[float] = []


class Watch:
    def __init__(self, state: WatchState, method: GoalMethod) -> None:
        self._state = state
        self._method = method
        self._detector = ShareDetector(state.detector)
        self._fitted = method.click_model()
        self._explained: dict[tuple[tuple[int, ...], tuple[int, ...]], Explanation] = {}

    def follow(self, goals: Sequence[Goal], results: ResultTable) -> None:
        """The method has had its macro step. A new grouping is no drift, so the past is read again under it."""
        state, fitted = self._state, self._method.click_model()
        by_id = sorted(goals, key=lambda goal: goal.id)
        new = {goal.id: sorted(results.slots(goal.results)) for goal in by_id}
        if new == state.goals and fitted is self._fitted:
            return
        same_goals, state.goals, self._fitted = list(new) == list(state.goals), new, fitted
        self._explained.clear()
        shares = [max(goal.share, _ABSENT) for goal in by_id]
        shown = {result.slot: result.shown for result in results.by_id.values()}
        long_offered = max(shown.values(), default=0) / 2
        # A goal whose results the engine has only lately shown may always have been wanted.
        if same_goals or all(any(shown[slot] > long_offered for slot in slots) for slots in new.values()):
            state.stale, state.same_goals = True, same_goals and (state.same_goals or not state.stale)
            state.published = shares
        else:
            state.detector, state.stale = DetectorState.expecting(shares), False
            self._detector = ShareDetector(state.detector)

    def see(self, search: Search, goals: Sequence[Goal], time_ms: int, patience: float) -> Change | None:
        """Takes a clicked page. `patience` is the number of pages that should pass between false alerts."""
        state, detector = self._state, self._detector
        clicked = tuple([position for position, hit in enumerate(search.values()) if hit])
        if not (state.goals and clicked):
            return None
        state.pages += 1
        detector.pages_between_false_alarms = patience
        if len(state.goals) == 1 or (state.stale and not detector.settled):
            detector.state.seen += 1
            return None
        if state.stale and ((pages := self._method.pages()) or not (state.same_goals and detector.state.odds)):
            detector.state.seen += 1
            detector.reread([self._explain(*page) for page in pages], state.published, state.same_goals)
        else:
            detector.update(self._explain(tuple(search), clicked))
        state.stale = False
        state.detector = detector.state
        if not detector.drift_detected:
            return None
        detector.sharpen([self._explain(*page) for page in self._method.pages()])
        before, after = (dict(zip(state.goals, shares, strict=True)) for shares in (detector.before, detector.after))
        if not self._is_news(before, after, time_ms):
            return None
        labelled = ([GoalShare(g.id, g.label, round(shares[g.id], 3)) for g in goals] for shares in (before, after))
        return Change(_kind(before, after), *labelled)

    def _explain(self, shown: tuple[int, ...], clicked: tuple[int, ...]) -> Explanation:
        fitted = self._fitted
        if fitted is None or len(self._explained) > _LISTS_EXPLAINED:
            self._explained.clear()
        if (shown, clicked) not in self._explained:
            clicks, any_click = self._model(fitted).by_group(shown, clicked)
            self._explained[shown, clicked] = Explanation(clicks[1:-1], any_click[1:-1], clicks[0] + clicks[-1])
        return self._explained[shown, clicked]

    def _model(self, fitted: Model | None) -> Model:
        """The published goals, clicked as the method has found or else as the app's users do."""
        goal_of = {slot: n for n, slots in enumerate(self._state.goals.values(), 1) for slot in slots}
        appeal = {slot: fitted.appeal.get(slot, 1.0) if fitted else 1.0 for slot in goal_of}
        weights = [0.0] * (len(self._state.goals) + 2)
        if fitted:
            return Model(goal_of, appeal, weights, fitted.attention, fitted.unwanted, fitted.wanted, fitted.stops)
        browsing = self._method.context.browsing
        usual = browsing.habits()
        return Model(goal_of, appeal, weights, browsing.attention(), usual.unwanted, usual.wanted, usual.stops.tolist())

    def _is_news(self, before: dict[str, float], after: dict[str, float], time_ms: int) -> bool:
        """A move like a recent one is the same change going on, or a daily rhythm."""
        state = self._state
        recent = [
            move
            for move in state.moves
            if time_ms - move.time_ms < _REMEMBERED_MS or state.pages - move.page < _REMEMBERED_PAGES
        ]
        by_gain = sorted(after, key=lambda name: after[name] - before[name])
        moves = [Move(time_ms, state.pages, by_gain[end], end == -1, after[by_gain[end]]) for end in (0, -1)]
        state.moves = [*recent, *moves][-_REMEMBERED_MOVES:]
        return not all(any(_repeats(move, earlier) for earlier in recent) for move in moves)


def _repeats(move: Move, earlier: Move) -> bool:
    further = move.share - earlier.share if move.rose else earlier.share - move.share
    return (move.goal, move.rose) == (earlier.goal, earlier.rose) and further < _FURTHER_STILL


def _kind(before: dict[str, float], after: dict[str, float]) -> DriftKind:
    def appears(old: dict[str, float], new: dict[str, float]) -> bool:
        return any(new[name] > 3 * _ABSENT and old[name] < min(new[name] / 4, 1.5 * _ABSENT) for name in new)

    return "new_goal" if appears(before, after) else "goal_gone" if appears(after, before) else "shift"
