"""The `river` method: River's TextClust clusters feedback sessions as they close, and its clusters are the goals.

The default method runs this one inside itself.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Final

import msgspec

from models.goals.method import (
    ClickedImpression,
    ClickPattern,
    Cluster,
    Feedback,
    GoalMethod,
    MethodContext,
)
from models.goals.pseudo_documents import identity_term, result_document, session_document, session_feedback
from models.text.clusters import Micro, MicroClusters
from models.text.vectors import Vector, dot, strongest, unit

# A session joins a cluster if they have about this many words in common, so short titles need a higher cosine than
# snippets do. Larger values give more, narrower goals. The first was tuned on AMBIENT with simulated clicks. The second
# was tuned on merged queries of the Best Buy log, where the ARI hardly changes between 0.18 and 0.33.
_SHARED_TERMS: Final = 1.3
_MAX_JOIN_COSINE: Final = 0.28
# When sampling, River is given this power of each result's sessions: 3 of 10, and 16 of 1,000.
_SAMPLE_POWER: Final = 0.4
# The click model's search can start with a goal for each of this many results.
FEW_RESULTS: Final = 16
# Later clicks are rare while they number less than this share of the sessions, with these few added at the start.
_RARE_LATER_CLICKS: Final = 0.15
_PRIOR_SESSIONS: Final = 20
# These four bound a query's state.
_MAX_COUNTED: Final = 400
_MAX_CLUSTERS: Final = 24
_TERMS_PER_CLUSTER: Final = 60
_MIN_WEIGHT: Final = 0.1
# Results that say nothing but the query's own words are alike, so they share this term. No word starts with "#".
_ONLY_THE_QUERY: Final = {"#": 1.0}


class _State(msgspec.Struct, array_like=True, gc=False):
    micros: list[Micro] = []
    sessions: dict[int, float] = {}
    """By slot: the decayed number of sessions that clicked it. A session with several clicks is shared out."""
    learned: int = 0
    """The sessions that River has been given."""
    later_clicks: float = 0.0
    """The decayed number of clicks that were not their session's first."""
    given: dict[int, float] = {}
    """By slot: the decayed number of its sessions that River has been given."""


