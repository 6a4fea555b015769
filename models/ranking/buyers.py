"""What is remembered of a user or a session: to rank for them, to credit their conversions, and to count them once."""

from collections.abc import Iterator
from typing import Final

from msgspec import Struct

from models.impressions import ArmTotals, Purchase, SessionOutcome, Visit
from models.options import DAY
from models.ranking.examples import Example

USER_MS: Final = 30 * DAY
CREDIT_MS: Final = 7 * DAY
"""A conversion is credited to an example, or taken for a repeat of another conversion, for this long."""
VISITS: Final = 10


class StoredVisit(Struct, array_like=True, gc=False):
    session: str
    """Its key, so that forgetting the session erases this too."""
    closed_ms: int
    liked: list[int]
    bought: list[Purchase]
    arm: str
    """Under which its purchases are counted."""
    repeats: tuple[int, float] = 0, 0.0
    """The number and the value of those that an earlier visit has counted, which have been taken off again."""


class Buyer(Struct, array_like=True, gc=False):
    arm: str = ""
    examples: list[Example] = []
    """The latest first. They are kept under their session, so that forgetting that leaves none with its user."""
    sessions: list[str] = []
    """The keys of a user's latest sessions."""
    armed_ms: int = 0
    """When a user was first seen in an arm."""
    unarmed: dict[int, ArmTotals] = {}
    """By time: a user's conversions in sessions with no arm, while no earlier session is known to have had one."""
    visits: dict[int, StoredVisit] = {}
    """A user's latest, by their start."""
    counted_in: list[str] = []
    """The arms in which the user has been counted as a person."""
    experiment: int = 0
    """The number of the experiment that those arms are of."""
    user: str = ""
    """The key of a session's user."""

    def liked_before(self, time_ms: int) -> list[int]:
        visits = [visit for start_ms, visit in self.visits.items() if time_ms - USER_MS < start_ms]
        return [key for visit in visits if visit.closed_ms <= time_ms for key in visit.liked]

    def take_visit(self, session: str, outcome: SessionOutcome, visit: Visit) -> Iterator[SessionOutcome]:
        """Keeps the visit. Gives the corrections by which each purchase counts once, whichever visit came first."""
        old = self.visits.get(outcome.time_ms)
        arm = next((arm for arm, totals in outcome.arms.items() if totals.conversions), "")
        repeats = old.repeats if old else (0, 0.0)
        self.visits[outcome.time_ms] = StoredVisit(session, outcome.closed_ms, visit.liked, visit.bought, arm, repeats)
        visits = sorted(self.visits.items())
        counted: list[tuple[int, Purchase]] = []
        for start_ms, one in visits:
            count = 0
            value = 0.0
            for purchase in one.bought:
                same = [
                    other.value for at_ms, other in counted if start_ms - at_ms < CREDIT_MS and purchase.repeats(other)
                ]
                count += bool(same)
                value += (repeated := min(sum(same), purchase.value))
                if not same or repeated < purchase.value:
                    counted.append((start_ms, purchase._replace(value=purchase.value - repeated)))
            if start_ms >= outcome.time_ms and (count, value) != one.repeats:
                change = ArmTotals(conversions=one.repeats[0] - count, value=one.repeats[1] - value)
                one.repeats = count, value
                yield SessionOutcome(outcome.app, "", outcome.user, start_ms, {one.arm: change}, {})
        self.visits = dict([(start_ms, one) for start_ms, one in visits if one.liked or one.bought][-VISITS:])

    def drop_session(self, key: str) -> None:
        self.sessions = [other for other in self.sessions if other != key]
        self.visits = {start_ms: visit for start_ms, visit in self.visits.items() if visit.session != key}

    def is_new_to(self, arm: str, experiment: int) -> bool:
        """Counts the user in an arm, and says whether that is for the first time."""
        if self.experiment != experiment:
            self.experiment = experiment
            self.counted_in = []
        if is_new := arm not in self.counted_in:
            self.counted_in.append(arm)
        return is_new
