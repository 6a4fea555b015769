"""Simulated users, and the events that a search site would send for them.

The numbers here are invented to give varied behaviour. They are not measurements of real users.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from random import Random
from typing import Any, Final, NamedTuple

from models.options import MINUTE, SECOND
from models.simulation.corpus import DEMO_QUERIES, Document, LabelledQuery

User = Callable[[Sequence[bool], Random], list[int]]
"""A way to click. It takes which results the user wants, and gives the positions clicked, in order."""

_CLICKS_WANTED: Final = 0.75
_CLICKS_UNWANTED: Final = 0.03


def skimmer(wanted: Sequence[bool], random: Random) -> list[int]:
    """Glances over the whole page, with less attention the further down."""
    return [n for n, good in enumerate(wanted) if random.random() < _click_chance(good) / (1 + n / 5)]


def reader(wanted: Sequence[bool], random: Random) -> list[int]:
    """Works down from the top until content or bored."""
    clicked = []
    for position, good in enumerate(wanted):
        clicks = random.random() < _click_chance(good)
        if clicks:
            clicked.append(position)
        if random.random() < (0.4 if clicks and good else 0.04):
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
    """A population of users, and the engine that they search with."""

    users: Sequence[User] = (skimmer, reader)
    restless_engine: bool = False
    """Whether, on every search, some results are missing and the rest shift a little."""
    blind_share: float = 0.0

    def search(self, labelled: LabelledQuery, random: Random) -> tuple[str, Sequence[Document], list[int]]:
        """One user's goal, the list shown, and the positions clicked."""
        (goal,) = random.choices(list(labelled.mix), list(labelled.mix.values()))
        shown: Sequence[Document] = labelled.documents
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


def _click_chance(wanted: bool) -> float:
    return _CLICKS_WANTED if wanted else _CLICKS_UNWANTED


JsonEvent = dict[str, Any]
_DEFAULT_AUDIENCE = Audience()


def simulate(
    queries: Sequence[LabelledQuery],
    sessions: int,
    start_ms: int,
    *,
    gap_ms: int = 5 * SECOND,
    seed: int = 1,
    audience: Audience = _DEFAULT_AUDIENCE,
    one_off_share: float = 0.0,
) -> list[JsonEvent]:
    """Events in time order. Sessions start `gap_ms` apart, and `one_off_share` of queries are never repeated."""
    random = Random(seed)
    events = list[JsonEvent]()
    for number in range(sessions):
        name = f"s{seed}-{number}"
        time_ms = start_ms + number * gap_ms
        events += _session(name, time_ms, queries, audience, one_off_share, random)
    return sorted(events, key=lambda event: event["time"])


def _session(
    name: str, time_ms: int, queries: Sequence[LabelledQuery], audience: Audience, one_off_share: float, random: Random
) -> Iterator[JsonEvent]:
    def event(kind: str, **fields: object) -> JsonEvent:
        return {"type": kind, "session": name, "time": time_ms, **fields}

    for number in range(random.choice((1, 1, 2, 3))):
        labelled = random.choice(queries)
        impression = f"{name}-{number}"
        goal, shown, clicked = audience.search(labelled, random)
        query = f"{labelled.query} {impression}" if random.random() < one_off_share else labelled.query
        yield event("impression", id=impression, query=query, results=[d.as_result() for d in shown])
        time_ms += random.randint(2 * SECOND, 12 * SECOND)
        for document in (shown[position] for position in clicked):
            yield event("click", impression=impression, result=document.url)
            satisfied = document.goal == goal and random.random() < 0.8
            time_ms += (
                random.randint(35 * SECOND, 120 * SECOND) if satisfied else random.randint(3 * SECOND, 20 * SECOND)
            )
    if random.random() < 0.3:
        yield event("end")


def failing_search(number: int, time_ms: int) -> JsonEvent:
    """In turn, a misspelling that finds nothing, and a query whose results nobody wants."""
    query, documents = ("sun cream", DEMO_QUERIES[0].documents[:4]) if number % 3 == 0 else ("jagaur", ())
    results = [document.as_result() for document in documents]
    session = f"lost-{time_ms:x}"
    return {"type": "impression", "id": "0", "session": session, "time": time_ms, "query": query, "results": results}


SCENARIOS: Final = ("steady", "reshuffled", "shifted")
START_MS: Final = 1_767_225_600_000


class Schedule(NamedTuple):
    """A drift scenario's searches of one query: how many, at which one the change comes, and how far apart."""

    searches: int
    change_at: int
    gap_ms: int


SCHEDULES: Final = {"quiet": Schedule(1500, 1000, 10 * MINUTE), "busy": Schedule(5400, 3000, SECOND)}


