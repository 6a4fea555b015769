"""Keywords and labels for goals."""

from collections import Counter
from typing import Final

from models.goals.results import KnownResult
from models.text.terms import tokens
from models.text.vectors import Vector, strongest

_KEYWORDS: Final = 8
LABEL_KEYWORDS: Final = 3


def keywords(centre: Vector, rivals: list[Vector], results: list[KnownResult]) -> list[str]:
    """The terms that most set a goal apart from the others, each as its results most often spell it."""
    telling = {term: weight - max((r.get(term, 0.0) for r in rivals), default=0.0) for term, weight in centre.items()}
    best = [term for term, lead in strongest(telling, _KEYWORDS).items() if lead > 0]
    spellings: dict[str, Counter[str]] = {term: Counter() for term in best}
    for text in (text for result in results for text in (result.title, result.snippet)):
        for term, start, end in tokens(text):
            if term in spellings:
                spellings[term][text[start:end]] += 1
    return [spellings[term].most_common(1)[0][0] for term in best]
