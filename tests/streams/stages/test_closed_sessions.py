"""What can still be seen of a session once it has closed."""

import asyncio

import msgspec
import pytest

from models.keys import name_key
from streams.state.commands import Forget, quick_hash
from tests.events import HOUR, at, click, clock_to, end, show
from tests.rewrites import ubi_event, ubi_query
from tests.running import Embedded

BOUNCES = [show(0, query="private", user="ann"), *(click(n * 5, "a", dwell_s=1) for n in (1, 2, 3)), click(20, "c")]


def inspect(live, session="s"):
    return asyncio.run(live.insights.inspect("default", session))


def stored_sessions(live):
    store = live.pipeline.store
    return b"".join([*store.open_state("sessions/0"), *(raw for _, raw in store.scan("sessions/0", "z:"))])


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
    assert (len(steps), steps[-2:]) == (8, [("closed", None), ("click", "satisfied")])


def forget(live, subject, name):
    command = Forget(subject, name_key("default", name), at(500), hint=quick_hash(name), app="default")
    live.pipeline.store.add_command(msgspec.json.encode(command))
    return live.send()


@pytest.mark.parametrize(("subject", "name"), [("user", "ann"), ("session", "s"), ("query", "private")])
def test_forgetting_erases_it_and_sending_it_again_brings_nothing_back(live, subject, name):
    live.send(*BOUNCES, show(1, session="bystander"), *clock_to(HOUR))
    assert (b"private" in stored_sessions(live), ("default", "s") in live.open_sessions) == (True, False)
    forget(live, subject, name)
    assert b"private" not in stored_sessions(live)
    assert bool(inspect(live).timeline) == (subject == "query")
    assert inspect(live, "bystander").timeline
    live.send(*clock_to(5 * HOUR)).send(*BOUNCES).finish()
    assert (b"private" in stored_sessions(live), live.counts["clicks"]) == (False, 4)


def test_forgetting_erases_a_closed_ubi_search_and_its_clients_other_queries(live):
    live.send(ubi_query(at(0), query="private"), ubi_event(at(1), "click", "a", user_id="ann"), *clock_to(3 * HOUR))
    live.send(*clock_to(4 * HOUR))
    assert b"private" in b"".join(raw for _, raw in live.pipeline.store.scan("join/0", "z:"))
    forget(live, "user", "ann")
    assert not list(live.pipeline.store.scan("join/0", "z:"))
    assert len(live.pipeline.join.stage.status.linked_sessions) == 2


def test_forgetting_reads_only_the_sessions_that_closed_with_the_one_it_is_after(live, monkeypatch):
    live.send(*(show(n * 60, session=f"s{n}", user=f"u{n}") for n in range(3000))).finish()
    read = []
    fetch = live.pipeline.store.fetch
    monkeypatch.setattr(live.pipeline.store, "fetch", lambda wanted: read.extend(wanted) or fetch(wanted))
    forget(live, "user", "u3")
    assert 0 < sum(address.key.startswith("z:") for address in read) <= 60
    assert (inspect(live, "s3").timeline, len(inspect(live, "s4").timeline)) == ([], 2)


def test_a_long_timeline_says_how_much_of_it_is_left_out(live):
    found = inspect(live.send(*(show(n * 10, f"i{n}", query=f"query {n}.") for n in range(300))).finish())
    assert (found.left_out, len(found.timeline), found.timeline[-2].query) == (101, 200, "query 299.")


def test_every_session_of_a_busy_site_keeps_its_timeline(live):
    live.send(*(show(n / 10, session=f"s{n}", results=[f"{n}-{k}" * 20 for k in range(20)]) for n in range(3000)))
    live.send(*clock_to(HOUR))
    assert all(len(inspect(live, f"s{n}").timeline) == 2 for n in range(0, 3000, 150))
