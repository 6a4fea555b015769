"""Features from a team's own fields. They need no configuration, because a field's values say what kind it is."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np

from models.arrays import Floats

PREFIX: Final = "fields."
LIKING: Final = ".liking"
RATE: Final = ".rate"
MAX_FIELDS: Final = 32
# A list's numbers are divided by at least this, so that 19.99 and 20.00 count as alike.
_MIN_DEVIATION: Final = 1e-3
_MOST_DEVIATIONS: Final = 3.0
# A session's taste for high or low numbers is smoothed with this many neutral clicks. It was tuned on the first half of
# RankLens.
_NEUTRAL_CLICKS: Final = 3

Row: TypeAlias = Mapping[str, Any]
"""One result's fields."""
Values: TypeAlias = list[tuple[str, ...]]
"""Each result's strings in one field."""


class Choice(NamedTuple):
    """An earlier list in the session: its results' fields, and which of them satisfied."""

    rows: Sequence[Row]
    chosen: list[int]


def field_features(rows: Sequence[Row], choices: Sequence[Choice]) -> tuple[dict[str, Floats], dict[str, Values]]:
    """The columns that need only the session, and the strings whose click rates the app's table has."""
    columns: dict[str, Floats] = {}
    strings: dict[str, Values] = {}
    numeric: dict[str, list[Any]] = {}
    for name in islice(dict.fromkeys(chain.from_iterable(rows)), MAX_FIELDS):
        values = [row.get(name) for row in rows]
        if isinstance(next((value for value in values if value is not None), None), str | tuple):
            strings[name] = _strings(values)
            if choices:
                columns[PREFIX + name + LIKING] = _liking(name, strings[name], choices)
        else:
            numeric[name] = values
    if numeric:
        scaled = standardised(list(numeric.values()))
        columns |= zip([PREFIX + name for name in numeric], scaled, strict=True)
        if choices:
            liked = scaled * _tastes(list(numeric), choices)[:, None]
            columns |= zip([PREFIX + name + LIKING for name in numeric], liked, strict=True)
    return columns, strings


def standardised(fields: Sequence[Sequence[Any]]) -> Floats:
    """A row for each field, with how its numbers or flags stand within one list. A missing one counts as average.

    Numbers are compared on a logarithmic scale, because prices and counts have long tails.
    """
    numbers = np.array([[value if type(value) in (float, bool) else None for value in row] for row in fields], float)
    is_known = ~np.isnan(numbers)
    known = np.maximum(is_known.sum(1, keepdims=True), 1)
    scaled = np.arcsinh(np.where(is_known, numbers, 0))
    centred = (scaled - scaled.sum(1, keepdims=True) / known) * is_known
    deviation = np.sqrt((centred**2).sum(1, keepdims=True) / known)
    # A flag means the same however few results in the list have it.
    deviation[[bool in (type(row[0]), type(row[-1])) for row in fields]] = math.asinh(1) / 2
    return np.asarray(np.clip(centred / np.maximum(deviation, _MIN_DEVIATION), -_MOST_DEVIATIONS, _MOST_DEVIATIONS))


def _strings(values: Sequence[Any]) -> Values:
    return [(value,) if type(value) is str else value if type(value) is tuple else () for value in values]


def _liking(name: str, strings: Values, choices: Sequence[Choice]) -> Floats:
    """How much more often the session chose each result's strings than it would have by chance."""
    chosen = Counter[str]()
    expected: dict[str, float] = {}
    for rows, picks in choices:
        shown = _strings([row.get(name) for row in rows])
        chosen.update(chain.from_iterable(shown[pick] for pick in picks))
        for value, count in Counter(chain.from_iterable(shown)).items():
            expected[value] = expected.get(value, 0) + count * len(picks) / len(rows)
    lifts = {value: math.log((chosen[value] + 1) / (count + 1)) for value, count in expected.items()}
    by_values = {some: sum(lifts.get(one, 0) for one in some) / math.sqrt(len(some) or 1) for some in set(strings)}
    return np.fromiter(map(by_values.__getitem__, strings), float)


def _tastes(names: list[str], choices: Sequence[Choice]) -> Floats:
    """For each numeric field, whether the session chose results that stood high or low in their lists."""
    total = np.zeros(len(names))
    for rows, picks in choices:
        total += standardised([[row.get(name) for row in rows] for name in names])[:, picks].sum(1)
    return total / (sum(len(picks) for _, picks in choices) + _NEUTRAL_CLICKS)