class RiverMethod(GoalMethod):
    """Every session is counted, so shares are exact.

    With `samples`, River is given fewer and fewer of each result's sessions. That keeps a busy query cheap, and
    stops one popular result from drowning out the words of the rest of its cluster. It is then given none of a query
    with few results and no text, since it could only repeat what the click model finds by itself.
    """

    def __init__(self, context: MethodContext | None = None, state: bytes = b"", samples: bool = False) -> None:
        super().__init__(context, state)
        self.samples = samples
        self._state = msgspec.msgpack.decode(state, type=_State) if state else _State()
        self._river: MicroClusters | None = None
        self._vectors: dict[int, Vector] | None = None
        self._documents: dict[int, Vector] = {}

    def learn_many(self, impressions: Sequence[ClickedImpression]) -> None:
        for (pattern, earlier), times in Counter(impressions).items():
            self.learn_pattern(pattern, earlier, times)

    def learn_pattern(self, pattern: ClickPattern, earlier: Feedback, times: int) -> None:
        shown, clicked = pattern
        state = self._state
        state.later_clicks += times * (len(clicked) - 1)
        for position in clicked:
            state.sessions[shown[position]] = state.sessions.get(shown[position], 0.0) + times / len(clicked)
        while times and (due := [position for position in clicked if self._is_due(shown[position])]):
            times -= 1
            for position in due:
                state.given[shown[position]] = state.given.get(shown[position], 0.0) + 1
            for positions in [(one,) for one in due] if self._is_comparison(shown, clicked) else [clicked]:
                self._cluster(self._document(shown, positions, earlier))

    def decay(self, factor: float) -> None:
        state = self._state
        counted = sorted(state.sessions.items(), key=lambda pair: -pair[1])[:_MAX_COUNTED]
        state.sessions = {slot: count * factor for slot, count in counted if count * factor > _MIN_WEIGHT / 2}
        state.given = {slot: count * factor for slot, count in state.given.items() if slot in state.sessions}
        state.later_clicks *= factor
        state.micros = [
            (weight * factor, {term: value * factor for term, value in strongest(terms, _TERMS_PER_CLUSTER).items()})
            for weight, terms in sorted(self._micros(), key=lambda micro: -micro[0])[:_MAX_CLUSTERS]
            if weight * factor > _MIN_WEIGHT
        ]
        self._river = None

    def clusters(self) -> list[Cluster]:
        micros = [terms for _, terms in self._micros()]
        sessions = self._state.sessions
        least = self._join_cosine()
        centres = [unit(terms) for terms in micros]
        clusters = [Cluster(0.0, {}) for _ in micros]
        for slot, vector in self.context.vectors().items() if micros else ():
            fit = [terms.get(identity_term(slot), 0.0) for terms in micros]
            if not any(fit):
                # River has had no session of this result, so its text must be close enough to have joined.
                fit = [max(0.0, dot(vector, centre) - least) for centre in centres]
            if best := max(fit):
                cluster = clusters[fit.index(best)]
                cluster.members[slot] = sessions.get(slot, 0.0)
                cluster.sessions += cluster.members[slot]
        unplaced = sum(sessions.values()) - sum(cluster.sessions for cluster in clusters)
        return [*(cluster for cluster in clusters if cluster.members), Cluster(max(unplaced, 0.0), {})]

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode(msgspec.structs.replace(self._state, micros=self._micros()))

    def _micros(self) -> list[Micro]:
        return self._river.micros() if self._river else self._state.micros

    def _is_due(self, slot: int) -> bool:
        """Whether River is to be given one more session of a result."""
        state = self._state
        if not self.samples:
            return True
        if state.given.get(slot, 0.0) + 0.5 >= state.sessions.get(slot, 0.0) ** _SAMPLE_POWER:
            return False
        vectors = self.context.vectors()
        return len(vectors) > FEW_RESULTS or any(vectors.values())

    def _is_comparison(self, shown: tuple[int, ...], clicked: tuple[int, ...]) -> bool:
        """Whether a rare session clicked results that share no word. In a sample, it would tie them for everybody."""
        state = self._state
        if not self.samples or state.later_clicks > _RARE_LATER_CLICKS * (
            sum(state.sessions.values()) + _PRIOR_SESSIONS
        ):
            return False
        vectors = self.context.vectors()
        return any(vectors.values()) and not set.intersection(*(set(vectors.get(shown[n], ())) for n in clicked))

    def _join_cosine(self) -> float:
        """A session with several clicks may span two goals and chain them together, so such sessions must be closer."""
        vectors = self.context.vectors()
        terms = max(sum(map(len, vectors.values())), 1) / max(len(vectors), 1)
        clicks = 1 + self._state.later_clicks / max(sum(self._state.sessions.values()), 1)
        return min(_SHARED_TERMS * clicks**3 / terms, _MAX_JOIN_COSINE)

    def _document(self, shown: tuple[int, ...], clicked: tuple[int, ...], earlier: Feedback) -> Vector:
        vectors = self.context.vectors()
        if self._vectors is not vectors:
            self._vectors = vectors
            self._documents.clear()
        settings = self.context.settings
        feedback = session_feedback(shown, clicked, earlier, settings, vectors)
        blank = _ONLY_THE_QUERY if any(vectors.values()) else {}
        for slot in {*feedback.clicked, *feedback.skipped} - self._documents.keys():
            self._documents[slot] = result_document(slot, vectors[slot] or blank)
        return session_document(feedback, self._documents)

    def _cluster(self, document: Vector) -> None:
        state = self._state
        if self._river is None:
            self._river = MicroClusters(state.micros, state.learned)
        self._river.learn(document, self._join_cosine())
        state.learned += 1
        if len(self._river) > 2 * _MAX_CLUSTERS:
            self.decay(1.0)
