"""The results that a query has shown lately, with their text and their decayed counts."""

from collections.abc import Callable, Sequence
from typing import Final

import numpy as np
from msgspec import Struct

from models.arrays import Floats
from models.events import NO_TEXT, Fields, Impression, Text
from models.ranking.encoders.base import Encoder, EncoderInput, dequantised
from models.text.terms import ENGLISH, plain
from models.text.vectors import Vector, result_vectors

# The limits here bound a query's state. A query that shows more results than this loses the least used ones.
MAX_RESULTS: Final = 300
# Room is earned by clicks, so that a query whose results keep changing unclicked stays small.
_BASE_RESULTS: Final = 100
_ROOM_PER_CLICKED: Final = 2
# A result that has been shown this often, and is in no goal, is taken to be unwanted rather than untried.
SHOWN_OFTEN: Final = 30
# Of a long list, only the top results and a few clicked ones below them are recorded.
_MAX_DEPTH: Final = 30
_MAX_DEEP_CLICKS: Final = 10
_MOVES_PER_RESULT: Final = 6
# Smoothing, so that one lucky click does not give a result the top click rate.
_PRIOR_EXAMINATIONS: Final = 5
_TITLE_BYTES: Final = 120
_SNIPPET_BYTES: Final = 200
_MAX_VALUES: Final = 16
_VALUE_CHARS: Final = 30

TextLookup = Callable[[Sequence[int]], dict[int, Text]]
"""Takes positions in an impression, and gives the text that is known for them."""


class ResultStats(Struct, array_like=True, gc=False):
    slot: int
    """The small number by which goal methods know the result. A query never uses a slot twice."""
    text_hash: int = NO_TEXT
    title: str = ""
    snippet: str = ""
    shown: float = 0.0
    clicks: float = 0.0
    satisfied: float = 0.0
    """Only the upgrade from format version 1 reads it."""
    examinations: float = 0.0
    """The times that it was shown, each weighted by the chance that its rank is examined."""
    moves: dict[int, float] = {}
    """How often each other slot was the next to be clicked."""
    ranks: float = 0.0
    """The sum of the ranks at which it was shown."""
    values: tuple[str, ...] = ()
    """The short strings among its fields, which can name a broad goal."""

    @property
    def has_text(self) -> bool:
        return bool(self.title or self.snippet)

    def visit_rate(self) -> float:
        return self.clicks / (self.examinations + _PRIOR_EXAMINATIONS)


class Usage(Struct, array_like=True, gc=False):
    """The counts of a `ResultTable` that serving needs, in parallel lists."""

    results: list[str] = []
    clicks: list[float] = []
    unused: list[float] = []
    """It keeps the place that it has in the stored format."""
    examinations: list[float] = []
    moves: list[tuple[int, int, float]] = []
    """Two indexes into `results`, and how often users clicked the second straight after the first."""

    def visit_rates(self) -> dict[str, float]:
        """Clicks per examination, which takes out the effect of position."""
        return {
            name: n / (examinations + _PRIOR_EXAMINATIONS)
            for name, n, examinations in zip(self.results, self.clicks, self.examinations, strict=True)
        }

    def named_moves(self) -> list[tuple[str, str, float]]:
        return [(self.results[source], self.results[target], count) for source, target, count in self.moves]


