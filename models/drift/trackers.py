"""Feeds a drift detector with a query's clicks, and keeps it valid as the goals and the click model change.

`ShareTracker` takes closed impressions. `FirstClickTracker` takes first clicks, which come up to half an hour sooner.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Final

from msgspec import Struct, field

from models.drift.detector import DetectorState, GoalLikelihoods, ShareCounts, ShareDetector
from models.drift.rhythm import HourlyUsers, Shares
from models.goals.method import (
    MAX_WINDOW_IMPRESSIONS,
    NO_FEEDBACK,
    ClickPattern,
    GoalMethod,
    ImpressionWindow,
    StoredWindow,
)
from models.goals.mixture.click_model import MixtureModel
from models.goals.results import SHOWN_OFTEN, ResultTable
from models.impressions import FirstClick
from models.options import MINUTE
from models.quota import Quota
from models.records import Goal

# A goal with a smaller share than this is treated as absent.
ABSENT: Final = 0.04
# The id of a goal that first clicks show before any closed impression has.
UNNAMED: Final = "new"
# A goal that had at least this share was common.
COMMON: Final = 3 * ABSENT

_MAX_CACHED: Final = 256
_OF_THE_ONLY_GOAL: Final = GoalLikelihoods([1.0], [1.0])
# A change is detected when it happens to look large, so a goal is called gone only after this many more impressions.
# They are looked at in steps, so that a goal which has only shrunk does not wait for them all.
_CONFIRMING_IMPRESSIONS: Final = 60
_CONFIRMING_STEP: Final = 15
# An outage is noticed late, so at least this many of the latest impressions are discarded with it.
_MIN_DISCARDED: Final = 100
# Nothing is known of what follows a first click, which is the same as a user who stops there.
_ALWAYS_STOPS: Final = [[0.999, 0.999], [0.999, 0.999]]
# First clicks need only a small window, enough to rebuild the detector from.
_WINDOW_CLICKS: Final = 300
_WINDOW_CELLS: Final = 2200
# Closed impressions spend the whole budget for false alerts, so first clicks may add only a tenth to it.
_RUN_LENGTH_FACTOR: Final = 10


class Regrouping(Struct, array_like=True, gc=False):
    """New goals, or a new click model, that the detector has yet to take in."""

    shares: list[float]
    same_goals: bool


class Detection(Struct, array_like=True, gc=False):
    before: Shares
    after: Shares
    impressions: int
    """How many have followed the change."""
    waited: int = 0
    """How many of those have followed its detection."""

    def may_be_a_loss(self) -> bool:
        """Once it is waiting, a share must be clearly above nothing to end the wait."""
        least = 2 * ABSENT if self.waited else ABSENT
        return any(share > COMMON and self.after[name] < least for name, share in self.before.items())


class TrackerState(Struct, array_like=True, gc=False):
    goals: dict[str, list[int]] = {}
    """The slots of each goal's results, in the detector's order."""
    detector: DetectorState = field(default_factory=DetectorState)
    regrouping: Regrouping | None = None
    latest_ms: int = 0
    excluded: bytes = b""
    """A byte for each recent impression, newest first: 1 if it was a repeat, out of order or in an outage."""
    detection: Detection | None = None
    """One that waits for more impressions, which will tell whether a goal has gone or has only shrunk."""


class ShareTracker:
    def __init__(
        self,
        state: TrackerState,
        method: GoalMethod,
        latest: Callable[[], list[ClickPattern]],
        disorder_ms: int,
        stops: list[list[float]] | None = None,
    ) -> None:
        """`latest` gives the recent impressions, and `stops` overrides the click model's chances of stopping.

        An impression more than `disorder_ms` behind the newest is from a backlog, and is not tested.
        """
        self._state = state
        self._method = method
        self._latest = latest
        self._disorder_ms = disorder_ms
        self._stops = stops
        self._detector = ShareDetector(state.detector)
        self._fitted = method.click_model()
        self._model: MixtureModel | None = None
        self._cache: dict[ClickPattern, GoalLikelihoods] = {}

    def follow(self, goals: Sequence[Goal], results: ResultTable) -> None:
        """Takes the goals after a refit. A new grouping is not drift, so the detector will be rebuilt under it."""
        state = self._state
        fitted = self._method.click_model()
        by_id = sorted(goals, key=lambda goal: goal.id)
        new = {goal.id: sorted(results.slots(goal.results)) for goal in by_id}
        if new == state.goals and fitted is self._fitted:
            return
        same_goals = list(new) == list(state.goals)
        state.goals = new
        self._fitted = fitted
        self._model = None
        self._cache.clear()
        shares = [max(goal.share, ABSENT) for goal in by_id]
        shown = {result.slot: result.shown for result in results.by_id.values()}
        often_shown = max(shown.values(), default=0) / 2
        # A goal whose results the engine has only lately shown may always have been wanted, so for such a goal the
        # detector starts afresh.
        if same_goals or all(any(shown[slot] > often_shown for slot in slots) for slots in new.values()):
            state.regrouping = Regrouping(shares, same_goals and (not state.regrouping or state.regrouping.same_goals))
        else:
            state.detector = DetectorState.expecting(shares)
            state.regrouping = None
            self._detector = ShareDetector(state.detector)

    def discard_evidence(self, untested: int = 0) -> None:
        """So many impressions have been admitted, and are still to be given to `update`."""
        count = max(int(self._detector.state.pending.impressions), _MIN_DISCARDED) + untested
        self._state.excluded = b"\1" * count + self._state.excluded[count:]
        self._state.detection = None
        self._detector.reset()

    def note(self, time_ms: int, is_excluded: bool = False) -> None:
        """Must hear of every clicked impression as it comes, to know which of the latest ones may be tested."""
        state = self._state
        is_excluded = is_excluded or time_ms < state.latest_ms - self._disorder_ms
        if is_excluded or state.excluded:
            state.excluded = (bytes([is_excluded]) + state.excluded)[:MAX_WINDOW_IMPRESSIONS].rstrip(b"\0")
        if time_ms > state.latest_ms and not is_excluded:
            state.latest_ms = time_ms

    def testable(self, latest: list[ClickPattern]) -> list[ClickPattern]:
        """Those of the latest impressions that were not excluded. There are none until the query has goals."""
        if excluded := self._state.excluded[: len(latest)]:
            latest = [one for one, bad in zip(latest, excluded.ljust(len(latest), b"\0")[::-1], strict=True) if not bad]
        return latest if self._state.goals else []

    def update(self, patterns: Mapping[ClickPattern, int], run_length: float) -> Detection | None:
        """Takes a tick's `testable` impressions, each with the number of times that it came."""
        state = self._state
        count = sum(patterns.values())
        if waiting := state.detection:
            waiting.impressions += count
            waiting.waited += count
        found = state.detection = self._detect(patterns, count, run_length) or waiting
        if found is None or found.waited % _CONFIRMING_STEP >= count:
            return None
        if found.waited and list(found.after) == list(state.goals) and (past := self._past()):
            since = [(impression, 1.0) for impression in past[-found.impressions :]]
            shares = ShareCounts.fitted(since, [max(share, ABSENT) for share in found.after.values()]).shares()
            found.after = dict(zip(state.goals, shares, strict=True))
        if found.waited < _CONFIRMING_IMPRESSIONS and found.may_be_a_loss():
            return None
        state.detection = None
        return found

    def expected_shares(self) -> list[float]:
        regrouping = self._state.regrouping
        if regrouping and not (regrouping.same_goals and self._state.detector.odds):
            return regrouping.shares
        return self._detector.expected_shares()

    def count(self, patterns: Mapping[ClickPattern, int], users: HourlyUsers) -> None:
        has_choice = len(self._state.goals) > 1
        for pattern, times in patterns.items():
            users.counts.count(self._likelihoods(pattern) if has_choice else _OF_THE_ONLY_GOAL, users.prior, times)

    def _detect(self, patterns: Mapping[ClickPattern, int], count: int, run_length: float) -> Detection | None:
        state = self._state
        detector = self._detector
        detector.run_length = run_length
        regrouping = state.regrouping
        if len(state.goals) == 1 or (regrouping and not detector.is_warm):
            detector.state.seen += count
            return None
        if regrouping and ((past := self._past()) or not (regrouping.same_goals and detector.state.odds)):
            detector.state.seen += count
            detector.rebuild(past, regrouping.shares, regrouping.same_goals)
        else:
            detector.update_many(zip(map(self._likelihoods, patterns), patterns.values(), strict=True))
        state.regrouping = None
        state.detector = detector.state
        if not detector.drift_detected:
            return None
        impressions = detector.refine_estimate(self._past())
        before, after = (dict(zip(state.goals, some, strict=True)) for some in (detector.before, detector.after))
        return Detection(before, after, impressions)

    def _past(self) -> list[GoalLikelihoods]:
        return list(map(self._likelihoods, self.testable(self._latest())))

    def _likelihoods(self, pattern: ClickPattern) -> GoalLikelihoods:
        if self._fitted is None or len(self._cache) > _MAX_CACHED:
            self._cache.clear()
            self._model = None
        if (likelihoods := self._cache.get(pattern)) is None:
            self._model = self._model or self._click_model()
            clicks, any_click = self._model.by_group(*pattern)
            likelihoods = self._cache[pattern] = GoalLikelihoods(clicks[1:-1], any_click[1:-1], clicks[0] + clicks[-1])
        return likelihoods

    def _click_model(self) -> MixtureModel:
        """A model of the published goals, with the method's fitted parameters or else the app's."""
        fitted = self._fitted
        goal_of = {slot: n for n, slots in enumerate(self._state.goals.values(), 1) for slot in slots}
        attractiveness = {slot: fitted.attractiveness.get(slot, 1.0) if fitted else 1.0 for slot in goal_of}
        if fitted is None:
            click_stats = self._method.context.click_stats
            usual = click_stats.params()
            fitted = MixtureModel(
                {}, {}, [], click_stats.propensity(), usual.unwanted, usual.wanted, usual.stops.tolist()
            )
        weights = [0.0] * (len(self._state.goals) + 2)
        stops = self._stops or fitted.stops
        return MixtureModel(goal_of, attractiveness, weights, fitted.propensity, fitted.unwanted, fitted.wanted, stops)


