"""What every encoder has in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Final, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from models.arrays import Floats
from models.keys import fingerprint
from models.text.terms import plain, terms, tokens

Role = Literal["query", "result"]

_REMEMBERED: Final = 10_000
_URL_NOISE: Final = re.compile(r"^\w+://(?:www\.)?|\.(?:s?html?|php|aspx?)\b|[?#].*", re.I)
_URL_BREAKS: Final = re.compile(r"%[0-9A-Fa-f]{2}|[\W_]+|(?<=[a-z])(?=[A-Z0-9])")


class EncoderInput(NamedTuple):
    """A result's words. A query is all title."""

    title: str
    snippet: str = ""
    url_words: str = ""

    @classmethod
    def of(cls, result_id: str, title: str, snippet: str) -> "EncoderInput":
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
        self._cached_fast = lru_cache(_REMEMBERED)(self.encode_fast)
        self.quantised = lru_cache(_REMEMBERED)(self._quantised)

    @abstractmethod
    def encode_fast(self, text: EncoderInput, role: Role) -> Floats: ...

    def encode(self, text: EncoderInput, role: Role) -> Floats:
        """The best that it can do, however slowly. Only the stream calls it."""
        return self._cached_fast(text, role)

    def query(self, query: str) -> Floats:
        return self._cached_fast(EncoderInput(query), "query")

    def results(self, results: Sequence[EncoderInput]) -> Floats:
        return np.array([self._cached_fast(result, "result") for result in results])

    def _quantised(self, text: EncoderInput, role: Role) -> bytes:
        """A byte a dimension; nothing for no text."""
        vector = self.encode(text, role)
        return np.round(vector * (127 / np.abs(vector).max())).astype(np.int8).tobytes() if vector.any() else b""


Prepared = Mapping[tuple[Encoder, EncoderInput, Role], bytes]
"""What the stream has already encoded."""


def embedding_key(encoder: Encoder, role: Role, name: str) -> int:
    """Vectors of another version of the encoder are of no use, so they have another key."""
    return fingerprint(encoder.name, encoder.version, role, name)


def dequantised(stored: bytes) -> Floats:
    return normalised(np.frombuffer(stored, np.int8).astype(float))


def normalised(vector: Floats) -> Floats:
    return np.asarray(vector / (np.linalg.norm(vector) or 1))


def words(text: str) -> list[str]:
    return [text[start:end].casefold() for _, start, end in tokens(text)]


BITS: Final = 512


class Xcode(Encoder):
    def __init__(self) -> None:
        super().__init__("xcode")

    def encode_fast(self, text: EncoderInput, role: Role) -> Floats:
        """Bits as ±1 at unit length, so the dot product of two codes is 1 − 2·Hamming/512."""
        found = [term for part in (text.title, *text) for term in terms(part)]
        if not found:
            return np.zeros(BITS)
        return np.asarray(np.where(np.sum(list(map(_votes, found)), 0) > 0, 1.0, -1.0) / BITS**0.5)


@lru_cache(maxsize=20_000)
def _votes(term: str) -> NDArray[np.float32]:
    padded = f"#{term[:30]}#"
    trigrams = [padded[start : start + 3] for start in range(len(padded) - 2)]
    return np.asarray(_signs(f"={term}") + sum(map(_signs, trigrams)) / len(trigrams) ** 0.5, np.float32)


def _signs(piece: str) -> Floats:
    return np.asarray(np.unpackbits(np.frombuffer(blake2b(piece.encode()).digest(), np.uint8)) * 2.0 - 1)