class ResultTable(Struct, array_like=True, dict=True):
    by_id: dict[str, ResultStats] = {}
    slots_used: int = 0
    text_changes: int = 0
    """How often a clicked result's text has changed. A rise may call for new labels."""

    def __post_init__(self) -> None:
        self._vectors: dict[int, Vector] | None = None
        self._language = ENGLISH
        self._last_names: list[str] | None = None
        self._last_known: list[ResultStats] = []
        self._unclicked: dict[int, int] = {}

    def record(
        self,
        impression: Impression,
        clicked: list[int],
        look_up: TextLookup,
        propensity: list[float],
        was_shown: bool = False,
    ) -> dict[int, int]:
        """Counts an impression, or only its clicks if it `was_shown`, and returns it as a `ClickVector`."""
        names = impression.results
        deep = []
        need_text: list[int] = []
        # A query usually shows the same list as last time, so that list's lookups are kept.
        slots_before = self.slots_used
        if names is not self._last_names and names != self._last_names:
            self._last_known = [
                self._stats_at(names, position, need_text) for position in range(min(len(names), _MAX_DEPTH))
            ]
            self._unclicked = {known.slot: 0 for known in self._last_known}
        self._last_names = names
        shown = self._last_known
        vector = self._unclicked.copy()
        if len(names) > _MAX_DEPTH:
            deep = sorted([position for position in clicked if position >= _MAX_DEPTH][:_MAX_DEEP_CLICKS])
            shown = shown + [self._stats_at(names, position, need_text) for position in deep]
            vector |= {known.slot: 0 for known in shown[_MAX_DEPTH:]}
            propensity = propensity + propensity[-1:] * len(deep)
        rank = float(impression.offset)
        for position, known in enumerate(shown):
            rank += 1.0
            # A result that was not known when the list was shown has not been counted.
            if not (was_shown and known.shown):
                known.shown += 1.0
                known.examinations += propensity[position]
                known.ranks += rank
        last = None
        for position in clicked:
            if position < _MAX_DEPTH or position in deep:
                known = shown[position] if position < _MAX_DEPTH else self.by_id[names[position]]
                known.clicks += 1.0
                vector[known.slot] = 1
                if last is not None:
                    last.moves[known.slot] = last.moves.get(known.slot, 0.0) + 1
                last = known
                if known.text_hash != impression.texts[position] or not known.has_text:
                    need_text.append(position)
        if need_text:
            self._store_texts(impression, look_up(need_text))
        if self.slots_used > slots_before and len(self.by_id) > _BASE_RESULTS:
            clicked_results = sum(known.clicks > 0.5 for known in self.by_id.values())
            room = min(_BASE_RESULTS + _ROOM_PER_CLICKED * clicked_results, MAX_RESULTS)
            if len(self.by_id) > room:
                self.evict(room)
        return vector

    def slots(self, names: Sequence[str]) -> tuple[int, ...]:
        return tuple([self.by_id[name].slot for name in names if name in self.by_id])

    def usage(self, with_moves: bool) -> Usage:
        known = self.by_id.values()
        usage = Usage(list(self.by_id), [k.clicks for k in known], [], [k.examinations for k in known])
        if with_moves:
            number = {result.slot: n for n, result in enumerate(known)}
            usage.moves = [(number[k.slot], number[to], n) for k in known for to, n in k.moves.items() if to in number]
        return usage

    def embeddings(self, encoder: Encoder | None) -> Floats | None:
        if encoder is None:
            return None
        stored = [
            encoder.quantised(EncoderInput.of(name, k.title, k.snippet), "result") for name, k in self.by_id.items()
        ]
        blank = bytes(max(map(len, stored), default=0))
        return np.array([dequantised(vector or blank) for vector in stored])

    def decay(self, factor: float) -> None:
        for known in self.by_id.values():
            known.shown *= factor
            known.clicks *= factor
            known.examinations *= factor
            known.ranks *= factor
            if known.moves:
                commonest = sorted(known.moves.items(), key=lambda move: -move[1])[:_MOVES_PER_RESULT]
                known.moves = {slot: count * factor for slot, count in commonest}

    def vectors(self, query: str) -> dict[int, Vector]:
        """Each slot's TF-IDF vector, without the query's own words, which all goals share."""
        if self._vectors is None:
            known = self.by_id.values()
            vectors, self._language = result_vectors(query, [(result.title, result.snippet) for result in known])
            self._vectors = {result.slot: vector for result, vector in zip(known, vectors, strict=True)}
        return self._vectors

    def language(self, query: str) -> str:
        """The language that the vectors were read in."""
        self.vectors(query)
        return self._language

    def _stats_at(self, names: list[str], position: int, need_text: list[int]) -> ResultStats:
        known = self.by_id.get(names[position])
        if known is None:
            known = self.by_id[names[position]] = ResultStats(self.slots_used)
            self.slots_used += 1
            self._vectors = None
            need_text.append(position)
        return known

    def _store_texts(self, impression: Impression, texts: dict[int, Text]) -> None:
        for position, text in texts.items():
            known = self.by_id[impression.results[position]]
            title = _cut(text.title, _TITLE_BYTES)
            known.text_hash = impression.texts[position]
            known.values = _values(text.fields) if text.fields else ()
            # Snippets can differ on every search, but a new title means that the document itself has changed.
            if title.removesuffix("...") != known.title.removesuffix("...") or (text.snippet and not known.snippet):
                known.title = title
                known.snippet = _cut(text.snippet, _SNIPPET_BYTES)
                self.text_changes += known.clicks > 1
                self._vectors = None

    def evict(self, room: int) -> None:
        """Keeps the most used results, and gives a quarter of the room to the newest so that they can earn a place."""
        ranked = sorted(self.by_id, key=lambda name: -(self.by_id[name].clicks + self.by_id[name].shown / 20))
        kept = set(ranked[: room * 5 // 8])
        newest = [name for name in reversed(self.by_id) if name not in kept][: room // 4]
        kept.update(newest)
        self.by_id = {name: known for name, known in self.by_id.items() if name in kept}
        self._vectors = self._last_names = None


def _values(fields: Fields) -> tuple[str, ...]:
    strings = (one for value in fields.values() for one in (value if isinstance(value, tuple) else (value,)))
    return tuple(dict.fromkeys(one for one in strings if isinstance(one, str) and len(one) <= _VALUE_CHARS))[
        :_MAX_VALUES
    ]


def _cut(text: str, size: int) -> str:
    encoded = plain(text).encode()
    if len(encoded) <= size:
        return encoded.decode()
    cut = encoded[:size].decode(errors="ignore")
    words, _, broken = cut.rpartition(" ")
    # The dots keep the last words out of labels, as they do for a snippet that the engine cut.
    return (words if words and len(broken) < 20 else cut) + "..."
