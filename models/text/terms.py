"""Splits text into terms, in any script, and tells which language it is in.

Stemmers come from Snowball. Stopwords ISO tells languages apart, but its lists have many words that name things
("home", "стол", "Uhr"), so only a language's little words are dropped.
"""

import html
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, lru_cache
from importlib.resources import files
from itertools import filterfalse
from typing import Final

import regex
import Stemmer
import stopwordsiso

from models.keys import fold_case

ENGLISH: Final = "en"
# English comes first, so that it wins a tie.
_LANGUAGES: Final = (ENGLISH, *sorted(stopwordsiso.langs() - {ENGLISH}))

# The last two lines hold other languages' little words that are common in names, as in "Café de Flore".
_GRAMMAR = """
a about above after again against all also am an and any are aren't as at be because been before being below between
both but by can can't cannot could did didn't do does doesn't doing don't down during each etc even ever every few for
from further get gets got had has have having he her here hers him his how however i i'm i've if in into is isn't it
its itself just let many may me might more most much must my no nor not now of off on once one only onto or other
others our ours out over own per same shall she should since so some such than that the their theirs them then there
these they this those though through thus to too under until up upon us use used using very via vs was wasn't we we're
were what when where whether which while who whom whose why will with within without won't would yet you you'll you're
your yours
aux das del della dem den der des di du ein eine el en est et für il ist la las le les los mit para por pour que sur und
una une von zu
"""

_WEB_BOILERPLATE = """
click com edu find home homepage htm html http https including includes info information net official org page pages php
site sites web website welcome www
"""

# These words never become terms, in any language.
_STOP_WORDS: Final = frozenset((_GRAMMAR + _WEB_BOILERPLATE).split())
# In a language that has no list of its own in little_words.toml, the library's words of this length are dropped.
_LITTLE_CHARS: Final = 3
# Texts are taken to be in a language if its stop words are this share of their words, and more than any other's.
_MIN_STOP_SHARE: Final = 0.1
# Bare titles may have no stop word, and then their script picks its commonest language.
_LANGUAGE_OF_SCRIPT: Final = {"CYRILLIC": "ru", "GREEK": "el", "ARABIC": "ar", "DEVANAGARI": "hi", "ARMENIAN": "hy"}

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]"
# A trailing "++" or "#" is part of the word: C, C++ and C# are three things.
_SPACED = r"{0}+(?:['’&]{0}+)*(?:(?:\+\+|#)(?!{0}))?"
_WORD = regex.compile(f"{_UNSPACED}+|{_SPACED.format(_LETTER)}", regex.V1)
# It finds the same words in ASCII text, several times sooner.
_ASCII_WORD = re.compile(_SPACED.format("[A-Za-z0-9]"))
_STARTS_UNSPACED = regex.compile(_UNSPACED)
_LATIN_ACCENTS = regex.compile(r"(?<=[a-z])\p{Mn}+")
_GRAPHEME = regex.compile(r"\X")
_ELIDING: Final = ("fr", "it", "ca")
_ELISION = regex.compile(r"\p{L}{1,6}['’](?=\p{L}{2})")
# A bare opening tag is markup only if it is closed, so that "vector<int>" and "The <div> element" stay. So is Markdown.
_TAG = re.compile(r"<(\w[\w:-]*)>(?=.*</\1>)|</\w[\w:-]*>|<\w[\w:-]*(?: [^<>=]*=[^<>]*| ?/)>|<br>", re.I | re.S)
_BOLD = re.compile(r"\*\*([^*]+)\*\*")
# Engines also mark matches with private or control characters. Normalising would turn "™" into letters.
_MARKS = re.compile(r"__/?ais-highlight__|[\ue000-\uf8ff\x00-\x08\x0e-\x1f™®℠]")

Token = tuple[str, int, int]
"""A term, and where its word starts and ends. The term of a stop word is ""."""


@lru_cache(maxsize=4096)
def plain(text: str) -> str:
    """Text as a reader sees it. Engines add highlight tags, and often escape entities more than once."""
    text = _TAG.sub("", html.unescape(html.unescape(html.unescape(text))))
    text = _MARKS.sub("", _BOLD.sub(r"\1", text))
    return " ".join(unicodedata.normalize("NFKC", text).split())


