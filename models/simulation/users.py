"""Ways to click on a list. Each takes which results the user wants, and gives the positions clicked, in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Final

from models.simulation.corpus import Document, Topic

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


def hasty(wanted: Sequence[bool], random: Random) -> list[int]:
    """A skimmer who leaves after one click two times in three."""
    return skimmer(wanted, random)[: 1 if random.random() < 2 / 3 else None]


def single(wanted: Sequence[bool], random: Random) -> list[int]:
    """A skimmer who always leaves after one click."""
    return skimmer(wanted, random)[:1]


def blind(wanted: Sequence[bool], random: Random) -> list[int]:
    """Clicks anywhere, up to five times."""
    return random.sample(range(len(wanted)), min(len(wanted), random.randint(1, 5)))


@dataclass(frozen=True)
class Audience:
    users: Sequence[User] = (skimmer, reader)
    restless_engine: bool = False
    """On every search, some results are missing and the rest shift a little."""
    blind_share: float = 0.0

    def search(self, topic: Topic, random: Random) -> tuple[str, Sequence[Document], list[int]]:
        """One user's goal, the list shown, and the positions clicked."""
        (goal,) = random.choices(list(topic.mix), list(topic.mix.values()))
        shown: Sequence[Document] = topic.documents
        if self.restless_engine:
            places = {n + random.uniform(-3, 3): document for n, document in enumerate(shown) if random.random() < 0.88}
            shown = [places[place] for place in sorted(places)]
        user = blind if random.random() < self.blind_share else random.choice(self.users)
        return goal, shown, user([document.goal == goal for document in shown], random)


AUDIENCES: Final = {
    "skimmer": Audience([skimmer]),
    "reader": Audience([reader]),
    "hasty": Audience([hasty]),
    "single": Audience([single]),
    "restless": Audience(restless_engine=True),
    "noisy": Audience([skimmer], blind_share=0.05),
}


def _appeal(wanted: bool) -> float:
    return _OPENS_WANTED if wanted else _OPENS_UNWANTED
