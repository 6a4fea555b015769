import asyncio
from contextlib import suppress

import pytest

from models.events import Click
from streams.errors import UnreachableError
from streams.runtime import round_trips
from streams.stages import session_table, sessions
from streams.stages.route import RouteStage
from tests.events import HOUR, click, clock_to, show
from tests.streams.runtime.rig import Death

EVENTS = [show(0), *(click(n, name, dwell_s=1) for n, name in enumerate("abc", 1))]


def clicked(rig):
    return sorted(rig.output("rerank-signals")[-1]["urls"])


def routed(rig, *events):
    rig.publish(*events)
    rig.run(rig.start("route"))


def test_the_next_owner_sends_an_outbox_that_was_committed_but_not_delivered(rig):
    routed(rig, *EVENTS)
    runner = rig.start("sessions")
    asyncio.run(runner.process(rig.batch(runner)))
    assert asyncio.run(round_trips.commit(rig.store, [runner]))
    assert rig.output("rerank-signals") == []
    successor = rig.start("sessions")
    assert (clicked(rig), rig.batch(successor)) == (["a", "b", "c"], [])


def test_an_owner_that_has_been_replaced_commits_and_sends_nothing(rig):
    routed(rig, *EVENTS)
    zombie, successor = rig.start("sessions"), rig.start("sessions")
    assert rig.run(zombie).fenced_ms
    assert rig.output("rerank-signals") == []
    assert rig.run(successor).task.stage.counts["clicks"] == 3


def test_of_tasks_that_commit_together_only_the_one_that_has_been_replaced_sends_nothing(rig):
    routed(rig, *EVENTS)
    rig.publish(click(9, "a", session="other"))
    runners = zombie, route = rig.start("sessions"), rig.start("route")
    rig.start("sessions")
    for runner in runners:
        asyncio.run(runner.process(rig.batch(runner)))
    messages = asyncio.run(round_trips.commit(rig.store, runners))
    assert {message.topic for message in messages} == {"goalstream-to-join", "goalstream-to-sessions"}
    assert zombie.fenced_ms
    assert not route.fenced_ms


def test_what_a_route_task_sends_again_after_a_crash_counts_once(rig):
    rig.publish(*EVENTS)
    runner = rig.start("route")
    asyncio.run(runner.process(rig.batch(runner)))
    asyncio.run(rig.send(asyncio.run(round_trips.take_output(rig.store, [runner]))))
    rig.run(rig.start("route"))
    counts = rig.run(rig.start("sessions")).task.stage.counts
    assert (len(rig.topics["goalstream-to-sessions"]), counts["clicks"], counts["duplicates"]) == (2, 3, 0)


def test_a_large_output_is_committed_in_parts_and_a_death_between_them_repeats_nothing(rig, monkeypatch):
    monkeypatch.setattr(sessions, "_COMMIT_BYTES", 20_000)
    events = [e for n in range(100) for e in (show(n, session=f"s{n}"), click(n + 1, "a", session=f"s{n}"))]
    routed(rig, *events, *clock_to(HOUR))
    commit, outboxes = rig.store.commit, []

    def mortal(one):
        commit(one)
        outboxes.append(len(one.outbox))
        if one.outbox and len(outboxes) % 4 == 0:
            raise Death

    monkeypatch.setattr(rig.store, "commit", mortal)
    for _ in range(100):
        with suppress(Death):
            rig.run(rig.start("sessions"))
            break
    assert sorted(record["session"] for record in rig.output("feedback-sessions")) == sorted(
        f"s{n}" for n in range(100)
    )
    assert max(outboxes) < sum(outboxes) / 10


def test_a_record_that_breaks_the_commit_is_set_aside_with_its_cause_and_the_rest_count(rig, monkeypatch):
    pack = session_table.pack

    def unpackable(session):
        return 1 / 0 if any(type(e) is Click and e.result == "b" for e in session.events) else pack(session)

    monkeypatch.setattr(session_table, "pack", unpackable)
    routed(rig, *EVENTS)
    counts = rig.run(rig.start("sessions")).task.stage.counts
    (reject,) = rig.output("rejects")
    assert (reject["source"]["offset"], "ZeroDivisionError in unpackable" in reject["reason"]) == (2, True)
    assert (clicked(rig), counts["clicks"], counts["faults"]) == (["a", "c"], 2, 1)


@pytest.mark.parametrize("stage", ["route", "sessions"])
def test_a_record_that_kills_workers_is_set_aside_after_a_few_starts(rig, monkeypatch, stage):
    put, is_dead = rig.store.put, False
    victim, method = {"route": (RouteStage, "_take"), "sessions": (sessions.SessionsStage, "_take")}[stage]
    take = getattr(victim, method)

    def deadly(self, record, *more):
        nonlocal is_dead
        if is_dead := getattr(record.event, "result", "") == "b":
            raise Death
        take(self, record, *more)

    monkeypatch.setattr(victim, method, deadly)
    monkeypatch.setattr(rig.store, "put", lambda *writes: is_dead or put(*writes))
    rig.publish(*EVENTS)
    deaths = 0
    for name in ["route"] * 8 + ["sessions"] * 8:
        is_dead = False
        try:
            rig.run(rig.start(name))
        except Death:
            deaths += 1
    (reject,) = rig.output("rejects")
    assert (reject["source"]["offset"], "workers died" in reject["reason"], deaths) == (2, True, 4)
    assert clicked(rig) == ["a", "c"]


def test_an_outage_that_stops_many_owners_in_a_row_blames_no_record(rig, monkeypatch):
    routed(rig, *EVENTS)

    def unreachable(*_):
        raise UnreachableError("cannot reach Redis")

    for _ in range(8):
        runner = rig.start("sessions")
        with monkeypatch.context() as outage, pytest.raises(UnreachableError):  # noqa: PT012
            outage.setattr(rig.store, "commit", unreachable)
            rig.run(runner)
    rig.run(rig.start("sessions"))
    assert (clicked(rig), rig.output("rejects")) == (["a", "b", "c"], [])


def test_a_tombstone_removes_its_item(rig):
    rig.publish({"type": "item", "id": "a", "domain": "acme"}, {"type": "item", "id": "b", "domain": "best"})
    rig.append("events", None, key=b"a")
    rig.publish(*EVENTS)
    runner = rig.start("route")
    runner.task.stage.kind = "items"
    rig.run(runner)
    rig.run(rig.start("sessions"))
    assert (list(rig.output("rerank-signals")[-1]["domains"]), rig.output("rejects")) == (["best"], [])
