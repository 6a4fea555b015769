"""One id for a page, however it was linked to."""

import re
from typing import Final

_TRACKING: Final = re.compile(
    r"(?:utm_\w+|[gdf]b?clid|gclsrc|[gw]braid|gad_\w+|msclkid|[yt]t?clid|twclid|igshid|srsltid|mc_[ce]id|_ga|_gl"
    r"|_hsenc|_hsmi|mkt_tok|(?:pk|mtm)_(?:campaign|source|medium|kwd|keyword|content))(?:[=&#]|$)",
    re.I,
)
_FIRST_LETTERS: Final = "_dfgimpstuwy"
"""Of those names. Most parameters are turned down by this alone."""
_ANYWHERE: Final = re.compile(f"[?&](?=[{_FIRST_LETTERS}]){_TRACKING.pattern}", re.I)


def may_have_tracking(names: list[str]) -> bool:
    """One look at a whole list."""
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
