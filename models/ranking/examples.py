"""Makes the ranker's examples from pages."""

from collections.abc import Callable, Sequence
from typing import Final

from msgspec import Struct

from models.arrays import Floats
from models.events import Impression
from models.pages import Page
from models.ranking.ranker import Example, result_key

BURST: Final = 3000
MAX_RESULTS: Final = 100


class Sampler(Struct, array_like=True, gc=False):
    """A token bucket for each app, in event time. A quiet app's every page is an example; a busy one needs few."""

    full_at_ms: dict[str, int] = {}

    def has_room(self, app: str, time_ms: int, burst_ms: int) -> bool:
        return self.full_at_ms.get(app, 0) - time_ms < burst_ms

    def take(self, app: str, time_ms: int, every_ms: int) -> None:
        self.full_at_ms[app] = max(self.full_at_ms.get(app, 0), time_ms) + every_ms

    def forget_full(self, clock_ms: int) -> None:
        self.full_at_ms = {app: at_ms for app, at_ms in self.full_at_ms.items() if at_ms > clock_ms - 86_400_000}


def engine_ranks(impression: Impression) -> list[int]:
    """A result that names no `engine_rank` is where the engine put it."""
    told = impression.engine_ranks or [None] * len(impression.results)
    return [rank or impression.offset + position for position, rank in enumerate(told, 1)]


def outcome(page: Page) -> Example:
    good = sorted({click.position for click in page.clicks if click.satisfied})
    return Example(
        page.app, "" if page.continued and not good else page.impression.arm, good, offset=page.impression.offset
    )


def example(page: Page, propensity: Sequence[float], features: Callable[[], Floats]) -> Example:
    """Of the top of a page."""
    made, shown = outcome(page), page.impression
    size = min(len(shown.results), MAX_RESULTS)
    made.good = [position for position in made.good if position < size]
    made.keys = list(map(result_key, shown.results[:size]))
    made.propensity = [propensity[min(position, len(propensity) - 1)] for position in range(size)]
    made.engine_ranks = engine_ranks(shown)[:size]
    if 0 < len(made.good) < size:
        made.features = features()[:size].astype("<f4").tobytes()
    return made
