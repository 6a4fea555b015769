"""Click rates: one table for each query, and one for each app that also covers field values and similar queries."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Final, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from models.arrays import Floats
from models.events import NO_TIME
from models.impressions import JudgedClick
from models.keys import fingerprint
from models.options import HOUR, MINUTE
from models.quota import Quota
from models.spans import Spans

Keys: TypeAlias = NDArray[np.uint64]
FirstImpression: TypeAlias = tuple[list[str], Sequence[JudgedClick], int]
"""The results, clicks and time of a query that has been clicked on once."""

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
# Decaying touches every row, so it is done in steps. They are small beside any sensible half-life.
_DECAY_STEP: Final = 0.02
_ROWS_AN_UNMERGED_ADD: Final = 2000
_LONGEST_UNMERGED_MS: Final = MINUTE


@lru_cache(maxsize=100_000)
def name_hash(name: str) -> int:
    return fingerprint(name) >> 32


def hashes(names: Iterable[str]) -> Keys:
    return np.fromiter(map(name_hash, names), np.uint64)


def paired(scopes: Keys | int, keys: Keys) -> Keys:
    """The keys of results or values within a scope, such as a field or a query. They never equal a result's own."""
    return (np.asarray(scopes, np.uint64)[..., None] | np.uint64(1)) << np.uint64(32) | keys


def with_total(keys: Keys, counts: Floats) -> tuple[Keys, Floats]:
    return np.concatenate([_TOTAL_KEY, keys]), np.concatenate([counts.sum(0, keepdims=True), counts])


def rates_name(query: str, filters: str) -> str:
    """Whose rates a list has: its query's or, on a browse page, its filters'. No query starts with a space."""
    return query or f" {filters}"


class StoredRates(Struct, array_like=True, gc=False):
    keys: bytes = bytes(8)
    counts: bytes = bytes(12)
    decayed_ms: int = NO_TIME
    first_ms: int = NO_TIME


class RateTable:
    """Three decayed counts for each key. The keys are sorted, so that a server can use the table as it is stored."""

    def __init__(self, stored: StoredRates | None = None) -> None:
        stored = stored or StoredRates()
        self._keys = np.frombuffer(stored.keys, "<u8")
        self._counts = np.frombuffer(stored.counts, "<f4").reshape(-1, 3).astype(float)
        self._decayed_ms = stored.decayed_ms
        self._unmerged: list[tuple[Keys, Floats]] = []
        self._most_rows = 0
        self._latest_ms = self._merged_ms = NO_TIME
        self.first_ms = stored.first_ms

    def __len__(self) -> int:
        return len(self._keys) - 1

    def snapshot(self) -> StoredRates:
        self._merge()
        return StoredRates(self._keys.tobytes(), self._counts.astype("<f4").tobytes(), self._decayed_ms, self.first_ms)

    def total(self) -> list[float]:
        return list(self._counts[TOTAL].tolist())

    def get(self, keys: Keys) -> Floats:
        """Adds an axis, with each key's counts."""
        rows = self._keys.searchsorted(keys, "right") - 1
        counts = self._counts.take(rows, 0)
        counts[self._keys.take(rows) != keys] = 0
        return counts

    def within(self, scopes: Sequence[int], keys: Keys, column: int) -> Floats:
        """A row for each scope, with one count of its total and then of each key."""
        wanted = paired(np.array(scopes, np.uint64), np.concatenate([_TOTAL_KEY, keys]))
        rows = self._keys.searchsorted(wanted, "right") - 1
        return np.asarray(self._counts[rows, column] * (self._keys.take(rows) == wanted))

    def lift(self, counts: Floats, column: int, prior: float) -> Floats:
        """Clicks over those expected from where a result was shown, smoothed towards 1, as a logarithm."""
        total = self.total()
        usual = (total[column] + 0.1) / (total[EXAMINATIONS] + 1)
        return np.asarray(np.log((counts[:, column] + prior) / (counts[:, EXAMINATIONS] * usual + prior)))

    def weight_at(self, time_ms: int, half_life_ms: int, active: Spans) -> float:
        """Decays the table up to this time, while the app was `active`, and gives the weight of counts from then."""
        if self.first_ms == NO_TIME:
            self.first_ms = self._decayed_ms = time_ms
        self._latest_ms = time_ms
        half_lives = active.elapsed_ms(self._decayed_ms, time_ms) / half_life_ms
        if half_lives <= _DECAY_STEP:
            return float(2**half_lives)
        self._merge()
        self._counts *= 2**-half_lives
        self._decayed_ms = time_ms
        return 1.0

    def add(self, keys: Keys, counts: Floats, most_rows: int) -> None:
        """A key may come more than once. Adding a key copies the table, so a large, busy one gathers several calls."""
        self._unmerged.append((keys, counts))
        self._most_rows = most_rows
        is_due = abs(self._latest_ms - self._merged_ms) >= _LONGEST_UNMERGED_MS
        if is_due or len(self._unmerged) * _ROWS_AN_UNMERGED_ADD > len(self._keys):
            self._merge()

    def _merge(self) -> None:
        if not self._unmerged:
            return
        keys, counts = map(np.concatenate, zip(*self._unmerged, strict=True))
        self._unmerged = []
        self._merged_ms = self._latest_ms
        rows = self._keys.searchsorted(keys, "right") - 1
        is_new = self._keys[rows] != keys
        if is_new.any():
            new = np.unique(keys[is_new])
            places = self._keys.searchsorted(new)
            self._keys = np.insert(self._keys, places, new)
            self._counts = np.insert(self._counts, places, 0, axis=0)
            rows = self._keys.searchsorted(keys)
        np.add.at(self._counts, rows, counts)
        if len(self._keys) > self._most_rows:
            self._keep_most_used(self._most_rows * 3 // 4)

    def _keep_most_used(self, count: int) -> None:
        use = self._counts @ (5, 5, 1)
        use[TOTAL] = np.inf
        kept = np.sort(np.argsort(-use, kind="stable")[:count])
        self._keys = self._keys[kept]
        self._counts = self._counts[kept]


class QueryRates:
    """Gathers a query's clicked impressions, and adds them to its table only when that is read."""

    __slots__ = ("_clicks", "_lists", "_table", "first_ms", "has_come_again", "senders")

    def __init__(self, table: RateTable | None, time_ms: int) -> None:
        self._table = table
        self.first_ms = table.first_ms if table else time_ms
        self.has_come_again = table is not None
        self.senders = Quota()
        self._lists: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        self._clicks: list[tuple[str, bool, int]] = []

    @classmethod
    def after(cls, results: list[str], clicks: Sequence[JudgedClick], time_ms: int) -> "QueryRates":
        """From a `FirstImpression`."""
        rates = cls(None, time_ms)
        rates.add(results, clicks, time_ms)
        rates.has_come_again = False
        return rates

    def add(self, results: list[str], clicks: Sequence[JudgedClick], time_ms: int) -> None:
        self.has_come_again = True
        self._lists[tuple(results[:MAX_RESULTS])].append(time_ms)
        satisfied: dict[int, bool] = {}
        for click in clicks:
            if click.position < MAX_RESULTS:
                satisfied[click.position] = click.satisfied or satisfied.get(click.position, False)
        self._clicks += [(results[position], good, time_ms) for position, good in satisfied.items()]

    def table(self, propensity: Sequence[float], half_life_ms: int, active: Spans) -> RateTable:
        table = self._table = self._table or RateTable()
        if not self._lists:
            return table
        table.weight_at(self.first_ms, half_life_ms, active)
        latest_ms = max(map(max, self._lists.values()))
        weight = table.weight_at(latest_ms, half_life_ms, active)
        counts: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * 3)
        for names, times_ms in self._lists.items():
            shown = sum(2 ** (active.elapsed_ms(latest_ms, time_ms) / half_life_ms) for time_ms in times_ms)
            for name, chance in zip(names, by_position(propensity, len(names)), strict=True):
                counts[name][EXAMINATIONS] += shown * chance
        for name, satisfied, time_ms in self._clicks:
            clicked = 2 ** (active.elapsed_ms(latest_ms, time_ms) / half_life_ms)
            counts[name][CLICKS] += clicked
            counts[name][SATISFIED] += clicked * satisfied
        table.add(*with_total(hashes(counts), weight * np.array(list(counts.values()))), MAX_QUERY_ROWS)
        self._lists.clear()
        self._clicks.clear()
        return table


