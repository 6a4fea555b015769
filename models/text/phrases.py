"""The phrases of a text that could stand alone as a label."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Final, NamedTuple

import regex

from models.text.terms import Token, is_unspaced, terms, tokens

_MAX_WORDS: Final = 4
_MAX_CHARACTER_PAIRS: Final = 7
_MAX_CHARS: Final = 40
_JOINS_WORDS: Final = frozenset(["", " ", "-", " & ", "' ", "’ "])
_INSIDE_NAMES: Final = frozenset(["of", "and", "for", "from", "in", "on", "at", "de", "del", "des", "der", "la", "von"])
_ADDRESS: Final = regex.compile(r"\S*(?:https?:|www\.|\.(?:com|org|net|edu|gov|co\.\w\w|html?)\b|@)\S*", regex.I)
_ABBREVIATION: Final = regex.compile(r"\p{Lu}|St|Mt|Dr|Ft")
_QUALIFIED: Final = regex.compile(r"([^()|:]{1,30}) \(([^()]{2,30})\)")


class Phrase(NamedTuple):
    terms: tuple[str, ...]
    """Without stop words, so that spellings of one phrase are equal."""
    spelling: str
    before: str = ""
    """The term that runs straight into it, or "" where it starts cleanly."""
    after: str = ""
    whole: bool = True
    """It is all that stands between two marks of punctuation."""
    capitalised: bool = False
    defining: bool = False
    """It says what its subject is, as in "Mercury (planet)" or "is a small planet"."""


@lru_cache(maxsize=2048)
def phrases(text: str) -> tuple[Phrase, ...]:
    text = _ADDRESS.sub("|", text)
    found = [phrase for run in _runs(text) for phrase in _within(text, run)]
    if (qualified := _QUALIFIED.match(text)) and len(qualified[0]) <= _MAX_CHARS:
        found.append(Phrase(terms(qualified[0]), qualified[0], defining=True))
    return tuple(phrase for phrase in found if phrase.terms)


def _runs(text: str) -> Iterator[list[Token]]:
    """Words that no punctuation parts."""
    run: list[Token] = []
    for token in tokens(text):
        if run and not _joined(text, run[-1], token):
            yield run
            run = []
        run.append(token)
    if run:
        yield run


def _joined(text: str, left: Token, right: Token) -> bool:
    gap, word = text[left[2] : right[1]], text[left[1] : left[2]]
    if gap in (".", ",", "/") and word[-1].isdigit() and text[right[1]].isdigit():
        return True
    if gap in (".", ". ", "/"):
        return bool(_ABBREVIATION.fullmatch(word))
    return gap in _JOINS_WORDS


def _within(text: str, run: list[Token]) -> Iterator[Phrase]:
    words = [text[start:end] for _, start, end in run]
    lower = [word.casefold() for word in words]
    # Padded, so that every word has a neighbour on each side.
    near = ["", *(term for term, _, _ in run), ""]
    hyphen = [False, *(text[a[2] : b[1]] == "-" for a, b in pairwise(run)), False]
    defined = {
        n + 2 for n in range(len(run) - 1) if lower[n] in ("is", "was", "are") and lower[n + 1] in ("a", "an", "the")
    }
    for first in range(len(run)):
        if hyphen[first] or not (run[first][0] or _starts_name(words, first)):
            continue
        longest = _MAX_CHARACTER_PAIRS if is_unspaced(words[first]) else _MAX_WORDS
        introduced = any(first - n in defined and all(near[first - n + 1 : first + 1]) for n in range(4))
        found: tuple[str, ...] = ()
        capitalised = True
        for last in range(first, len(run)):
            term, spelling = run[last][0], text[run[first][1] : run[last][2]]
            links = last == first or hyphen[last] or lower[last] in _INSIDE_NAMES
            if not (term or links or (lower[last] == "the" and lower[last - 1] in _INSIDE_NAMES)):
                break
            if len(found) == longest or len(spelling) > _MAX_CHARS:
                break
            if term:
                found += (term,)
                capitalised &= not words[last][0].islower()
                if not hyphen[last + 1]:
                    whole = last == len(run) - 1 and not any(near[: first + 1])
                    after = near[last + 2]
                    yield Phrase(found, spelling, near[first], after, whole, capitalised, introduced and not after)


def _starts_name(words: list[str], index: int) -> bool:
    """Another language's article, as in "La Plata"."""
    return words[index] in ("La", "Le", "Les", "Los", "Las", "El", "De", "Del")
