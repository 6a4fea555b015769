"""Splits text into terms, in any script."""

import html
import unicodedata
from functools import lru_cache

import regex
import Stemmer

from models.text.word_lists import STOP_WORDS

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
