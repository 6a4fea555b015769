"""What can still be seen of a session once it has closed."""

import asyncio

import msgspec
import pytest

from models.keys import name_key
from models.sessions import closed
from streams.state.commands import Forget
from tests.events import HOUR, at, click, clock_to, end, show
from tests.running import Embedded

BOUNCES = [show(0, query="private", user="ann"), *(click(n * 5, "a", dwell_s=1) for n in (1, 2, 3)), click(20, "c")]


def inspect(live, session="s"):
    return asyncio.run(live.insights.inspect("default", session))


def stored_sessions(live):
    return b"".join(live.pipeline.store.open_state("sessions/0"))


@pytest.mark.parametrize("closing", [[end(100), *clock_to(400)], clock_to(HOUR * 0.6)], ids=["ended", "timed out"])
def test_it_keeps_its_timeline_and_reasons_across_a_restart(tmp_path, closing):
    with Embedded(folder=tmp_path) as live:
        live.send(*BOUNCES, *closing)
    with Embedded(folder=tmp_path) as live:
        found = inspect(live, " s ")
    assert (found.is_closed, found.timeline[-1].type) == (True, "closed")
    assert [step.verdict for step in found.timeline if step.type == "click"] == ["unsatisfied"] * 3 + ["satisfied"]
    assert found.ranking.results[0].id == "b"
    assert next(one for one in found.ranking.results if one.id == "a").explain["repeated_unsat"].contribution < 0


def test_a_click_after_its_end_follows_the_rest_of_the_timeline(live):
    live.send(*BOUNCES, end(100), *clock_to(400), click(410, "b"))
    steps = [(step.type, step.verdict) for step in inspect(live).timeline]
    assert (len(steps), steps[-2:]) == (8, [("closed", None), ("click", "orphan")])


@pytest.mark.parametrize(("subject", "name"), [("user", "ann"), ("session", "s"), ("query", "private")])
def test_forgetting_erases_it(live, subject, name):
    live.send(*BOUNCES, end(100), *clock_to(400))
    assert b"private" in stored_sessions(live)
    command = Forget(subject, name_key("default", name), at(500), app="default")
    live.pipeline.store.add_command(msgspec.json.encode(command))
    live.send()
    assert (inspect(live).timeline, b"private" in stored_sessions(live)) == ([], False)


def test_a_long_session_keeps_only_its_latest_events(live):
    results = [f"{'x' * 200}{n}" for n in range(50)]
    live.send(*(show(n * 10, f"i{n}", results, f"q{n}") for n in range(40))).finish()
    found = inspect(live)
    assert (found.left_out + len(found.timeline) - 1, found.timeline[-2].query) == (40, "q39")
    assert 50_000 < len(stored_sessions(live)) < 110_000


def test_a_task_keeps_only_so_many_and_prefers_a_logs_last(live, monkeypatch):
    monkeypatch.setattr(closed, "_TASK_BYTES", 500)

    def kept():
        return [n for n in range(60) if inspect(live, f"s{n}").timeline and inspect(live, f"s{n}").is_closed]

    for n in range(60):
        live.send(show(n, session=f"s{n}"), click(n + 0.2, "a", session=f"s{n}"), *[end(n + 0.5, f"s{n}")] * (n < 40))
    live.send(*clock_to(400))
    at_first = kept()
    assert 3 < len(at_first) < 15
    live.finish()
    assert (kept()[-1], len(kept()) < 15, set(at_first) & set(kept())) == (59, True, set())
