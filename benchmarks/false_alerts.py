"""Whether --false-alerts-a-day holds over few queries and over many, on traffic in which nothing changes."""

from itertools import accumulate
from random import Random

from models.drift.monitor import ImpressionRate
from models.events import NEVER, NO_TEXT, Impression
from models.goals.learner import GoalLearner
from models.goals.query import Arrival
from models.goals.settings import GoalSettings
from models.impressions import ClosedImpression, JudgedClick
from models.options import DAY
from models.simulation.traffic import Audience

# One day at this budget asks for the same evidence as a hundred days of as many pages in all at the default.
_BUDGET = 1.0


def measure(bench):
    pages = 10 * bench.searches
    return {f"{queries} queries": _alerts(bench.topics, queries, pages) for queries in (10, 1000, 100_000)}


def _alerts(topics, queries, pages):
    """A day of clicked pages, by Zipf's law."""
    random, pace, users = Random(queries), ImpressionRate(), Audience()
    learner = GoalLearner(GoalSettings(), NEVER, run_length=lambda: pace.per_day() / _BUDGET)
    weights = list(accumulate(1 / rank for rank in range(1, queries + 1)))
    for number, query in enumerate(random.choices(range(queries), cum_weights=weights, k=pages)):
        topic, time_ms, clicked = topics[query % len(topics)], number * DAY // pages, []
        while not clicked:
            clicked = users.search(topic, random)[2]
        urls = [document.url for document in topic.documents]
        shown = Impression(time_ms, "", str(query), urls, [NO_TEXT] * len(urls), [])
        pace.add(time_ms)
        learner.learn(
            ClosedImpression("", str(number), "", shown, [JudgedClick(n, time_ms, True) for n in clicked]),
            Arrival.at(time_ms),
            lambda _: {},
        )
    alerts = sum(len(model.monitor.take_changes()) for model in learner.models.values())
    return {"clicked_pages": pages, "allowed": _BUDGET, "false_alerts": alerts}
