"""The `mixture` method: a mixture of click models, with River's text clusters as its prior and its early answer."""

import math
from operator import add
from typing import Final

import msgspec

from models.goals.methods.base import NO_GOAL, Cluster, Context, GoalMethod, Search, pattern_of
from models.goals.mixture.model import Model
from models.goals.mixture.refit import refit
from models.goals.mixture.sample import Pattern
from models.goals.mixture.text_prior import TextPrior
from models.goals.pseudo_documents import NOTHING_EARLIER, Earlier
from models.goals.window import MAX_PAGES, StoredWindow, Window

FIRST_FIT: Final = 8
_REFIT_GROWTH: Final = 0.9
_AFRESH_GROWTH: Final = 2.0
_FINAL_AFRESH_GROWTH: Final = 0.3
_SURPRISE_SLACK: Final = 1.0
_SURPRISE_LIMIT: Final = 25.0
_MIN_PAGES_BETWEEN_FITS: Final = 16


class _State(msgspec.Struct, array_like=True, gc=False):
    window: StoredWindow = msgspec.field(default_factory=StoredWindow)
    model: Model | None = None
    sessions: list[float] = []
    """Faded, by the model's groups."""
    clicks: dict[int, float] = {}
    fitted_on: float = 0.0
    """The pages behind the model, faded."""
    since_fit: int = 0
    since_afresh: int = 0
    usual_loss: float = 0.0
    surprise: float = 0.0


class MixtureMethod(GoalMethod):
    """Each page moves the goals' shares at once. Which result belongs where is fitted again as evidence grows.

    Refits are counted in pages and use no random numbers, so a replay repeats them exactly.
    """

    def __init__(self, context: Context | None = None, state: bytes = b"") -> None:
        super().__init__(context, state)
        self._state = msgspec.msgpack.decode(state, type=_State) if state else _State()
        self._window = Window(self._state.window)
        self._text: TextPrior | None = None
        self._explained: dict[Pattern, tuple[list[float], float]] = {}

    @property
    def surprised(self) -> bool:
        state = self._state
        return state.surprise > _SURPRISE_LIMIT and state.since_fit >= max(
            _MIN_PAGES_BETWEEN_FITS, state.fitted_on / 16
        )

    def click_model(self) -> Model | None:
        return self._state.model

    def pages(self) -> list[Pattern]:
        return self._window.latest()

    def learn_one(self, x: Search, earlier: Earlier = NOTHING_EARLIER) -> None:
        if 1 not in x.values():
            return
        state, page = self._state, pattern_of(x)
        self._window.add(page, earlier)
        state.since_fit += 1
        state.since_afresh += 1
        if state.model:
            posterior, loss = self._explained.get(page) or self._explain(state.model, page)
            state.sessions = list(map(add, state.sessions, posterior))
            # A cumulative sum of how much worse than usual the model explains each page.
            state.surprise = surprise if (surprise := state.surprise + loss - _SURPRISE_SLACK) > 0 else 0.0

    def predict_one(self, x: Search) -> int:
        model, clicked = self._state.model, [position for position, hit in enumerate(x.values()) if hit]
        if not (model and clicked):
            return super().predict_one(x)
        joint, _ = model.chances(list(x), clicked)
        group = joint.index(max(joint))
        return group - 1 if 0 < group < len(joint) - 1 else NO_GOAL

    def fade(self, factor: float) -> None:
        state = self._state
        self._window.fade(factor)
        state.sessions = [count * factor for count in state.sessions]
        state.fitted_on *= factor

    def refresh(self, final: bool = False) -> None:
        state = self._state
        if state.model is None and len(self._window) < FIRST_FIT and self._text_prior().clusters:
            return
        if state.since_fit and (final or self.surprised or state.since_fit >= _REFIT_GROWTH * state.fitted_on):
            growth = _FINAL_AFRESH_GROWTH if final else _AFRESH_GROWTH
            self._refit(afresh=self.surprised or state.since_afresh >= growth * state.fitted_on)

    def clusters(self) -> list[Cluster]:
        state = self._state
        if state.model is None:
            return self._text_clusters()
        # Users who clicked only what no goal explains still had some goal.
        weights = state.model.weights[1:-1]
        unexplained = state.sessions[0] / (sum(weights) or 1)
        clusters = [Cluster(own + unexplained * w, {}) for own, w in zip(state.sessions[1:-1], weights, strict=True)]
        for slot, goal in state.model.goal_of.items():
            clusters[goal - 1].members[slot] = state.clicks[slot]
        return clusters

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode(msgspec.structs.replace(self._state, window=self._window.snapshot()))

    def _explain(self, model: Model, page: Pattern) -> tuple[list[float], float]:
        joint, any_click = model.chances(*page)
        chance = sum(joint)
        loss = min(math.log(any_click / chance) - self._state.usual_loss, _SURPRISE_LIMIT / 4)
        self._explained[page] = explained = [part / chance for part in joint], loss
        return explained

    def _refit(self, afresh: bool) -> None:
        state, browsing = self._state, self.context.browsing
        if found := refit(self._window, self._text_prior(), browsing.habits(), state.model, afresh, self.context.pause):
            pages = sum(found.sessions)
            browsing.add(found.tally, pages, min(state.since_fit, pages))
            state.model, state.sessions, state.clicks = found.model, found.sessions, found.clicks
            state.usual_loss = -found.log_likelihood / pages
            # The window of a query whose list keeps changing is short, but its refits need be no more frequent.
            state.fitted_on = min(state.fitted_on + state.since_fit, MAX_PAGES)
        state.since_fit, state.surprise = 0, 0.0
        self._explained.clear()
        state.since_afresh *= not afresh

    def _text_prior(self) -> TextPrior:
        vectors = self.context.vectors()
        if self._text is None or self._text.vectors is not vectors:
            self._text = TextPrior(vectors, self.context.embeddings())
        return self._text

    def _text_clusters(self) -> list[Cluster]:
        """River's clusters, each supported by the sessions that clicked in it."""
        clusters = [Cluster(0.0, dict.fromkeys(slots, 0.0)) for slots in self._text_prior().clusters]
        owner = {slot: cluster for cluster in clusters for slot in cluster.members}
        for page, weight in self._window:
            slots = [slot for position in page.clicked if (slot := page.shown[position]) in owner]
            for slot in slots:
                owner[slot].sessions += weight / len(slots)
                owner[slot].members[slot] += weight
        return clusters
