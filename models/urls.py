"""URLs as ids: removes their tracking parameters, and finds their registrable domains."""

import ipaddress
import re
from functools import cache, lru_cache
from typing import Final
from urllib.parse import urlsplit

from publicsuffixlist import PublicSuffixList

_TRACKING: Final = re.compile(
    r"(?:utm_\w+|[gdf]b?clid|gclsrc|[gw]braid|gad_\w+|msclkid|[yt]t?clid|twclid|igshid|srsltid|mc_[ce]id|_ga|_gl"
    r"|_hsenc|_hsmi|mkt_tok|(?:pk|mtm)_(?:campaign|source|medium|kwd|keyword|content))(?:[=&#]|$)",
    re.I,
)
# The first letters of those names. Testing them first rejects most parameters cheaply.
_FIRST_LETTERS: Final = "_dfgimpstuwy"
_ANYWHERE: Final = re.compile(f"[?&](?=[{_FIRST_LETTERS}]){_TRACKING.pattern}", re.I)
# Paths are many and hosts few, so the parsing is cached on the part before the path.
_BEFORE_PATH = re.compile(r"\s*(?:(?:[A-Za-z][\w+.-]*:)?//)?([^/?#]*)")


def may_have_tracking(names: list[str]) -> bool:
    """A quick test of a whole list, which saves cleaning each id in it."""
    joined = "#".join(names)
    return "?" in joined and bool(_ANYWHERE.search(joined))


def without_tracking(name: str) -> str:
    """Drops the parameters that advertising and analytics add to a URL. Any other id is left as it is."""
    if "?" not in name or "/" not in name or not _ANYWHERE.search(name, name.index("?")):
        return name
    rest, hash_mark, fragment = name.partition("#")
    path, mark, query = rest.partition("?")
    parameters = query.split("&")
    kept = [parameter for parameter in parameters if not _TRACKING.match(parameter)]
    if len(kept) == len(parameters):
        return name
    return path + mark * bool(kept) + "&".join(kept) + hash_mark + fragment


@lru_cache(maxsize=4096)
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
