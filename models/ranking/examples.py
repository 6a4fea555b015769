"""Makes the ranker's examples from impressions."""

from collections.abc import Callable, Sequence
from typing import Final

from msgspec import Struct, field

from models.arrays import Floats
from models.events import Impression
from models.impressions import ClosedImpression, RankerUse
from models.quota import REFILL_MS, Quota
from models.ranking.ranker import Example, result_key

_APP_BURST: Final = 3000
# One sender must not be able to steer the weights. An untrusted client gets fewer examples than a long session has.
_CLIENT_BURST: Final = 5
_SESSION_BURST: Final = 12
MAX_RESULTS: Final = 100


class ExampleSampler(Struct, array_like=True, gc=False):
    """Chooses what the ranker learns from. A quiet app's every impression is an example, and a busy one needs few."""

    apps: Quota = field(default_factory=Quota)
    senders: Quota = field(default_factory=Quota)

    def choose(self, closed: ClosedImpression, time_ms: int, every_ms: int, partitions: int) -> RankerUse:
        burst = max(_APP_BURST // partitions, 1)
        is_wanted = self.apps.has_token(closed.app, burst, every_ms, time_ms)
        if not (is_wanted or closed.impression.arm) or not closed.is_trainable():
            return RankerUse.NOTHING
        sender = f"{closed.app} {closed.client or closed.user or closed.session}"
        if not self.senders.take(sender, _CLIENT_BURST if closed.client else _SESSION_BURST, REFILL_MS, time_ms):
            return RankerUse.NOTHING
        if not is_wanted:
            return RankerUse.OUTCOME
        self.apps.take(closed.app, burst, every_ms, time_ms)
        return RankerUse.EXAMPLE


def engine_ranks(impression: Impression) -> list[int]:
    """A result that names no `engine_rank` is where the engine put it."""
    told = impression.engine_ranks or [None] * len(impression.results)
    return [rank or impression.offset + position for position, rank in enumerate(told, 1)]


def outcome(closed: ClosedImpression) -> Example:
    good = sorted({click.position for click in closed.clicks if click.satisfied})
    return Example(
        closed.app,
        "" if closed.continued and not good else closed.impression.arm,
        good,
        offset=closed.impression.offset,
    )


def example(closed: ClosedImpression, propensity: Sequence[float], features: Callable[[], Floats]) -> Example:
    """Of the top of an impression."""
    made, shown = outcome(closed), closed.impression
    size = min(len(shown.results), MAX_RESULTS)
    made.good = [position for position in made.good if position < size]
    made.keys = list(map(result_key, shown.results[:size]))
    made.propensity = [propensity[min(position, len(propensity) - 1)] for position in range(size)]
    made.engine_ranks = engine_ranks(shown)[:size]
    if 0 < len(made.good) < size:
        made.features = features()[:size].astype("<f4").tobytes()
    return made