def by_position(propensity: Sequence[float], size: int) -> list[float]:
    """The last propensity stands for all lower positions."""
    return [*propensity[:size], *[propensity[-1]] * (size - len(propensity))]


# A result may take this many clicks in a few minutes, plus this multiple of what its last hour leads one to expect. The
# figures are not tuned on data. Steady traffic passes, and a result that really takes off is let through in an hour.
_FREE_CLICKS: Final = 3
_USUAL_TIMES: Final = 3
_RECENT_MS: Final = 5 * MINUTE
_USUAL_MS: Final = HOUR
_WATCHED_RESULTS: Final = 50_000


class BurstLimiter:
    """Keeps a burst of clicks on one result out of what is learned, however many sessions they come from."""

    def __init__(self) -> None:
        self._since_ms = NO_TIME
        self._clicks: OrderedDict[Hashable, tuple[float, float, int]] = OrderedDict()
        """Each result's recent and usual clicks, as two decayed counts, and the time of its latest."""

    def admits(self, results: Iterable[Hashable], time_ms: int, first_ms: int) -> bool:
        """Whether an impression with clicks on these may be learned from. Its query or app began at `first_ms`."""
        if self._since_ms == NO_TIME:
            self._since_ms = time_ms
        # Nothing can be called unusual until there is a past to compare it with.
        age_ms = min(abs(time_ms - first_ms), abs(time_ms - self._since_ms)) + 1
        share = _RECENT_MS * math.expm1(-age_ms / _RECENT_MS) / (_USUAL_MS * math.expm1(-age_ms / _USUAL_MS))
        counted = {}
        for result in results:
            recent, usual, latest_ms = self._clicks.get(result, (0.0, 0.0, time_ms))
            gap_ms = abs(time_ms - latest_ms)
            recent *= math.exp(-gap_ms / _RECENT_MS)
            usual *= math.exp(-gap_ms / _USUAL_MS)
            if recent > _FREE_CLICKS + _USUAL_TIMES * share * usual:
                return False
            counted[result] = recent + 1, usual + 1, time_ms
        for result, counts in counted.items():
            self._clicks[result] = counts
            self._clicks.move_to_end(result)
        while len(self._clicks) > _WATCHED_RESULTS:
            self._clicks.popitem(last=False)
        return True
