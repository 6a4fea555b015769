"""Click rates: one table for each query, and one for each app that also covers field values and similar queries."""

import math
import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Final, NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from models.arrays import Floats
from models.events import NO_TIME
from models.impressions import JudgedClick
from models.keys import name_hash
from models.options import HOUR, MINUTE
from models.spans import Spans

Keys: TypeAlias = NDArray[np.uint64]

SATISFIED: Final = 0
CLICKS: Final = 1
"""In a query's table."""
CONVERSIONS: Final = 1
"""In an app's table."""
EXAMINATIONS: Final = 2
TOTAL: Final = 0
"""The key of the row that adds up all results. Every table has it."""
_TOTAL_KEY: Final = np.array([TOTAL], np.uint64)

MAX_RESULTS: Final = 100
"""Only the top of a longer list is learned from."""
# At 20 bytes a row, these are 8 KB for a query, and 1.2 MB for the table that every server loads for an app.
MAX_QUERY_ROWS: Final = 400
MAX_APP_ROWS: Final = 60_000
# A query's impressions within this part of a half-life weigh the same, which is wrong by 1% at most.
_TICKS_A_HALF_LIFE: Final = 64
_LISTS_A_TICK: Final = 16


def hashes(names: Iterable[str]) -> Keys:
    return np.fromiter(map(name_hash, names), np.uint64)


def paired(scopes: Keys | int, keys: Keys) -> Keys:
    """The keys of results or values within a scope, such as a field or a query. They never equal a result's own."""
    return (np.asarray(scopes, np.uint64)[..., None] | np.uint64(1)) << np.uint64(32) | keys


def with_total(keys: Keys, counts: Floats) -> tuple[Keys, Floats]:
    return np.concatenate([_TOTAL_KEY, keys]), np.concatenate([counts.sum(0, keepdims=True), counts])


class StoredRates(Struct, array_like=True, gc=False):
    keys: bytes = bytes(8)
    counts: bytes = bytes(12)
    decayed_ms: int = NO_TIME


class Batch(Struct, array_like=True, gc=False):
    """Counts that are yet to be added to a table. A key may come more than once."""

    keys: bytes
    counts: bytes
    time_ms: int

    @classmethod
    def of(cls, keys: Keys, counts: Floats, time_ms: int) -> "Batch":
        return cls(keys.tobytes(), counts.astype("<f4").tobytes(), time_ms)