class FirstClickState(Struct, array_like=True, gc=False):
    tracker: TrackerState = field(default_factory=TrackerState)
    window: StoredWindow = field(default_factory=StoredWindow)
    quota: Quota = field(default_factory=Quota)


class FirstClickTracker:
    """Tracks a busy query by the first click of each impression, without waiting for the impression to close.

    Results that are shown often and belong to no goal are tracked as one more goal, so that a new goal shows too.
    """

    def __init__(self, state: FirstClickState, method: GoalMethod, results: ResultTable) -> None:
        self._method = method
        self._results = results
        self._slots: dict[str, int] = {}
        self._open(state)

    def snapshot(self) -> FirstClickState:
        self._state.window = self._window.snapshot()
        return self._state

    def follow(self, goals: Sequence[Goal]) -> None:
        known = self._results.by_id
        wanted = {name for goal in goals for name in goal.results}
        often = max(SHOWN_OFTEN, max((result.shown for result in known.values()), default=0) / 2)
        # A result that is already tracked needs only half as many showings, so that it does not flicker.
        ignored = [n for n, one in known.items() if n not in wanted and one.shown * (1 + (n in self._slots)) > often]
        if not self._slots.keys() >= {*wanted, *ignored} & known.keys():
            # With more results tracked, lists are read further down, where other goals' users click. The old counts are
            # not comparable, so tracking starts afresh.
            self._open(FirstClickState(quota=self._state.quota))
        self._tracker.follow(
            [*goals, Goal(UNNAMED, "", [], 0.0, ignored)] if goals and ignored else goals, self._results
        )
        self._slots = self._tracked_slots()

    def discard_evidence(self) -> None:
        self._tracker.discard_evidence()

    def update(self, click: FirstClick, run_length: float) -> Detection | None:
        # An untracked result could take any goal's clicks, so the list is cut off above it.
        shown = tuple(map(self._slots.__getitem__, takewhile(self._slots.__contains__, click.results)))
        if click.position >= len(shown) or not self._state.quota.admits(click.who, click.time_ms):
            return None
        if self._state.quota.is_returning(click.who, click.time_ms):
            return None
        pattern = shown, (click.position,)
        self._window.extend([(pattern, NO_FEEDBACK)])
        self._tracker.note(click.time_ms)
        if not self._tracker.testable([pattern]):
            return None
        return self._tracker.update({pattern: 1}, run_length * _RUN_LENGTH_FACTOR)

    def unnamed_label(self) -> str:
        """The title of the most clicked result that belongs to no goal."""
        clicks = Counter(shown[clicked[0]] for shown, clicked in self._window.latest())
        slot = max(self._state.tracker.goals.get(UNNAMED, ()), key=clicks.__getitem__, default=None)
        return next((known.title or name for name, known in self._results.by_id.items() if known.slot == slot), "")

    def _open(self, state: FirstClickState) -> None:
        self._state = state
        self._window = ImpressionWindow(state.window, _WINDOW_CLICKS, _WINDOW_CELLS)
        self._tracker = ShareTracker(state.tracker, self._method, self._window.latest, MINUTE, _ALWAYS_STOPS)
        self._slots = self._tracked_slots()

    def _tracked_slots(self) -> dict[str, int]:
        tracked = {slot for slots in self._state.tracker.goals.values() for slot in slots}
        return {name: known.slot for name, known in self._results.by_id.items() if known.slot in tracked}
