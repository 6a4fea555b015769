"""The results that a query has shown lately, with their text."""

from collections.abc import Callable, Sequence
from typing import Final

from msgspec import Struct

from models.events import NO_TEXT, Impression, Text
from models.text.terms import plain, terms
from models.text.vectors import Vector, term_weights, tf_idf

MAX_RESULTS: Final = 80
_TITLE_BYTES: Final = 120
_SNIPPET_BYTES: Final = 200

TextLookup = Callable[[Sequence[int]], dict[int, Text]]
"""From positions on a page to the text that is known for them."""


class KnownResult(Struct, array_like=True, gc=False):
    slot: int
    """The small number by which methods know it. Never used twice within a query."""
    text_hash: int = NO_TEXT
    title: str = ""
    snippet: str = ""
    shown: float = 0.0
    clicks: float = 0.0


class ResultTable(Struct, array_like=True, dict=True):
    by_id: dict[str, KnownResult] = {}
    slots_used: int = 0

    def __post_init__(self) -> None:
        self._vectors: dict[int, Vector] | None = None

    def record(self, impression: Impression, clicked: list[int], look_up: TextLookup) -> list[int]:
        """Counts a page in, and gives its results' slots. Of a very long list, it keeps the top and the clicked."""
        slots, unread = [], []
        for position, result_id in enumerate(impression.results):
            known = self.by_id.get(result_id)
            if known is None:
                if position >= MAX_RESULTS // 2 and position not in clicked:
                    slots.append(-1)
                    continue
                known = self.by_id[result_id] = KnownResult(self.slots_used)
                self.slots_used += 1
                self._vectors = None
                unread.append(position)
            known.shown += 1
            slots.append(known.slot)
        for position in clicked:
            known = self.by_id[impression.results[position]]
            known.clicks += 1
            if known.text_hash != impression.texts[position] or not (known.title or known.snippet):
                unread.append(position)
        if unread:
            self._read(impression, look_up(unread))
        if len(self.by_id) > MAX_RESULTS:
            self._evict()
        return slots

    def fade(self, factor: float) -> None:
        for known in self.by_id.values():
            known.shown *= factor
            known.clicks *= factor

    def vectors(self, query: str) -> dict[int, Vector]:
        """Each slot's TF-IDF vector. The query's own words tell no goal from another."""
        if self._vectors is None:
            ignored, known = frozenset(terms(query)), self.by_id.values()
            vectors = tf_idf([term_weights(result.title, result.snippet, ignored) for result in known])
            self._vectors = {result.slot: vector for result, vector in zip(known, vectors, strict=True)}
        return self._vectors

    def _read(self, impression: Impression, texts: dict[int, Text]) -> None:
        for position, text in texts.items():
            known, title = self.by_id[impression.results[position]], _cut(text.title, _TITLE_BYTES)
            known.text_hash = impression.texts[position]
            # Snippets can differ on every search. A new title means that the page itself has changed.
            if title != known.title or not known.snippet:
                known.title, known.snippet = title, _cut(text.snippet, _SNIPPET_BYTES)
                self._vectors = None

    def _evict(self) -> None:
        """Keeps the most used, and leaves a quarter of the room for newcomers to prove themselves in."""
        ranked = sorted(self.by_id, key=lambda name: -(self.by_id[name].clicks + self.by_id[name].shown / 20))
        kept = set(ranked[: MAX_RESULTS * 5 // 8])
        newest = [name for name in reversed(self.by_id) if name not in kept][: MAX_RESULTS // 4]
        kept.update(newest)
        self.by_id = {name: known for name, known in self.by_id.items() if name in kept}
        self._vectors = None


def _cut(text: str, size: int) -> str:
    encoded = plain(text).encode()
    if len(encoded) <= size:
        return encoded.decode()
    cut = encoded[:size].decode(errors="ignore")
    words, _, broken = cut.rpartition(" ")
    return words if words and len(broken) < 20 else cut
