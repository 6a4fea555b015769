"""Endless simulated traffic, in which "jaguar" turns from the animal to the car."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from random import Random
from typing import Final

from models.options import MINUTE, SECOND
from models.simulation.corpus import TOPICS
from models.simulation.traffic import JsonEvent
from models.simulation.users import Audience

PAST_MS: Final = 12 * MINUTE
TURNS_AFTER_MS: Final = 3 * SECOND
_TURNS_BACK_MS: Final = 20 * MINUTE
_SESSION_GAP_MS: Final = 170
_JAGUAR: Final = ({"animal": 0.7, "car": 0.15, "guitar": 0.15}, {"animal": 0.15, "car": 0.7, "guitar": 0.15})
_DISAPPOINTING: Final = "snake"


class Story:
    """Its users are quick, and report their dwell, so that a minute shows something."""

    def __init__(self, now_ms: int, app: str, seed: int = 1) -> None:
        self._turn_ms = now_ms + TURNS_AFTER_MS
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
        random, name = self._random, f"simulated-{time_ms:x}"

        def event(kind: str, **fields: object) -> JsonEvent:
            return {"type": kind, "app": self._app, "session": name, "time": time_ms, **fields}

        (topic,) = random.choices(TOPICS, [5 if topic.query == "jaguar" else 1 for topic in TOPICS])
        turned = time_ms >= self._turn_ms and not (time_ms - self._turn_ms) // _TURNS_BACK_MS % 2
        mix = _JAGUAR[turned] if topic.query == "jaguar" else topic.mix
        topic = replace(topic, mix={random.choices(list(mix), list(mix.values()))[0]: 1.0})
        for number in range(random.choice((1, 1, 2))):
            goal, shown, clicked = Audience().search(topic, random)
            yield event("impression", id=str(number), query=topic.query, results=[d.as_result() for d in shown])
            for document in (shown[position] for position in clicked):
                time_ms += random.randint(500, 1500)
                pleased = document.goal == goal and random.random() < (0.15 if goal == _DISAPPOINTING else 0.8)
                dwell_s = random.randint(35, 120) if pleased else random.randint(2, 20)
                yield event("click", impression=str(number), result=document.url, dwell_s=dwell_s)
            time_ms += random.randint(500, 1500)
        # Some stay open, to be looked at.
        time_ms += 2 * MINUTE * (random.random() < 0.25)
        yield event("end")
