"""Features from a team's own fields. They need no configuration, because a field's values say what kind it is."""

import math
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice, repeat
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct

from models.arrays import Floats

PREFIX: Final = "fields."
LIKING: Final = ".liking"
RATE: Final = ".rate"
MAX_FIELDS: Final = 32
MAX_VALUES: Final = 32
"""In a list of strings."""
# A list's numbers are divided by at least this, so that 19.99 and 20.00 count as alike.
_MIN_DEVIATION: Final = 1e-3
_MOST_DEVIATIONS: Final = 3.0
# A session's taste for high or low numbers is smoothed with this many neutral clicks. It was tuned on the first half of
# RankLens.
_NEUTRAL_CLICKS: Final = 3

Row: TypeAlias = dict[str, Any]
"""One result's fields. They may be as a request wrote them, so values of any other kind are passed over."""


class Strings(Struct, array_like=True, gc=False):
    """One field's strings in one list."""

    distinct: list[str]
    rows: list[int]
    numbers: list[int]
    """With `rows`, each occurrence of a string: whose it is, and its place in `distinct`."""

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Strings":
        number_of: dict[str, int] = {}
        rows = []
        numbers = []
        for row, value in enumerate(values):
            for one in value[:MAX_VALUES] if type(value) in (tuple, list) else (value,):
                if type(one) is str and one:
                    rows.append(row)
                    numbers.append(number_of.setdefault(one, len(number_of)))
        return cls(list(number_of), rows, numbers)

    def top(self, size: int) -> "Strings":
        """Of the first so many results."""
        count = bisect_left(self.rows, size)
        return Strings(self.distinct, self.rows[:count], self.numbers[:count])

    def sums(self, by_string: Floats, size: int) -> tuple[Floats, Floats]:
        """For each result, the sum of a figure over its strings, and their number, which is at least 1."""
        rows = np.array(self.rows, int)
        sums = np.asarray(np.bincount(rows, by_string[self.numbers], size), float)
        return sums, np.maximum(np.bincount(rows, None, size), 1.0)


class Choice(NamedTuple):
    """An earlier list in the session: its results' fields, and which of them satisfied."""

    rows: Sequence[Row]
    chosen: list[int]


class FieldTable:
    """A list's fields, by field."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._size = len(rows)
        self.strings: dict[str, Strings] = {}
        numeric: dict[str, list[Any]] = {}
        for name in islice(dict.fromkeys(chain.from_iterable(rows)), MAX_FIELDS):
            values = _column(rows, name)
            if isinstance(next((value for value in values if value is not None), None), str | tuple | list):
                self.strings[name] = Strings.of(values)
            else:
                numeric[name] = values
        self._numeric = list(numeric)
        self._scaled = standardised(list(numeric.values())) if numeric else np.zeros((0, len(rows)))

    def columns(self, choices: Sequence[Choice]) -> dict[str, Floats]:
        """The features that need no click rates."""
        columns = dict(zip([PREFIX + name for name in self._numeric], self._scaled, strict=True))
        if choices and self._numeric:
            liked = self._scaled * _tastes(self._numeric, choices)[:, None]
            columns |= zip([PREFIX + name + LIKING for name in self._numeric], liked, strict=True)
        for name, strings in self.strings.items() if choices else ():
            lifts = np.fromiter(map(_lifts(name, choices).get, strings.distinct, repeat(0.0)), float)
            sums, counts = strings.sums(lifts, self._size)
            columns[PREFIX + name + LIKING] = sums / np.sqrt(counts)
        return columns


def standardised(fields: Sequence[Sequence[Any]]) -> Floats:
    """A row for each field, with how its numbers or flags stand within one list. A missing one counts as average.

    Numbers are compared on a logarithmic scale, because prices and counts have long tails.
    """
    try:
        numbers = np.array(fields, float).reshape(len(fields), len(fields[0]))
    except (TypeError, ValueError, OverflowError):
        numbers = np.array([[value if _is_number(value) else None for value in row] for row in fields], float)
    is_known = np.isfinite(numbers)
    known = np.maximum(is_known.sum(1, keepdims=True), 1)
    scaled = np.arcsinh(np.where(is_known, numbers, 0))
    centred = (scaled - scaled.sum(1, keepdims=True) / known) * is_known
    deviation = np.sqrt((centred**2).sum(1, keepdims=True) / known)
    # A flag means the same however few results in the list have it.
    deviation[[bool in (type(row[0]), type(row[-1])) for row in fields]] = math.asinh(1) / 2
    return np.asarray(np.clip(centred / np.maximum(deviation, _MIN_DEVIATION), -_MOST_DEVIATIONS, _MOST_DEVIATIONS))


def _is_number(value: Any) -> bool:
    return isinstance(value, float | int) and abs(value) <= sys.float_info.max


def _column(rows: Sequence[Row], name: str) -> list[Any]:
    return [row.get(name) for row in rows]


def _lifts(name: str, choices: Sequence[Choice]) -> dict[str, float]:
    """How much more often the session chose each string than it would have by chance, as a logarithm."""
    counts: defaultdict[str, list[float]] = defaultdict(lambda: [1.0, 1.0])
    for rows, picks in choices:
        strings = Strings.of(_column(rows, name))
        chance = len(picks) / len(rows)
        for row, number in zip(strings.rows, strings.numbers, strict=True):
            count = counts[strings.distinct[number]]
            count[0] += row in picks
            count[1] += chance
    return {string: math.log(chosen / expected) for string, (chosen, expected) in counts.items()}


def _tastes(names: list[str], choices: Sequence[Choice]) -> Floats:
    """For each numeric field, whether the session chose results that stood high or low in their lists."""
    total = np.zeros(len(names))
    for rows, picks in choices:
        total += standardised([_column(rows, name) for name in names])[:, picks].sum(1)
    return total / (sum(len(picks) for _, picks in choices) + _NEUTRAL_CLICKS)
