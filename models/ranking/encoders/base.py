"""The interface of an encoder, and `xcode`, the one encoder that needs no model."""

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

_CACHE_SIZE: Final = 10_000
_URL_NOISE: Final = re.compile(r"^\w+://(?:www\.)?|\.(?:s?html?|php|aspx?)\b|[?#].*", re.I)
_URL_BREAKS: Final = re.compile(r"%[0-9A-Fa-f]{2}|[\W_]+|(?<=[a-z])(?=[A-Z0-9])")
BITS: Final = 512


class EncoderInput(NamedTuple):
    """The text of a result, or of a query, which has only a title."""

    title: str
    snippet: str = ""
    url_words: str = ""

    @classmethod
    def of(cls, result_id: str, title: str, snippet: str) -> "EncoderInput":
        """Cleans a result's text. If its id is a URL, that is broken into words."""
        url_words = _URL_BREAKS.sub(" ", _URL_NOISE.sub("", result_id[:300])).strip() if "/" in result_id else ""
        return cls(plain(title), plain(snippet), url_words)

    def sentence(self) -> str:
        return ". ".join(filter(None, (self.title, self.snippet))) or self.url_words


class Encoder(ABC):
    """Gives unit vectors, and zeros for empty text. `query` and `results` are fast enough for a request."""

    slow = False
    """Whether `encode` is too slow for a request, so that `encode_fast` only estimates it."""

    def __init__(self, name: str, version: str = "") -> None:
        self.name = name
        self.version = version
        self._cached_fast = lru_cache(_CACHE_SIZE)(self.encode_fast)
        self.quantised = lru_cache(_CACHE_SIZE)(self._quantised)

    @abstractmethod
    def encode_fast(self, text: EncoderInput, role: Role) -> Floats: ...

    def encode(self, text: EncoderInput, role: Role) -> Floats:
        """The true embedding, however long it takes."""
        return self._cached_fast(text, role)

    def query(self, query: str) -> Floats:
        return self._cached_fast(EncoderInput(query), "query")

    def results(self, results: Sequence[EncoderInput]) -> Floats:
        return np.array([self._cached_fast(result, "result") for result in results])

    def _quantised(self, text: EncoderInput, role: Role) -> bytes:
        """The true embedding in one byte a dimension, for storing. Empty text gives no bytes."""
        vector = self.encode(text, role)
        return np.round(vector * (127 / np.abs(vector).max())).astype(np.int8).tobytes() if vector.any() else b""


Prepared = Mapping[tuple[Encoder, EncoderInput, Role], bytes]
"""The quantised embeddings that the stream has already made."""


def embedding_key(encoder: Encoder, role: Role, name: str) -> int:
    """The key includes the encoder's version, since embeddings of different versions cannot be compared."""
    return fingerprint(encoder.name, encoder.version, role, name)


def dequantised(stored: bytes) -> Floats:
    return normalised(np.frombuffer(stored, np.int8).astype(float))


def normalised(vector: Floats) -> Floats:
    return np.asarray(vector / (np.linalg.norm(vector) or 1))


def words(text: str) -> list[str]:
    return [text[start:end].casefold() for _, start, end in tokens(text)]


class Xcode(Encoder):
    """A 512-bit code, compared by Hamming distance.

    The original's construction is unpublished. This one is SimHash over stemmed words and their letter trigrams.
    """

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
