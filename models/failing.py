"""What comes of a query's searches, and whether it is losing people."""

import math
from collections.abc import Iterator, Sequence
from typing import Final, Literal

from msgspec import Struct

from models.goals.history import LOW_SATISFACTION, ServedGoal
from models.impressions import ClosedImpression
from models.options import DAY, HOUR
from models.spans import Spans

PEOPLE: Final = 5
"""A query fails, and its text is kept without a click, only once this many have searched for it."""
# So a query that has been mended stops failing within days.
_HALF_LIFE_MS: Final = 3 * DAY
_TREND_DAYS: Final = 14
# Far fewer clicks than usual are under this part of them.
_FEW_CLICKS: Final = 1 / 3
# Chance gives this log-likelihood ratio to under one query in 20,000.
_SURE: Final = 10.0
# Users are assumed to look at a rank with a chance of this power of it.
_ATTENTION: Final = -0.7

Kind = Literal["no_results", "no_clicks", "unsatisfied", "far_down"]


class Outcomes(Struct, array_like=True, gc=False):
    """Counts of first pages that were neither sorted nor filtered."""

    searches: float = 0
    empty: float = 0
    clicked: float = 0
    satisfied: float = 0
    faded_ms: int = 0

    def add(self, closed: ClosedImpression) -> None:
        self.searches += not closed.was_shown
        self.empty += not closed.impression.results
        if closed.clicks:
            self.clicked += 1
            self.satisfied += closed.is_satisfied()

    def at(self, time_ms: int, active: Spans) -> "Outcomes":
        """As they will have faded by then. They fade by the hour."""
        if time_ms < self.faded_ms + HOUR:
            return self
        keep = 0.5 ** (active.elapsed_ms(self.faded_ms, time_ms) / _HALF_LIFE_MS) if self.searches else 1
        return Outcomes(self.searches * keep, self.empty * keep, self.clicked * keep, self.satisfied * keep, time_ms)

    def plus(self, other: "Outcomes", sign: int = 1) -> "Outcomes":
        return Outcomes(
            self.searches + sign * other.searches,
            self.empty + sign * other.empty,
            self.clicked + sign * other.clicked,
            self.satisfied + sign * other.satisfied,
        )


class Evidence(Struct, array_like=True, gc=False):
    """What is kept of a query once enough people have searched for it."""

    query: str
    days: dict[int, Outcomes] = {}
    shown: list[tuple[str, str]] = []
    """The ids and titles at the top of its latest day's first list."""


class Demand(Struct, array_like=True, gc=False):
    outcomes: Outcomes
    people: list[int] = []
    """Short hashes, until there are enough."""
    evidence: Evidence | None = None

    def add(self, closed: ClosedImpression, time_ms: int, active: Spans) -> bool:
        """Returns whether its evidence has begun a new day."""
        self.outcomes = self.outcomes.at(time_ms, active)
        self.outcomes.add(closed)
        if self.evidence is None:
            if (person := closed.person()) not in self.people:
                self.people.append(person)
            if len(self.people) < PEOPLE:
                return False
            self.people = []
            self.evidence = Evidence(closed.impression.query)
        days = self.evidence.days
        if is_new := (day_ms := time_ms - time_ms % DAY) not in days:
            days[day_ms] = Outcomes()
        days[day_ms].add(closed)
        if len(days) > _TREND_DAYS:
            del days[min(days)]
        return is_new and day_ms == max(days)


class FailingGoal(Struct, gc=False):
    id: str
    label: str
    share: float


class Failing(Struct, omit_defaults=True, gc=False):
    query: str
    kind: Kind
    searches: int
    lost: int
    """An estimate of the searches that would otherwise have ended with a satisfied click."""
    goal: FailingGoal | None = None


def failing(query: str, own: Outcomes, goals: Sequence[ServedGoal], of_app: Outcomes) -> Failing | None:
    """The query's worst failure, if it has one. It is compared with the rest of its app."""
    if not (losses := [loss for loss in _losses(own, goals, of_app.plus(own, -1)) if loss[0] >= 1]):
        return None
    lost, kind, goal = max(losses, key=lambda loss: loss[0])
    named = FailingGoal(goal.id, goal.label, goal.share) if goal else None
    return Failing(query, kind, round(own.searches), round(lost), named)


def _losses(
    own: Outcomes, goals: Sequence[ServedGoal], rest: Outcomes
) -> Iterator[tuple[float, Kind, ServedGoal | None]]:
    answered = own.searches - own.empty
    # An app with few other searches is taken to be middling.
    click_rate = min((max(rest.clicked, 0) + 1) / (max(rest.searches - rest.empty, 0) + 2), 0.99)
    satisfaction = min((max(rest.satisfied, 0) + 1) / (max(rest.clicked, 0) + 2), 0.99)
    success = click_rate * satisfaction
    if own.empty > answered:
        yield own.empty * success, "no_results", None
    if _is_surely_under(own.clicked, answered, _FEW_CLICKS * click_rate, click_rate):
        yield answered * success - own.satisfied, "no_clicks", None
    if _is_surely_under(own.satisfied, own.clicked, LOW_SATISFACTION, satisfaction):
        yield own.clicked * satisfaction - own.satisfied, "unsatisfied", None
    for goal in goals:
        if "unsatisfied" in goal.problems and len(goals) > 1:
            yield own.clicked * goal.share * (satisfaction - (goal.satisfaction or 0)), "unsatisfied", goal
        if "far_down" in goal.problems:
            yield answered * goal.share * success * (1 - (goal.first_rank or 1) ** _ATTENTION), "far_down", goal


def _is_surely_under(count: float, tries: float, limit: float, usual: float) -> bool:
    """Whether a rate is under the limit, and further under the usual one than chance would put it."""
    if not count < min(limit, usual) * tries:
        return False
    rate = max(count / tries, 1e-9)
    return tries * (rate * math.log(rate / usual) + (1 - rate) * math.log((1 - rate) / (1 - usual))) > _SURE
