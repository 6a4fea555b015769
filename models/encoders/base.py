"""What every encoder has in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Final, Literal, NamedTuple

import numpy as np

from models.arrays import Floats
from models.keys import fingerprint
from models.text.terms import plain, tokens

Role = Literal["query", "result"]

_REMEMBERED: Final = 10_000
_URL_NOISE: Final = re.compile(r"^\w+://(?:www\.)?|\.(?:s?html?|php|aspx?)\b|[?#].*", re.I)
_URL_BREAKS: Final = re.compile(r"%[0-9A-Fa-f]{2}|[\W_]+|(?<=[a-z])(?=[A-Z0-9])")


class Readable(NamedTuple):
    """A result's words. A query is all title."""

    title: str
    snippet: str = ""
    url_words: str = ""

    @classmethod
    def of(cls, result_id: str, title: str, snippet: str) -> "Readable":
        """An id that is a URL is broken into words."""
        url_words = _URL_BREAKS.sub(" ", _URL_NOISE.sub("", result_id[:300])).strip() if "/" in result_id else ""
        return cls(plain(title), plain(snippet), url_words)

    def sentence(self) -> str:
        return ". ".join(filter(None, (self.title, self.snippet))) or self.url_words


class Encoder(ABC):
    """Gives unit vectors, and zeros for no text. `query` and `results` are quick enough for a request."""

    slow = False
    """Whether `thorough` is too slow for a request, so that `quick` is only an estimate of it."""

    def __init__(self, name: str, version: str = "") -> None:
        self.name = name
        self.version = version
        self._quick = lru_cache(_REMEMBERED)(self.quick)
        self.for_memory = lru_cache(_REMEMBERED)(self._for_memory)

    @abstractmethod
    def quick(self, text: Readable, role: Role) -> Floats: ...

    def thorough(self, text: Readable, role: Role) -> Floats:
        """The best that it can do, however slowly. Only the stream calls it."""
        return self._quick(text, role)

    def query(self, query: str) -> Floats:
        return self._quick(Readable(query), "query")

    def results(self, results: Sequence[Readable]) -> Floats:
        return np.array([self._quick(result, "result") for result in results])

    def _for_memory(self, text: Readable, role: Role) -> bytes:
        """A byte a dimension; nothing for no text."""
        vector = self.thorough(text, role)
        return np.round(vector * (127 / np.abs(vector).max())).astype(np.int8).tobytes() if vector.any() else b""


Prepared = Mapping[tuple[Encoder, Readable, Role], bytes]
"""What the stream has already encoded."""


def memory_key(encoder: Encoder, role: Role, name: str) -> int:
    """Vectors of another version of the encoder are of no use, so they have another key."""
    return fingerprint(encoder.name, encoder.version, role, name)


def unpacked(stored: bytes) -> Floats:
    return normalised(np.frombuffer(stored, np.int8).astype(float))


def normalised(vector: Floats) -> Floats:
    return np.asarray(vector / (np.linalg.norm(vector) or 1))


def words(text: str) -> list[str]:
    return [text[start:end].casefold() for _, start, end in tokens(text)]
