"""What the classifiers see of a page: hashed words and runs of letters, which need no knowledge of the language."""

from functools import lru_cache
from itertools import chain
from typing import Final

import numpy as np
from xxhash import xxh32_intdigest

from models.arrays import Floats, Ints
from models.text.terms import plain, tokens

FEATURES: Final = 2**20
_RUN_LENGTHS: Final = (3, 4, 5)
_MAX_WORD_CHARS: Final = 30


def page_features(title: str, snippet: str, url: str) -> tuple[Ints, Floats]:
    """Feature numbers, and each one's damped count."""
    texts = (plain(title), plain(snippet), url[:200].partition("//")[2] or url[:200])
    words = (text[start:end] for text in texts for _, start, end in tokens(text))
    numbers, counts = np.unique(np.fromiter(chain.from_iterable(map(_of_word, words)), np.intp), return_counts=True)
    return numbers, 1 + np.log(counts)


@lru_cache(maxsize=100_000)
def _of_word(word: str) -> tuple[int, ...]:
    # Turkish "İ" folds to "i" and a combining dot.
    padded = " " + word[:_MAX_WORD_CHARS].casefold().replace("\N{COMBINING DOT ABOVE}", "") + " "
    runs = [padded[start : start + size] for size in _RUN_LENGTHS for start in range(len(padded) - size + 1)]
    return tuple(xxh32_intdigest(run.encode()) % FEATURES for run in (f"={padded}", *runs))
