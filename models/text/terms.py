"""Splits text into terms, in any script.

The stemmer and most stop words are English. In other languages, common words get little weight from IDF instead.
"""

import html
import unicodedata
from functools import lru_cache
from typing import Final

import regex
import Stemmer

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

# These words never become terms.
STOP_WORDS: Final = frozenset((_GRAMMAR + _WEB_BOILERPLATE).split())

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]"
# A trailing "++" or "#" is part of the word: C, C++ and C# are three things.
_WORD = regex.compile(rf"({_UNSPACED}+)|{_LETTER}+(?:['’&]{_LETTER}+)*(?:(?:\+\+|#)(?!{_LETTER}))?", regex.V1)
_STARTS_UNSPACED = regex.compile(_UNSPACED)
_LATIN_ACCENTS = regex.compile(r"(?<=[a-z])\p{Mn}+")
_GRAPHEME = regex.compile(r"\X")
_TAG = regex.compile(r"</?(?:a|b|br|div|em|font|i|mark|p|span|strong|u)\b[^<>]*>", regex.I)
_stemmer = Stemmer.Stemmer("english")

Token = tuple[str, int, int]
"""A term, and where its word starts and ends. The term of a stop word is ""."""


@lru_cache(maxsize=4096)
def plain(text: str) -> str:
    """Text as a reader sees it. Engines add highlight tags, and often escape entities more than once."""
    text = _TAG.sub("", html.unescape(html.unescape(html.unescape(text))))
    return " ".join(unicodedata.normalize("NFKC", text).split())


@lru_cache(maxsize=2048)
def tokens(text: str) -> tuple[Token, ...]:
    """The words of plain text. Scripts written without spaces give overlapping pairs of characters."""
    found: list[Token] = []
    for word in _WORD.finditer(text):
        start, end = word.span()
        if word[1] is None:
            found.append((_term(word[0]), start, end))
            continue
        edges = [start, *(character.end() for character in _GRAPHEME.finditer(text, start, end))]
        spans = zip(edges, edges[2:], strict=False) if len(edges) > 2 else [(start, end)]
        found += [(text[left:right], left, right) for left, right in spans]
    return tuple(found)


def is_unspaced(term: str) -> bool:
    return not term.isascii() and bool(_STARTS_UNSPACED.match(term))


@lru_cache(maxsize=8192)
def terms(text: str) -> tuple[str, ...]:
    """The terms of plain text, in order, without stop words."""
    return tuple([term for term, _, _ in tokens(text) if term])


@lru_cache(maxsize=65536)
def _term(word: str) -> str:
    word = word.casefold().replace("’", "'").removesuffix("'s")
    if word in STOP_WORDS:
        return ""
    word = unicodedata.normalize("NFC", _LATIN_ACCENTS.sub("", unicodedata.normalize("NFD", word)))
    return str(_stemmer.stemWord(word)) if word.isascii() else word
