"""Time in which an app had no traffic expires and fades nothing, and text lasts until learning has used it."""

from random import Random

import pytest

from models.spans import Spans
from streams.settings import PipelineSettings, Retention
from tests.events import DAY, HOUR, MIN, at, click, clock_to, other_traffic, show
from tests.running import Embedded
from tests.streams.stages.test_goals import CARS, CATS, EVERYTHING, searches
from tests.streams.stages.test_meanings import orphans


def after(silent_days, others=()):
    """What is known once a little traffic for cats has followed much for cars."""
    with Embedded() as live:
        live.send(*searches(0, [CARS, CARS, CARS, CATS] * 30), show(2000, results=EVERYTHING, query="jaguar"))
        live.send(*searches(2000, [CATS], query="rare")).finish()
        live.wait(silent_days * DAY).send(*others)
        start_s = silent_days * DAY + HOUR
        live.send(*searches(start_s, [CATS] * 20), *searches(start_s + 300, [CATS], query="rare"))
        live.send(click(2001, "car0")).finish()
        ranked = live.rerank(session="new", query="jaguar", results=EVERYTHING, explain=True)["results"]
        explained = [one["explain"] for one in sorted(ranked, key=lambda one: one["id"]) if "car" in one["id"]]
        rates = [one[name]["value"] for one in explained for name in ("query_click_rate", "app_sat_rate")]
        shares = [goal["share"] for goal in live.goals("jaguar")["goals"]]
        return [*shares, *rates, live.goals("rare")["sessions"], len(orphans(live))]


@pytest.mark.parametrize("others", [(), other_traffic(0, 400, app="another")], ids=["alone", "beside a busy app"])
def test_after_400_silent_days_all_is_as_after_two(others):
    assert after(400, others) == pytest.approx(after(2), abs=0.02)


def test_days_with_traffic_do_fade_what_was_learned():
    assert after(60, other_traffic(0, 60))[:2] != pytest.approx(after(60)[:2], abs=0.1)


def test_spans_do_not_depend_on_the_order_of_their_times():
    random = Random(1)
    times = [random.randrange(1000) for _ in range(60)]
    gaps = [later - earlier for earlier, later in zip(sorted(times), sorted(times)[1:], strict=False)]
    for _ in range(20):
        spans = Spans()
        for time in random.sample(times, len(times)):
            spans.add(time, time, 20)
        assert spans.elapsed_ms(0, 1000) == -spans.elapsed_ms(1000, 0) == sum(gap for gap in gaps if gap <= 20)
        assert spans.elapsed_ms(spans.start_of_last(100), 1000) == 100


def texts(live):
    return len(list(live.pipeline.store.scan("", "t:")))


def go_on(live, from_s, until_s):
    for time_s in range(from_s, until_s, 6 * HOUR):
        live.wall_ms = at(time_s)
        live.send(show(time_s, session=f"other{time_s}"), *clock_to(time_s))


@pytest.mark.parametrize(("learns", "is_kept"), [(True, False), (False, True)])
def test_text_lasts_while_its_session_is_kept_and_then_until_learning_is_past_it(learns, is_kept):
    with Embedded(PipelineSettings(retention=Retention(text_retention_ms=MIN * 1000)), learns=learns) as live:
        live.wall_ms = at(0)
        live.send(show(0, results=EVERYTHING, query="jaguar"))
        go_on(live, HOUR, 7 * DAY)
        assert texts(live) == len(EVERYTHING)
        go_on(live, 7 * DAY, 9 * DAY)
        assert texts(live) == len(EVERYTHING) * is_kept