class RateTable:
    """Three decayed counts for each key. The keys are sorted, so that a server can use the table as it is stored."""

    def __init__(self, stored: StoredRates | None = None) -> None:
        stored = stored or StoredRates()
        self._keys = np.frombuffer(stored.keys, "<u8")
        self._counts = np.frombuffer(stored.counts, "<f4").reshape(-1, 3)
        self._decayed_ms = stored.decayed_ms

    def __len__(self) -> int:
        return len(self._keys) - 1

    def snapshot(self) -> StoredRates:
        return StoredRates(self._keys.tobytes(), self._counts.tobytes(), self._decayed_ms)

    def total(self) -> list[float]:
        return list(self._counts[TOTAL].tolist())

    def get(self, keys: Keys) -> Floats:
        """Adds an axis, with each key's counts."""
        rows = self._keys.searchsorted(keys, "right") - 1
        counts = self._counts.take(rows, 0).astype(float)
        counts[self._keys.take(rows) != keys] = 0
        return counts

    def within(self, scopes: Sequence[int], keys: Keys, column: int) -> Floats:
        """A row for each scope, with one count of its total and then of each key."""
        wanted = paired(np.array(scopes, np.uint64), np.concatenate([_TOTAL_KEY, keys]))
        rows = self._keys.searchsorted(wanted, "right") - 1
        return np.asarray(self._counts[rows, column] * (self._keys.take(rows) == wanted), float)

    def expected(self, counts: Floats, column: int) -> Floats:
        """The clicks that a usual result would have had, if it had been shown where these were."""
        total = self.total()
        return np.asarray(counts[:, EXAMINATIONS] * ((total[column] + 0.1) / (total[EXAMINATIONS] + 1)))

    def lift(self, counts: Floats, column: int, prior: float) -> Floats:
        """Clicks over those expected, smoothed towards 1, as a logarithm."""
        return np.asarray(np.log((counts[:, column] + prior) / (self.expected(counts, column) + prior)))

    def add(self, batches: Sequence[Batch], half_life_ms: int, active: Spans, most_rows: int) -> None:
        """Counts fade only while the app is `active`."""
        latest_ms = max(self._decayed_ms, *(batch.time_ms for batch in batches))
        self._counts = self._counts * 2 ** (active.elapsed_ms(latest_ms, self._decayed_ms) / half_life_ms)
        self._decayed_ms = latest_ms
        all_keys = []
        all_counts = []
        for batch in batches:
            weight = 2 ** (active.elapsed_ms(latest_ms, batch.time_ms) / half_life_ms)
            all_keys.append(np.frombuffer(batch.keys, "<u8"))
            all_counts.append(np.frombuffer(batch.counts, "<f4").reshape(-1, 3) * weight)
        keys = np.concatenate(all_keys)
        rows = self._keys.searchsorted(keys, "right") - 1
        is_new = self._keys[rows] != keys
        if is_new.any():
            new = np.unique(keys[is_new])
            places = self._keys.searchsorted(new)
            self._keys = np.insert(self._keys, places, new)
            # Inserting whole rows is five times slower.
            self._counts = np.insert(self._counts, np.repeat(3 * places, 3), 0).reshape(-1, 3)
            rows = self._keys.searchsorted(keys)
        np.add.at(self._counts, rows, np.concatenate(all_counts))
        if len(self._keys) > most_rows:
            self._keep_most_used(most_rows * 3 // 4)

    def _keep_most_used(self, count: int) -> None:
        use = self._counts @ (5, 5, 1)
        use[TOTAL] = np.inf
        kept = np.sort(np.argsort(-use, kind="stable")[:count])
        self._keys = self._keys[kept]
        self._counts = self._counts[kept]


def by_position(propensity: Sequence[float], size: int) -> list[float]:
    """The last propensity stands for all lower positions."""
    return [*propensity[:size], *[propensity[-1]] * (size - len(propensity))]


# A result may take this many clicks in a few minutes, plus this multiple of what its last hour leads one to expect. The
# figures are not tuned on data. Steady traffic passes, and a result that really takes off is let through in an hour.
_FREE_CLICKS: Final = 3
_USUAL_TIMES: Final = 3
_RECENT_MS: Final = 5 * MINUTE
_USUAL_MS: Final = HOUR
# A result that so many others have been clicked after is in no burst.
_WATCHED_RESULTS: Final = 200


class BurstLimiter(Struct, array_like=True, gc=False):
    """Keeps a burst of clicks on one result out of what is learned, however many sessions they come from."""

    since_ms: int = NO_TIME
    clicks: dict[int, tuple[float, float, int]] = {}
    """Each result's recent and usual clicks, as two decayed counts, and the time of its latest."""

    def admits(self, results: Iterable[int], time_ms: int) -> bool:
        """Whether an impression with clicks on these may be learned from."""
        if self.since_ms == NO_TIME:
            self.since_ms = time_ms
        clicks = self.clicks
        counted = {}
        for result in results:
            recent, usual, latest_ms = clicks[result] = clicks.pop(result, (0.0, 0.0, time_ms))
            gap_ms = abs(time_ms - latest_ms)
            recent *= math.exp(-gap_ms / _RECENT_MS)
            usual *= math.exp(-gap_ms / _USUAL_MS)
            if recent > _FREE_CLICKS and recent > _FREE_CLICKS + _USUAL_TIMES * self._recent_part(time_ms) * usual:
                return False
            counted[result] = recent + 1, usual + 1, time_ms
        clicks |= counted
        while len(clicks) > _WATCHED_RESULTS:
            del clicks[next(iter(clicks))]
        return True

    def _recent_part(self, time_ms: int) -> float:
        """Of steady clicks. It starts at 1, since nothing is unusual until there is a past to compare it with."""
        age_ms = abs(time_ms - self.since_ms) + 1
        return _RECENT_MS * math.expm1(-age_ms / _RECENT_MS) / (_USUAL_MS * math.expm1(-age_ms / _USUAL_MS))


class Fading(NamedTuple):
    """How an app's showings are weighed: by position, and by age."""

    propensity: Sequence[float]
    half_life_ms: int
    active: Spans


class QueryRates(Struct, array_like=True, gc=False):
    """A query's table, and the clicked impressions of the present tick, in which equal lists are counted once."""

    stored: StoredRates | None = None
    impressions: int = 0
    tick_ms: int = NO_TIME
    lists: dict[bytes, int] = {}
    """How often each list was shown, by its results' hashes."""
    clicks: dict[int, tuple[int, int]] = {}
    """Each result's satisfied clicks, and all its clicks."""
    bursts: BurstLimiter | None = None

    @property
    def has_come_again(self) -> bool:
        """Half of all queries never do, and they get no table."""
        return self.impressions > 1 or self.stored is not None

    def admits(self, results: list[str], clicks: Sequence[JudgedClick], time_ms: int) -> bool:
        if not (self.impressions or self.stored):
            return True
        self.bursts = self.bursts or BurstLimiter()
        return self.bursts.admits([name_hash(results[click.position]) for click in clicks], time_ms)

    def add(self, results: list[str], clicks: Sequence[JudgedClick], time_ms: int, fading: Fading) -> None:
        if abs(time_ms - self.tick_ms) * _TICKS_A_HALF_LIFE > fading.half_life_ms or len(self.lists) >= _LISTS_A_TICK:
            self.end_tick(fading)
        if not self.lists:
            self.tick_ms = time_ms
        self.impressions += 1
        shown = _packed_hashes(tuple(results[:MAX_RESULTS]))
        self.lists[shown] = self.lists.get(shown, 0) + 1
        satisfying = {click.position for click in clicks if click.satisfied}
        for position in {click.position for click in clicks if click.position < MAX_RESULTS}:
            satisfied, clicked = self.clicks.get(key := name_hash(results[position]), (0, 0))
            self.clicks[key] = satisfied + (position in satisfying), clicked + 1

    def end_tick(self, fading: Fading) -> None:
        if self.lists:
            self.stored = self.with_tick(fading)
            self.lists = {}
            self.clicks = {}

    def with_tick(self, fading: Fading) -> StoredRates:
        """The table as it would be if the tick ended now."""
        table = RateTable(self.stored)
        if self.lists:
            listed = np.frombuffer(b"".join(self.lists), "<u4")
            keys = np.concatenate([np.fromiter(self.clicks, np.uint64), listed])
            counts = np.zeros((len(keys), 3))
            row = len(self.clicks)
            counts[:row, :EXAMINATIONS] = np.reshape(list(self.clicks.values()), (-1, 2))
            for shown, times in self.lists.items():
                size = len(shown) // 4
                counts[row : row + size, EXAMINATIONS] = np.multiply(by_position(fading.propensity, size), times)
                row += size
            batch = Batch.of(*with_total(keys, counts), self.tick_ms)
            table.add([batch], fading.half_life_ms, fading.active, MAX_QUERY_ROWS)
        return table.snapshot()


@lru_cache(maxsize=1000)
def _packed_hashes(results: tuple[str, ...]) -> bytes:
    return struct.pack(f"<{len(results)}I", *map(name_hash, results))
