"""Names for things: one spelling per query, opaque keys, and versions that only rise."""

import unicodedata
from functools import lru_cache
from hashlib import blake2b
from typing import Final

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

SCOPE_CHARS: Final = 12

_pack = msgspec.msgpack.Encoder().encode
# Unicode's folding keeps Turkish dotless and dotted i apart from "I", and Greek capitals drop their accents.
_CASE_VARIANTS = str.maketrans("ıάέήίόύώΐΰ", "iαεηιουωϊϋ")
# Phones type these in the place of straight quotes.
_CURLY_QUOTES = str.maketrans("‘’‚‛“”„‟", "''''\"\"\"\"")


@lru_cache(maxsize=4096)
def normal_query(text: str) -> str:
    """One spelling for queries that differ only in case, spacing, style of quotes or Unicode form."""
    return " ".join(fold_case(unicodedata.normalize("NFKC", text)).translate(_CURLY_QUOTES).split())


def fold_case(text: str) -> str:
    """The same text for a word's capitals and its small letters, by the rules of any language."""
    if text.isascii():
        return text.lower()
    folded = unicodedata.normalize("NFKC", text.casefold()).translate(_CASE_VARIANTS)
    return unicodedata.normalize("NFKC", folded.replace("i\u0307", "i"))


def printable(text: str) -> str:
    """Users' text with nothing in it that a terminal or a chat client would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def digest(*parts: object) -> str:
    """A store key for these parts. Users' text never shows in it, and ("a:b", "c") is not ("a", "b:c")."""
    return blake2b(_pack(parts), digest_size=12).hexdigest()


def record_id(*parts: object) -> str:
    """Like `digest`, and faster, for where a deliberate collision would gain nothing."""
    return xxh3_128_hexdigest(_pack(parts))


def fingerprint(*parts: object) -> int:
    return xxh3_64_intdigest(_pack(parts))


@lru_cache(maxsize=100_000)
def name_hash(name: str) -> int:
    """The 32 bits by which learning knows a result or a string."""
    return fingerprint(name) >> 32


def packed_size(value: object) -> int:
    """The bytes that a value takes in the store."""
    return len(_pack(value))


def next_version(version: int, time_ms: int) -> int:
    """Versions follow event time, so that they still rise after expired state has started again."""
    return time_ms if time_ms > version else version + 1


@lru_cache(maxsize=1024)
def app_scope(app: str) -> str:
    """How every key of an app starts, after its kind."""
    return digest(app)[:SCOPE_CHARS]


@lru_cache(maxsize=4096)
def name_key(app: str, *name: str) -> str:
    return app_scope(app) + digest(app, *name)


def rates_name(query: str, filters: str) -> str:
    """Whose rates a list has: its query's or, on a browse page, its filters'. No query starts with a space."""
    return query or f" {filters}"
