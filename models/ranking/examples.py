"""The ranker's examples: which impressions become one, and what it holds."""

from collections.abc import Sequence
from typing import Final

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from models.events import NO_TIME
from models.impressions import ClosedImpression, PastImpression, RankerUse
from models.keys import name_hash
from models.options import DAY
from models.quota import REFILL_MS, Quota
from models.ranking.features import Columns, Described, Lookups, Situation, engine_ranks, goal_numbers, session_goal
from models.ranking.rates import MAX_RESULTS, by_position

_DAILY_BURST: Final = 1000
# The steady rate is kept over this many examples at a time.
_STEADY_BURST: Final = 10
# One sender must not be able to steer the weights. An untrusted client gets fewer examples than a long session has.
_CLIENT_BURST: Final = 5
_SESSION_BURST: Final = 12


class ExampleSampler(Struct, array_like=True, gc=False):
    """Chooses what the ranker learns from: a quiet app's every clicked impression, and a few of a busy one's."""

    apps: Quota = field(default_factory=Quota)
    senders: Quota = field(default_factory=Quota)
    bursts: Quota = field(default_factory=Quota)
    full: tuple[str, int] = ("", 0)
    """An app, and the period of time in which it was last found to have no room."""

    def choose(self, closed: ClosedImpression, time_ms: int, every_ms: int, partitions: int) -> RankerUse:
        """The limits are the whole app's. Sessions are spread evenly, so each partition takes an equal part of them."""
        every_ms *= partitions
        if (period := (closed.app, time_ms // (_STEADY_BURST * every_ms))) == self.full:
            return RankerUse.NOTHING
        burst = max(_DAILY_BURST // partitions, 1)
        quota, limit = self.apps, (_STEADY_BURST, every_ms)
        if not quota.has_room(closed.app, *limit, time_ms):
            quota, limit = self.bursts, (burst, DAY // burst)
        if not quota.has_room(closed.app, *limit, time_ms):
            self.full = period
            return RankerUse.NOTHING
        sender = f"{closed.app} {closed.client or closed.user or closed.session}"
        most = _CLIENT_BURST if closed.client else _SESSION_BURST
        if not (closed.teaches_ranking() and self.senders.take(sender, most, REFILL_MS, time_ms)):
            return RankerUse.NOTHING
        quota.take(closed.app, *limit, time_ms)
        return RankerUse.EXAMPLE


class Example(Struct, array_like=True, gc=False):
    """The top of a clicked impression, as the ranker learns from it. Its lists are in the order shown."""

    app: str
    arm: str
    good: list[int]
    """Positions with a satisfied click."""
    keys: list[int] = []
    """The hash of each result."""
    propensity: list[float] = []
    engine_ranks: list[int] = []
    offset: int = 0
    features: bytes = b""
    """A row of float32 for each result. It is empty unless there are results to compare."""
    names: list[str] = []
    """Of the columns of `features`."""
    lookups: Lookups = field(default_factory=Lookups)
    converted: list[int] = []
    """Positions whose result has converted."""
    time_ms: int = NO_TIME
    buyer: str = ""
    """The `buyer_key` of its session, if a later conversion could be credited to it."""
    user: str = ""
    """The `buyer_key` of its user, if it has one."""
    closed_ms: int = NO_TIME
    goal_below: list[float] = []
    """`session_goal` after its first click, for the results below that click, if one of them then satisfied."""

    def columns(self) -> Columns:
        matrix = np.frombuffer(self.features, "<f4").reshape(len(self.keys), len(self.names))
        return dict(zip(self.names, matrix.T.astype(float), strict=True))

    def set_columns(self, columns: Columns) -> None:
        self.names = list(columns)
        self.features = np.array(list(columns.values()), "<f4")[:, : len(self.keys)].T.tobytes()


def find_example(examples: Sequence[Example], result: str) -> tuple[Example, int] | None:
    """The example in which a result satisfied, or else the first that showed it, unless it has been credited."""
    key = name_hash(result)
    shown = [(one, one.keys.index(key)) for one in examples if key in one.keys]
    if not shown or any(position in one.converted for one, position in shown):
        return None
    return max(shown, key=lambda pair: pair[1] in pair[0].good)


def example(
    closed: ClosedImpression, situation: Situation, described: Described, propensity: Sequence[float], time_ms: int
) -> Example:
    shown = closed.impression
    size = min(len(shown.results), MAX_RESULTS)
    clicks = [click for click in closed.clicks if click.position < size]
    made = Example(closed.app, shown.arm, sorted({click.position for click in clicks if click.satisfied}))
    made.converted = sorted({click.position for click in clicks if click.converted})
    made.keys = described.keys[:size].tolist()
    made.propensity = by_position(propensity, size)
    made.engine_ranks = engine_ranks(shown)[:size]
    made.offset = shown.offset
    strings = {name: strings.top(size) for name, strings in described.lookups.strings.items()}
    made.lookups = replace(described.lookups, strings=strings, goals=goal_numbers(situation) if closed.user else [])
    made.time_ms = time_ms
    if size > 1:
        made.set_columns(described.columns)
    if made.good and made.good[-1] > clicks[0].position:
        history = [*closed.history, PastImpression(shown, clicks[:1])]
        if (column := session_goal(situation, history).get("session_goal")) is not None:
            made.goal_below = column[clicks[0].position + 1 : size].tolist()
    return made
