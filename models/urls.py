"""Results' ids, which are often URLs: one spelling for each, and their registrable domains."""

import ipaddress
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from string import ascii_letters, digits
from typing import Final
from urllib.parse import unquote_plus, urlsplit

from publicsuffixlist import PublicSuffixList
from yarl import URL

_ADVERTISING: Final = (
    r"utm_\w+|[gdf]b?clid|gclsrc|[gw]braid|gad_\w+|msclkid|[yt]t?clid|twclid|igshid|srsltid|mc_[ce]id|_ga|_gl"
    r"|_hsenc|_hsmi|mkt_tok|(?:pk|mtm)_(?:campaign|source|medium|kwd|keyword|content|vid)"
)
# Shops and servers add these to each link, to name the visit or the search. A short `sid` is often a story's id.
_VISIT: Final = (
    r"_(?:pos|sid|ss|psq|psid|fid)|pr_(?:prod_strat|rec_id|rec_pid|ref_pid|seq)|spm|queryid|search_?uid"
    r"|(?:j|php|asp\.net_)?sess(?:ion)?_?id|aspsessionid\w*|cfid|cftoken|zenid|oscsid|sid(?==\w{26})"
)
_TRACKING: Final = re.compile(f"(?:{_ADVERTISING}|{_VISIT})(?:[=&#]|$)", re.I)
# The first letters of those names. Testing them first rejects most parameters cheaply.
_FIRST_LETTERS: Final = "_acdfgijmopqstuwyz"
_ANYWHERE: Final = re.compile(f"[?&](?=[{_FIRST_LETTERS}]){_TRACKING.pattern}", re.I)
# Java and ASP.NET put a session in the path, and browsers mark the text to highlight after "#:~:".
_OUTSIDE_QUERY: Final = re.compile(r";jsessionid=[^/?#;]*|/\((?:[A-Z]\([\w-]*\))+\)(?=/)|#:~:.*", re.I)
_NEVER_ENCODED: Final = (ascii_letters + digits + "-._~/:?#&=+,@!$*'").encode()
_URL_START: Final = re.compile(r"/|https?://", re.I)
# Paths are many and hosts few, so the parsing is cached on the part before the path.
_BEFORE_PATH: Final = re.compile(r"\s*(?:(?:[A-Za-z][\w+.-]*:)?//)?([^/?#]*)")
_NUMBER: Final = re.compile(r"\d{1,40}(?:\.0+)?|\d{1,3}(?:,\d{3}){1,9}")
_PAGE: Final = re.compile(r"(?:(?:https?:)?//(?:www\.)?([^/?#:]*)(?::80|:443)?)?([^?#]*)\??([^#]*)")


# A document is in many lists. Through this cache, open sessions also share one copy of its id.
@lru_cache(maxsize=65536)
def normal_id(name: str) -> str:
    """One spelling for URLs that differ only in their encoding, or in tracking. Any other id is left as it is."""
    may_differ = "/" in name and (_may_be_encoded(name) or ("?" in name and _ANYWHERE.search(name)))
    return _normal_url(name) if may_differ else name


def without_tracking(name: str) -> str:
    """Drops what advertising, analytics and sessions add to a URL."""
    if "/" not in name:
        return name
    rest, hash_mark, fragment = _OUTSIDE_QUERY.sub("", name).replace("&amp;", "&").partition("#")
    path, mark, query = rest.partition("?")
    kept = [parameter for parameter in query.split("&") if not _TRACKING.match(parameter)]
    return path + mark * bool(kept) + "&".join(kept) + hash_mark + fragment


def _normal_url(name: str) -> str:
    name = without_tracking(name)
    if _URL_START.match(name) and _may_be_encoded(name):
        with suppress(ValueError):
            path, mark, query = str(URL(name)).partition("?")
            return path + mark + query.replace("%20", "+")
    return name


def _may_be_encoded(text: str) -> bool:
    return bool(text.encode(errors="replace").translate(None, _NEVER_ENCODED)) or ":~:" in text


@dataclass
class Respellings:
    """Finds a result in one list by an id that a browser, a spreadsheet or a data frame has rewritten.

    Ids such as 007 and 7 may be two products, so they are never merged. But if a click on a list names 7, and the list
    has 007 and nothing else like it, there is no doubt what was clicked.
    """

    names: Sequence[str]

    def __post_init__(self) -> None:
        self._positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            self._positions.setdefault(_essence(name)[1], []).append(position)

    def position(self, name: str) -> int | None:
        host, rest = _essence(name)
        positions = self._positions.get(rest, [])
        # A browser makes a relative link absolute, so a missing host matches any.
        found = [n for n in positions if not host or _essence(self.names[n])[0] in (host, "")]
        return found[0] if len(found) == 1 else None


@lru_cache(maxsize=16384)
def _essence(name: str) -> tuple[str, str]:
    """A URL's host, and what is left of an id without the details that tools change."""
    text = name.strip().strip("'\"").casefold()
    if _NUMBER.fullmatch(text):
        # JavaScript and data frames round a long number to the nearest float.
        return "", repr(float(text.replace(",", "")))
    if "/" in text and (page := _PAGE.match(text)):
        query = "&".join(sorted(page[3].split("&")))
        return page[1] or "", unicodedata.normalize("NFC", unquote_plus(f"{page[2].strip('/')}?{query}")).casefold()
    return "", unicodedata.normalize("NFC", unquote_plus(text)).casefold()


@lru_cache(maxsize=65536)
def registrable_domain(url: str) -> str:
    """`en.wikipedia.org` gives `wikipedia.org`, and `bbc.co.uk` stays. A URL without a host gives ""."""
    found = _BEFORE_PATH.match(url)
    return _domain_of(found[1]) if found else ""


@lru_cache(maxsize=65536)
def _domain_of(authority: str) -> str:
    try:
        host = (urlsplit(f"//{authority}").hostname or "").strip().strip(".")
    except ValueError:
        return ""
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return str(_suffixes().privatesuffix(host) or host)


@cache
def _suffixes() -> PublicSuffixList:
    return PublicSuffixList()
