"""The results that a query has shown lately, with their text and their decayed counts."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from typing import Final

import numpy as np
from msgspec import Struct

from models.arrays import Floats
from models.events import NO_TEXT, Fields, Impression, Text
from models.goals.method import ClickPattern, Feedback
from models.impressions import ClosedImpression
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


class Showing(Struct, array_like=True, frozen=True, gc=False):
    """An impression as its query's goals see it. Equal ones are learned together."""

    slots: tuple[int, ...]
    clicked: tuple[int, ...]
    """Indexes into `slots`, in the order of their first clicks."""
    offset: int
    was_shown: bool
    """It has been counted before, without a click."""
    earlier: Feedback

    def pattern(self) -> ClickPattern:
        return self.slots, tuple(sorted(self.clicked))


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
        self._last_slots: tuple[int, ...] = ()
        self._by_slot = {known.slot: known for known in self.by_id.values()}
        self.has_grown = False
        """Whether it has had a new result since it last counted."""

    def showing(self, closed: ClosedImpression, clicked: list[int], look_up: TextLookup, earlier: Feedback) -> Showing:
        """Gives any new result a slot, and keeps the text of the new and the clicked ones. It counts nothing."""
        impression = closed.impression
        names = impression.results
        need_text: list[int] = []
        # A query usually shows the same list as last time, so that list's slots are kept.
        if names != self._last_names:
            self._last_slots = self._slots_at(names, range(min(len(names), _MAX_DEPTH)), need_text)
            self._last_names = names
        slots = self._last_slots
        indexes = clicked
        if len(names) > _MAX_DEPTH:
            deep = sorted([position for position in clicked if position >= _MAX_DEPTH][:_MAX_DEEP_CLICKS])
            slots += self._slots_at(names, deep, need_text)
            clicked = [position for position in clicked if position < _MAX_DEPTH or position in deep]
            indexes = list(map([*range(_MAX_DEPTH), *deep].index, clicked))
        for position in clicked:
            known = self.by_id[names[position]]
            if known.text_hash != impression.texts[position] or not (known.title or known.snippet):
                need_text.append(position)
        if need_text:
            self._store_texts(impression, look_up(need_text))
        return Showing(slots, tuple(indexes), impression.offset, closed.was_shown, earlier)

    def count(self, showings: Mapping[Showing, int], propensity: list[float]) -> None:
        """Takes each showing with the number of times that it came."""
        lists: dict[tuple[tuple[int, ...], int, bool], int] = {}
        for showing, times in showings.items():
            shown = showing.slots, showing.offset, showing.was_shown
            lists[shown] = lists.get(shown, 0) + times
            last = None
            for known in filter(None, [self._by_slot.get(showing.slots[index]) for index in showing.clicked]):
                known.clicks += times
                if last:
                    last.moves[known.slot] = last.moves.get(known.slot, 0.0) + times
                last = known
        for (slots, rank, was_shown), times in lists.items():
            chances = chain(propensity, repeat(propensity[-1]))
            for result, chance in zip(map(self._by_slot.get, slots), chances, strict=False):
                rank += 1
                # A result that was not known when the list was shown has not been counted.
                if result and not (was_shown and result.shown):
                    result.shown += times
                    result.examinations += times * chance
                    result.ranks += times * rank
        if self.has_grown and len(self.by_id) > _BASE_RESULTS:
            clicked_results = sum(known.clicks > 0.5 for known in self.by_id.values())
            room = min(_BASE_RESULTS + _ROOM_PER_CLICKED * clicked_results, MAX_RESULTS)
            if len(self.by_id) > room:
                self.evict(room)
        self.has_grown = False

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

    def _slots_at(self, names: list[str], positions: Sequence[int], need_text: list[int]) -> tuple[int, ...]:
        for position in positions:
            if names[position] not in self.by_id:
                self.by_id[names[position]] = self._by_slot[self.slots_used] = ResultStats(self.slots_used)
                self.slots_used += 1
                self.has_grown = True
                self._vectors = None
                need_text.append(position)
        return tuple([self.by_id[names[position]].slot for position in positions])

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
        self._by_slot = {known.slot: known for known in self.by_id.values()}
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
