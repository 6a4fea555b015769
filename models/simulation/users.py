"""Ways to click on a list. Each takes which results the user wants, and gives the positions clicked, in order."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Final

User = Callable[[Sequence[bool], Random], list[int]]

_OPENS_WANTED: Final = 0.75
_OPENS_UNWANTED: Final = 0.03


def skimmer(wanted: Sequence[bool], random: Random) -> list[int]:
    """Glances over the whole page, with less attention the further down."""
    return [n for n, good in enumerate(wanted) if random.random() < _appeal(good) / (1 + n / 5)]


def reader(wanted: Sequence[bool], random: Random) -> list[int]:
    """Works down from the top until content or bored."""
    clicked = []
    for position, good in enumerate(wanted):
        opens = random.random() < _appeal(good)
        if opens:
            clicked.append(position)
        if random.random() < (0.4 if opens and good else 0.04):
            break
    return clicked


def _appeal(wanted: bool) -> float:
    return _OPENS_WANTED if wanted else _OPENS_UNWANTED