def two_goals(labelled: LabelledQuery) -> tuple[str, str] | None:
    """The two goals with most results, if each has at least two."""
    sizes = Counter(document.goal for document in labelled.documents if document.goal).most_common(2)
    return (sizes[0][0], sizes[1][0]) if len(sizes) == 2 and sizes[1][1] >= 2 else None


def scenario_events(
    labelled: LabelledQuery, scenario: str, schedule: Schedule, audience: Audience, random: Random
) -> Iterator[JsonEvent]:
    """Two goals have 70% and 30% of the users, until `shifted` swaps them. No session sends an `end`."""
    goals = two_goals(labelled) or ()
    labelled = replace(labelled, mix=dict(zip(goals, (0.7, 0.3), strict=True)))
    for number in range(schedule.searches):
        if number == schedule.change_at and scenario == "shifted":
            labelled = replace(labelled, mix=dict(zip(goals, (0.3, 0.7), strict=True)))
        if number == schedule.change_at and scenario == "reshuffled":
            labelled = replace(labelled, documents=tuple(random.sample(labelled.documents, len(labelled.documents))))
        _, shown, clicked = audience.search(labelled, random)
        time_ms = START_MS + number * schedule.gap_ms
        common = {"session": f"{labelled.query} {number}"}
        results = [document.as_result() for document in shown]
        yield {**common, "type": "impression", "id": "i", "time": time_ms, "query": labelled.query, "results": results}
        for position in clicked:
            time_ms += random.randint(3 * SECOND, 40 * SECOND)
            yield {**common, "type": "click", "impression": "i", "time": time_ms, "result": shown[position].url}


PAST_MS: Final = 12 * MINUTE
_DRIFT_AFTER_MS: Final = 3 * SECOND
_DRIFT_PERIOD_MS: Final = 20 * MINUTE
_SESSION_GAP_MS: Final = 170
_JAGUAR: Final = ({"animal": 0.7, "car": 0.15, "guitar": 0.15}, {"animal": 0.15, "car": 0.7, "guitar": 0.15})
_DISAPPOINTING: Final = "snake"


class DemoTraffic:
    """Endless traffic in which "jaguar" drifts between the animal and the car.

    Its users are quick and report their dwell, so that the dashboard shows something within a minute.
    """

    def __init__(self, now_ms: int, app: str, seed: int = 1) -> None:
        self._drift_ms = now_ms + _DRIFT_AFTER_MS
        self._next_ms = now_ms - PAST_MS
        self._app = app
        self._random = Random(seed)
        self._coming: list[tuple[int, int, JsonEvent]] = []
        self._numbers = count()

    def until(self, time_ms: int) -> list[JsonEvent]:
        """The events since the last call, in time order."""
        while self._next_ms <= time_ms:
            for event in self._session(self._next_ms):
                heapq.heappush(self._coming, (event["time"], next(self._numbers), event))
            self._next_ms += 1 + round(self._random.expovariate(1 / _SESSION_GAP_MS))
        events = []
        while self._coming and self._coming[0][0] <= time_ms:
            events.append(heapq.heappop(self._coming)[2])
        return events

    def _session(self, time_ms: int) -> Iterator[JsonEvent]:
        random = self._random
        name = f"simulated-{time_ms:x}"

        def event(kind: str, **fields: object) -> JsonEvent:
            return {"type": kind, "app": self._app, "session": name, "time": time_ms, **fields}

        if time_ms % 16 == 0:
            lost = failing_search(time_ms, time_ms) | {"app": self._app}
            yield from (lost, event("end", session=lost["session"]))
        (labelled,) = random.choices(
            DEMO_QUERIES, [5 if labelled.query == "jaguar" else 1 for labelled in DEMO_QUERIES]
        )
        drifted = time_ms >= self._drift_ms and not (time_ms - self._drift_ms) // _DRIFT_PERIOD_MS % 2
        mix = _JAGUAR[drifted] if labelled.query == "jaguar" else labelled.mix
        labelled = replace(labelled, mix={random.choices(list(mix), list(mix.values()))[0]: 1.0})
        for number in range(random.choice((1, 1, 2))):
            goal, shown, clicked = Audience().search(labelled, random)
            yield event("impression", id=str(number), query=labelled.query, results=[d.as_result() for d in shown])
            for document in (shown[position] for position in clicked):
                time_ms += random.randint(500, 1500)
                satisfied = document.goal == goal and random.random() < (0.15 if goal == _DISAPPOINTING else 0.8)
                dwell_s = random.randint(35, 120) if satisfied else random.randint(2, 20)
                yield event("click", impression=str(number), result=document.url, dwell_s=dwell_s)
            time_ms += random.randint(500, 1500)
        # Some sessions stay open for a while, so that the dashboard has live ones to show.
        time_ms += 2 * MINUTE * (random.random() < 0.25)
        yield event("end")
