"""Splits text into terms, in any script, and tells which language it is in.

Stemmers come from Snowball, and stop words from Stopwords ISO. That library's English list has many words that name
things ("home", "music", "zero"), so English has a shorter list here.
"""

import html
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, lru_cache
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
# Texts are taken to be in a language if its stop words are this share of their words, and more than any other's.
_MIN_STOP_SHARE: Final = 0.1
# Bare titles may have no stop word, and then their script picks its commonest language.
_LANGUAGE_OF_SCRIPT: Final = {"CYRILLIC": "ru", "GREEK": "el", "ARABIC": "ar", "DEVANAGARI": "hi", "ARMENIAN": "hy"}

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]"
# A trailing "++" or "#" is part of the word: C, C++ and C# are three things.
_WORD = regex.compile(rf"({_UNSPACED}+)|{_LETTER}+(?:['’&]{_LETTER}+)*(?:(?:\+\+|#)(?!{_LETTER}))?", regex.V1)
_STARTS_UNSPACED = regex.compile(_UNSPACED)
_LATIN_ACCENTS = regex.compile(r"(?<=[a-z])\p{Mn}+")
_GRAPHEME = regex.compile(r"\X")
_ELISION = regex.compile(r"\p{L}{1,6}['’](?=\p{L}{2})")
_TAG = regex.compile(r"</?(?:a|b|br|div|em|font|i|li|mark|p|span|strong|u|ul)\b[^<>]*>", regex.I)
# Any other tag counts only with its closing tag, so that "vector<int>" stays. Markdown's bold marks come in pairs too.
_PAIRED = regex.compile(r"<([\w:-]{1,20})(?: [^<>]*)?>([^<>]*)</\1>|(\*\*)([^*]+)\*\*")
# Engines also mark matches with private or control characters. Normalising would turn "™" into letters.
_MARKS = regex.compile(r"__/?ais-highlight__|[\p{Co}\x00-\x08\x0e-\x1f™®℠]")

Token = tuple[str, int, int]
"""A term, and where its word starts and ends. The term of a stop word is ""."""


@lru_cache(maxsize=4096)
def plain(text: str) -> str:
    """Text as a reader sees it. Engines add highlight tags, and often escape entities more than once."""
    text = _TAG.sub("", html.unescape(html.unescape(html.unescape(text))))
    text = _MARKS.sub("", _PAIRED.sub(lambda found: found[2] or found[4] or "", text))
    return " ".join(unicodedata.normalize("NFKC", text).split())


@lru_cache(maxsize=2048)
def tokens(text: str, language: str = ENGLISH) -> tuple[Token, ...]:
    """The words of plain text. Scripts written without spaces give overlapping pairs of characters."""
    found: list[Token] = []
    for word in _WORD.finditer(text):
        start, end = word.span()
        if word[1] is None:
            # French "l'avocat" and Italian "dell'arte" are each two words.
            if language != ENGLISH and (elided := _ELISION.match(word[0])) and _is_elided(elided[0][:-1], language):
                found.append(("", start, start + elided.end()))
                start += elided.end()
            found.append((_term(text[start:end], language), start, end))
            continue
        edges = [start, *(character.end() for character in _GRAPHEME.finditer(text, start, end))]
        spans = zip(edges, edges[2:], strict=False) if len(edges) > 2 else [(start, end)]
        found += [(text[left:right], left, right) for left, right in spans]
    return tuple(found)


def is_unspaced(term: str) -> bool:
    return not term.isascii() and bool(_STARTS_UNSPACED.match(term))


@lru_cache(maxsize=8192)
def terms(text: str, language: str = ENGLISH) -> tuple[str, ...]:
    """The terms of plain text, in order, without stop words."""
    return tuple([term for term, _, _ in tokens(text, language) if term])


def language_of(texts: Iterable[str]) -> str:
    """The ISO 639-1 code of the language that most of these texts are in, and English if nothing shows that.

    One title is too short to tell, so a query's results are judged together. They then all stem alike.
    """
    words = Counter(word for text in texts for word in _spaced_words(text))
    # One word that every title repeats, such as a brand, must not decide.
    counts = {word: min(count, 3) for word, count in words.items()}
    votes = {name: sum(map(counts.__getitem__, counts.keys() & _listed(name))) for name in _LANGUAGES}
    language = max(votes, key=votes.__getitem__)
    if votes[language] > 3 and votes[language] >= _MIN_STOP_SHARE * sum(counts.values()):
        return language
    scripts = Counter(unicodedata.name(word[0], "").partition(" ")[0] for word in words)
    return _LANGUAGE_OF_SCRIPT.get(max(scripts, key=scripts.__getitem__, default=""), ENGLISH)


@lru_cache(maxsize=2048)
def _spaced_words(text: str) -> tuple[str, ...]:
    found = (fold_case(word[0]) for word in _WORD.finditer(text) if word[1] is None)
    return tuple([word for word in found if not word.isascii() or (len(word) > 1 and word.isalpha())])


def is_commonplace(word: str, language: str) -> bool:
    """Whether a word is on the library's list. In English that holds many words, such as "seems", that are terms."""
    return fold_case(word) in _listed(language)


@cache
def _listed(language: str) -> frozenset[str]:
    """The library's stop words."""
    return frozenset(filterfalse(str.isdigit, fold_case("\n".join(stopwordsiso.stopwords(language))).splitlines()))


def _is_elided(stump: str, language: str) -> bool:
    return language in ("fr", "it", "ca") and (len(stump) < 3 or fold_case(stump) in _listed(language))


@cache
def _stemmer(language: str) -> Callable[[str], str]:
    with suppress(KeyError):
        stem: Callable[[str], str] = Stemmer.Stemmer(language).stemWord
        return stem
    return str


@lru_cache(maxsize=65536)
def _term(word: str, language: str) -> str:
    word = fold_case(word).replace("’", "'").removesuffix("'s")
    if word in _STOP_WORDS or (language != ENGLISH and word in _listed(language)):
        return ""
    if language != ENGLISH:
        # Other stemmers need the accents.
        return _without_accents(_stemmer(language)(word)) or word
    word = _without_accents(word)
    return _stemmer(language)(word) if word.isascii() else word


def _without_accents(word: str) -> str:
    return unicodedata.normalize("NFC", _LATIN_ACCENTS.sub("", unicodedata.normalize("NFD", word)))
