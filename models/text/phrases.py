"""Finds the phrases of a title or snippet that could stand alone as a label."""

import re
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import Final, NamedTuple

import regex

from models.text.terms import ENGLISH, Token, is_unspaced, terms, tokens

# A label must fit on a tab. Scripts without spaces are measured in pairs of characters.
MAX_CHARS: Final = 40
_MAX_TERMS: Final = 7
_JOINS_WORDS: Final = frozenset(["", " ", "-", " & ", " + ", "' ", "’ "])
_INSIDE_NAMES: Final = frozenset(["of", "the", "and", "for", "from", "in", "on", "at", "de", "del", "der", "la", "von"])
_FOREIGN_ARTICLES: Final = ("La", "Le", "Les", "Los", "Las", "El", "De", "Del")
# What follows one of these in a sentence is seldom the name of a thing.
_BEFORE_VERBS: Final = frozenset(["to", "who", "that", "which", "he", "she", "it", "they", "must", "will", "is", "are"])
_ADDRESS: Final = re.compile(r"(?<!\S)\S*?(?:https?:|www\.|\.(?:com|org|net|edu|gov|co\.\w\w|html?)\b|@)\S*", re.I)
_DATELINE: Final = regex.compile(r"^\p{L}{3} \d\d?, \d{4}")
_ABBREVIATION: Final = regex.compile(r"\p{Lu}|St|Mt|Dr|Ft|Mr|Mrs|[Vv]s|Vol")
_DEFINES: Final = re.compile(r"\b(?:is|was|are) (?:an?|the) (?:\S+ ){0,3}$")
_QUALIFIED: Final = re.compile(r"[^()|:]{1,30} \([^()]{2,30}\)")


class Phrase(NamedTuple):
    terms: tuple[str, ...]
    """They leave out its stop words, so that different spellings of one phrase are equal."""
    spelling: str
    before: str = ""
    """The term that runs on into it, or "" where it starts cleanly."""
    after: str = ""
    is_defining: bool = False
    """Whether it says what its subject is, as in "Mercury (planet)" or "is a small planet"."""


def phrases(text: str, language: str, is_title: bool, wanted: Container[str]) -> Iterator[Phrase]:
    """Those whose terms are all `wanted`. Most of a snippet's are not, and cost nothing."""
    text = _without_addresses(text)
    words = tokens(text, language)
    if (qualified := _QUALIFIED.match(text)) and len(qualified[0]) <= MAX_CHARS:
        yield Phrase(terms(qualified[0], language), qualified[0], is_defining=True)
    for first in [number for number, word in enumerate(words) if word[0] in wanted]:
        start = words[first - _has_article(text, words, first, is_title)][1]
        before = _neighbour(text, words, first, -1)
        found: tuple[str, ...] = ()
        for last in range(first, len(words)):
            term, term_start, end = words[last]
            is_joined = last == first or _is_joined(text, words, last) or (is_title and _gap(text, words, last) == ": ")
            word = text[term_start:end]
            fits = (
                term in wanted
                if term
                else language != ENGLISH or word in _INSIDE_NAMES or (is_title and word.istitle())
            )
            # What comes just before "..." may be half a name.
            if not (is_joined and fits) or end - start > MAX_CHARS or text.startswith(("..", " .."), end):
                break
            found += (term,) * bool(term)
            is_cut = "-" in (_gap(text, words, first), _gap(text, words, last + 1))
            if term and not is_cut and len(found) <= _MAX_TERMS:
                after = _neighbour(text, words, last, 1)
                is_defining = not after and bool(_DEFINES.search(text, max(start - MAX_CHARS, 0), start))
                if not _is_scrap(phrase := Phrase(found, text[start:end], before, after, is_defining)):
                    yield phrase


@lru_cache(maxsize=2048)
def _without_addresses(text: str) -> str:
    return _DATELINE.sub("", _ADDRESS.sub("|", text))


def _gap(text: str, words: tuple[Token, ...], number: int) -> str:
    """What stands between this word and the one before. The ends of the text count as a mark of punctuation."""
    return text[words[number - 1][2] : words[number][1]] if 0 < number < len(words) else "|"


def _has_article(text: str, words: tuple[Token, ...], number: int, is_title: bool) -> bool:
    """Whether a name starts with the stop word before this word, as "La Plata" and the title "Just Dance 3" do."""
    if _gap(text, words, number) != " " or words[number - 1][0] or not text[words[number][1]].isupper():
        return False
    word = text[words[number - 1][1] : words[number - 1][2]]
    return (is_title and number == 1 and len(word) > 1) or word in _FOREIGN_ARTICLES


def _is_joined(text: str, words: tuple[Token, ...], number: int) -> bool:
    """Whether no punctuation parts this word from the one before."""
    if (gap := _gap(text, words, number)) not in (".", ". ", ",", "/"):
        return gap in _JOINS_WORDS
    earlier = text[words[number - 1][1] : words[number - 1][2]]
    is_in_number = len(gap) == 1 and earlier[-1].isdigit() and text[words[number][1]].isdigit()
    return is_in_number or (gap != "," and bool(_ABBREVIATION.fullmatch(earlier)))


def _neighbour(text: str, words: tuple[Token, ...], number: int, step: int) -> str:
    """The next term in this direction, if it goes on the same name, as "Call" and "Duty" do in "Call of Duty"."""
    passed = ""
    while _is_joined(text, words, number + (step > 0)):
        number += step
        term, start, end = words[number]
        if term:
            return term if not passed or (passed != "the" and text[start].isupper()) else ""
        if step < 0 and not passed and text[start:end] in _BEFORE_VERBS:
            return text[start:end]
        if text[start:end] not in ("of", "for", "the", "All"):
            break
        passed += text[start:end]
    return ""


def _is_scrap(phrase: Phrase) -> bool:
    """Two characters can be a word only in a script without spaces, and only punctuation can show that they are."""
    if is_unspaced(phrase.spelling):
        return len(phrase.spelling) < 3 and bool(phrase.before or phrase.after)
    has_stray_letter = len(phrase.terms[-1]) == 1 and phrase.spelling[-1].islower()
    return has_stray_letter or (len(phrase.spelling) < 3 and not phrase.spelling.endswith("#"))
