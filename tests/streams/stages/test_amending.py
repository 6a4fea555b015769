"""Seeded property: whichever single events come late, the result in the end is a punctual run's."""

from random import Random

import pytest

from models.ranking.settings import RankingSettings
from streams.settings import PipelineSettings
from streams.state.schema import EMBEDDED
from tests.events import DAY, HOUR, MIN, at, click, clock_to, convert, dwell, end, show
from tests.faults.harness import learned_pages
from tests.running import Embedded

COUNTS = ("impressions", "clicks", "dwells", "conversions", "orphan_clicks", "sessions", "joined")
SEEDS_A_TEST = 20


def visit(random, number, time_s):
    """One session with up to three searches, and with every kind of event and most kinds of flaw."""
    session = f"s{number % 12}" if random.random() < 0.2 else f"only{number}"
    who = {"session": session, "user": f"user of {session}"} if number % 3 else {"session": session}
    arm = ["goalstream", "holdout"][sum(session.encode()) % 2]
    events = []
    for step in range(random.choice([1, 1, 2, 3])):
        name = f"i{number}-{step}"
        events.append(show(time_s, name, "abcd", random.choice(["q", "qu", "other"]), arm=arm, **who))
        for result in random.sample("abcdz", random.choice([0, 1, 1, 2])):
            clicked_s = time_s + random.choice([-5, 2, 10, 45, 7 * MIN, 50 * MIN]) + random.random()
            events.append(click(clicked_s, result, random.choice([name] * 9 + ["lost"]), **who))
            later_s = clicked_s + random.choice([0.3, 20, 10 * MIN, 2 * HOUR])
            follows = [
                dwell(later_s, result, random.choice([3, 90]), name, session),
                convert(later_s, result, session) | who | {"value": 10, "impression": random.choice([name, None])},
                click(later_s, result, name, **who),
                events[-1],
            ]
            events += random.sample(follows, random.choice([0, 0, 1]))
        time_s += random.choice([1.5, 40, 8 * MIN, 40 * MIN])
    return events + [end(time_s, session)] * (random.random() < 0.2)


def outcome(arrivals):
    """`arrivals` are events, each with the time at which it is sent."""
    with Embedded(PipelineSettings(ranking=RankingSettings(holdout=0.5))) as live:
        arrivals = sorted(arrivals, key=lambda pair: pair[0])
        for first in range(0, len(arrivals), 6):
            some = arrivals[first : first + 6]
            live.send(*(sent for at_ms, event in some for sent in (*clock_to((at_ms - at(0)) / 1000), event)))
        live.send(*clock_to((arrivals[-1][0] - at(0)) / 1000 + HOUR))
        totals = live.pipeline.ranker.stage.ranker("default").experiment.totals()
        clicked = {(one["session"], one["impression"]) for one in live.outputs["feedback-sessions"]}
        assert sum(learned_pages(live.pipeline.store, EMBEDDED).values()) == len(clicked), "each is learned once"
        assert (live.counts["rejected"], live.counts["faults"]) == (0, 0)
        return {
            "feedback": live.outputs.feedback(),
            "counters": {name: tables for name, tables in live.outputs.counters().items() if any(tables)},
            "holdout": {arm: [round(total, 9) for total in sums] for arm, sums in totals.items() if any(sums)},
            "versions": [(one["id"], one["version"]) for one in live.outputs["feedback-sessions"]],
            **{name: live.counts[name] for name in COUNTS},
        }


@pytest.mark.parametrize("first_seed", range(0, 200, SEEDS_A_TEST))
@pytest.mark.parametrize("gap_s", [5, 3 * HOUR], ids=["dense", "sparse"])
@pytest.mark.slow
def test_any_delay_of_single_events_gives_the_punctual_result(first_seed, gap_s):
    disturbed = 0
    for seed in range(first_seed, first_seed + SEEDS_A_TEST):
        random = Random(seed)
        events = [event for number in range(16) for event in visit(random, number, number * gap_s)]
        share = random.choice([0.1, 0.5, 1])
        longest_ms = 1000 * random.choice([3 * MIN, 2 * HOUR, 6 * DAY])
        delays_ms = [round(random.uniform(0, longest_ms)) * (random.random() < share) for _ in events]
        punctual = outcome([(event["time"], event) for event in events])
        delayed = outcome([(event["time"] + ms, event) for event, ms in zip(events, delays_ms, strict=True)])
        disturbed += delayed.pop("versions") != punctual.pop("versions")
        for name, expected in punctual.items():
            assert delayed[name] == expected, f"{name}, with seed {seed}"
    assert disturbed > SEEDS_A_TEST // 3, "the delays are long enough to matter"
