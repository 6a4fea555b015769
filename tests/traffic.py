"""Generated traffic with the flaws of real logs."""

from random import Random

from models.simulation.corpus import DEMO_QUERIES
from models.simulation.traffic import simulate
from tests.events import T0


def untidy_traffic(sessions, seed):
    """In time order, with repeats, orphans, skewed clicks, dwells, conversions, reused ids and a second app."""
    random, events = Random(seed), []
    for event in simulate(DEMO_QUERIES, sessions, T0, gap_ms=20_000, seed=seed, one_off_share=0.2):
        number = int(event["session"].rpartition("-")[2])
        event |= {"session": f"s{number % 110}", "app": "shop" if number % 7 == 0 else "default"}
        events.append(event)
        chance = random.random()
        later = event | {"time": event["time"] + random.choice([0, 1000, 40_000, 400_000, 2_000_000])}
        if chance < 0.05:
            events.append(dict(event))
        elif event["type"] != "click":
            continue
        elif chance < 0.1:
            event["time"] -= 15_000
        elif chance < 0.4:
            flaws = [{}, {"type": "dwell", "dwell_s": random.choice([5, 50])}, {"type": "conversion"}]
            events.append(later | random.choice([*flaws, {"result": "never shown"}, {"impression": "never sent"}]))
    return sorted(events, key=lambda event: event["time"])