@lru_cache(maxsize=2048)
def tokens(text: str, language: str = ENGLISH) -> tuple[Token, ...]:
    """The words of plain text. Scripts written without spaces give overlapping pairs of characters."""
    if language == ENGLISH and text.isascii():
        return tuple([(_english_term(word[0]), *word.span()) for word in _ASCII_WORD.finditer(text)])
    found: list[Token] = []
    for word in _WORD.finditer(text):
        start, end = word.span()
        if is_unspaced(word[0]):
            edges = [start, *(character.end() for character in _GRAPHEME.finditer(text, start, end))]
            spans = zip(edges, edges[2:], strict=False) if len(edges) > 2 else [(start, end)]
            found += [(text[left:right], left, right) for left, right in spans]
            continue
        # French "l'avocat" and Italian "dell'arte" are each two words.
        if language in _ELIDING and (elided := _ELISION.match(word[0])) and not _term(elided[0][:-1], language):
            found.append(("", start, start + elided.end()))
            start += elided.end()
        found.append((_term(text[start:end], language), start, end))
    return tuple(found)


def is_unspaced(term: str) -> bool:
    return not term.isascii() and bool(_STARTS_UNSPACED.match(term))


@lru_cache(maxsize=8192)
def terms(text: str, language: str = ENGLISH) -> tuple[str, ...]:
    """The terms of plain text, in order, without stop words."""
    if language == ENGLISH and text.isascii():
        return tuple(filter(None, map(_english_term, _ASCII_WORD.findall(text))))
    return tuple([term for term, _, _ in tokens(text, language) if term])


def language_of(texts: Iterable[str]) -> str:
    """The ISO 639-1 code of the language that most of these texts are in, and English if nothing shows that.

    One title is too short to tell, so a query's results are judged together. They then all stem alike.
    """
    text = fold_case(" ".join(texts))
    found = Counter((_ASCII_WORD if text.isascii() else _WORD).findall(text))
    words = [word for word in found if (len(word) > 1 and word.isalpha()) or not word.isascii()]
    # One word that every title repeats, such as a brand, must not decide.
    counts = {word: min(found[word], 3) for word in words if not is_unspaced(word)}
    votes = dict.fromkeys(_LANGUAGES, 0)
    for word in counts.keys() & _languages_listing().keys():
        for name in _languages_listing()[word]:
            votes[name] += counts[word]
    language = max(votes, key=votes.__getitem__)
    if votes[language] > 3 and votes[language] >= _MIN_STOP_SHARE * sum(counts.values()):
        return language
    scripts = Counter(unicodedata.name(word[0], "").partition(" ")[0] for word in counts)
    return _LANGUAGE_OF_SCRIPT.get(max(scripts, key=scripts.__getitem__, default=""), ENGLISH)


@cache
def _languages_listing() -> dict[str, list[str]]:
    listing: dict[str, list[str]] = {}
    for language in _LANGUAGES:
        for word in _listed(language):
            listing.setdefault(word, []).append(language)
    return listing


@cache
def _listed(language: str) -> frozenset[str]:
    """The library's stop words."""
    return frozenset(filterfalse(str.isdigit, fold_case("\n".join(stopwordsiso.stopwords(language))).splitlines()))


@cache
def commonplace_terms(language: str) -> frozenset[str]:
    """The terms of the words on the library's list, such as "seems". In a title they may still name a thing."""
    return frozenset(_term(word, language) for word in _listed(language))


@cache
def _little_words(language: str) -> frozenset[str]:
    if language == ENGLISH:
        return _STOP_WORDS
    written = tomllib.loads(files(__package__).joinpath("little_words.toml").read_text("utf-8")).get(language, "")
    return _STOP_WORDS.union(fold_case(written).split() or (w for w in _listed(language) if len(w) <= _LITTLE_CHARS))


@cache
def _stemmer(language: str) -> Callable[[str], str]:
    with suppress(KeyError):
        stem: Callable[[str], str] = Stemmer.Stemmer(language).stemWord
        return stem
    return str


@lru_cache(maxsize=65536)
def _term(word: str, language: str) -> str:
    word = fold_case(word).replace("’", "'").removesuffix("'s")
    if word in _little_words(language):
        return ""
    if language != ENGLISH:
        # Other stemmers need the accents.
        return _without_accents(_stemmer(language)(word)) or word
    word = _without_accents(word)
    return _stemmer(language)(word) if word.isascii() else word


@lru_cache(maxsize=65536)
def _english_term(word: str) -> str:
    """A cache with one string for its key is the quickest kind."""
    return _term.__wrapped__(word, ENGLISH)


def _without_accents(word: str) -> str:
    return unicodedata.normalize("NFC", _LATIN_ACCENTS.sub("", unicodedata.normalize("NFD", word)))
