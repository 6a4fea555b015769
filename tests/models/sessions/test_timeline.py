from random import Random

import pytest

from models.events import Click, Dwell, End, Impression, identity
from models.sessions.rules import SessionRules
from models.sessions.timeline import Timeline

RULES = SessionRules(session_timeout_ms=40, impression_timeout_ms=10)


def some_events(random):
    def one():
        time_ms, shown, result = random.randrange(150), random.choice("ijk"), random.choice("abc")
        listed = Impression(time_ms, shown, "q", random.sample("abc", 2), [0, 0], ["", ""])
        others = [Dwell(time_ms, shown, result, 5), End(time_ms)]
        return random.choice([listed] * 4 + [Click(time_ms, shown, result)] * 8 + others)

    return list({identity(event): event for event in (one() for _ in range(14))}.values())


def laid_out(timeline):
    return [(v.events, v.impressions, v.orphans, v.closes_ms) for v in timeline.windows], timeline.waiting


@pytest.mark.parametrize("clicks_first", [False, True])
def test_a_timeline_does_not_depend_on_the_order_of_arrival(clicks_first):
    for seed in range(500):
        events, timeline = some_events(Random(seed)), Timeline(RULES)
        if clicks_first:
            events.sort(key=lambda event: (not isinstance(event, Click), event.time_ms))
        for event in events:
            assert timeline.find(event) is None
            timeline.add(event)
            if seed % 2:
                timeline.lay_out()
        if timeline.is_stale:
            timeline.lay_out()
        assert laid_out(timeline) == laid_out(Timeline(RULES, events)), seed
        assert timeline.has_strays or not timeline.strays()
        assert [timeline.find(event) for event in events] == events
        assert (timeline.length, timeline.size) == (len(events), Timeline(RULES, events).size)
