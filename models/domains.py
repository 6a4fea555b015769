"""The registrable domain of a URL."""

import ipaddress
import re
from functools import cache, lru_cache
from urllib.parse import urlsplit

from publicsuffixlist import PublicSuffixList

# Paths are many and hosts few, so the parsing is cached on the part before the path.
_BEFORE_PATH = re.compile(r"\s*(?:(?:[A-Za-z][\w+.-]*:)?//)?([^/?#]*)")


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
