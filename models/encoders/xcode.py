"""The `xcode` encoder: a 512-bit code, compared by Hamming distance.

The original's construction is unpublished. This one is SimHash over stemmed words and their letter trigrams.
"""

from functools import lru_cache
from hashlib import blake2b
from typing import Final

import numpy as np
from numpy.typing import NDArray

from models.arrays import Floats
from models.encoders.base import Encoder, Readable, Role
from models.text.terms import terms

BITS: Final = 512


class Xcode(Encoder):
    def __init__(self) -> None:
        super().__init__("xcode")

    def quick(self, text: Readable, role: Role) -> Floats:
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
