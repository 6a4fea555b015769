import asyncio
import json
from collections import Counter
from random import Random

import pytest

from models.events import NEVER
from streams.formats.files import Log
from streams.offline.check import Watcher, check
from streams.offline.replay import replay
from streams.settings import PipelineSettings
from tests.events import at, click, convert, dwell, end, show, write_log
from tests.rewrites import ubi_event, ubi_query
from tests.running import Embedded, goalstream
from tests.streams.stages.test_join import interaction, ranking


def checked(folder, records):
    with Log([str(write_log(folder / "log", records))], NEVER) as log:
        return check(log, PipelineSettings(), lambda _: None)


def messy_log(random, size=400):
    """Records of every format, from so few names that they often meet, and with every fault that loses one."""
    pick = random.choice
    records = []
    seconds = 0
    for _ in range(size):
        seconds += pick([0, 0.2, 2, 2, 20, 20, 20, 200, 200, 200, 3000])
        name, session, result, query = (
            pick("ijk"),
            pick(["s", "s", "t", "null"]),
            pick("abz"),
            pick(["q", "q", "qu", ""]),
        )
        page = pick([{}, {}, {}, {"sort": "price"}, {"filters": {"a": 1}}, {"results": []}, {"time": "soon"}])
        who = pick([{}, {"session": session}, {"user": "u"}])
        record = pick(
            [
                show(seconds, name, "ab", query, session) | page,
                show(seconds, name, "ab", "q", session),
                click(seconds, result, name, session),
                click(seconds, result, name, session),
                pick(
                    [convert(seconds, result, session), dwell(seconds, result, 1, name, session), end(seconds, session)]
                ),
                ubi_query(at(seconds), name, pick(["ab", "", None]), query, **pick([{}, {"application": "shop"}])),
                ubi_event(
                    at(seconds), pick(["click", "impression", "purchase", "hover"]), result, pick([name, None]), session
                ),
                ranking(seconds, name.upper(), fields=[{"name": "query", "value": query}], **who),
                interaction(seconds, pick([name.upper(), None]), pick(["click", "purchase", "view"]), result, **who),
                {"type": "item", "id": result},
            ]
        )
        records += [record | pick([{}, {}, {}, {"app": "shop"}])] * pick([1, 1, 1, 2])
    return records


def assert_adds_up(steps):
    for step in steps:
        assert (step.passed + sum(loss.count for loss in step.losses), step.waiting) == (step.entered, 0), step
        assert all(loss.count > 0 and loss.advice for loss in step.losses)


@pytest.mark.parametrize("seed", range(12))
def test_nothing_falls_out_of_a_log_without_a_cause_and_an_example_line(tmp_path, seed):
    records = messy_log(Random(seed))
    found = checked(tmp_path, records)
    assert_adds_up(found.funnel)
    assert (found.funnel[0].entered, found.counts["faults"]) == (len(records), 0)
    losses = [loss for step in found.funnel for loss in step.losses]
    assert len(losses) > 12
    with Embedded() as live, Log([str(tmp_path / "log")], NEVER) as log:
        watcher = Watcher(log, live.pipeline)
        assert watcher.funnel(replay(log, live.pipeline).counts).steps == found.funnel
    assert [loss.cause for loss in losses if not (loss.example and 0 < loss.example.line <= len(records))] == []


@pytest.mark.parametrize("seed", range(8))
def test_the_funnels_of_live_apps_account_for_every_record_in_any_order(live, seed):
    random = Random(seed)
    records = messy_log(random)
    for first in range(0, len(records), 20):
        some = records[first : first + 20]
        live.send(*random.sample(some, len(some)))
    live.finish()
    funnels = [asyncio.run(live.insights.funnel(app, 8)) for app in ("default", "shop")]
    for funnel in funnels:
        assert_adds_up(funnel.steps)
    assert sum(funnel.steps[0].entered for funnel in funnels) == len(records)


def searches(on_list=(), on_click=()):
    pairs = ((show(n * 20, f"{n}", session=f"s{n}"), click(n * 20 + 1, "a", f"{n}", f"s{n}")) for n in range(1, 61))
    items = [{"type": "item", "id": name, "title": name} for name in "abc"]
    return [record for shown, clicked in pairs for record in (shown | dict(on_list), clicked | dict(on_click))] + items


@pytest.mark.parametrize(
    ("on_list", "on_click", "cause", "line"),
    [
        ({"query": ""}, {}, "unused_pages.no_query", 1),
        ({"filters": {"in_stock": True}}, {}, "unused_pages.filtered", 1),
        ({"sort": "price"}, {}, "unused_pages.sorted", 1),
        ({"user": "shared"}, {"user": "shared"}, "unused_pages.capped", 17),
        ({"user": "guest"}, {}, "notice.placeholder_user", 1),
        ({"results": [{"id": "a"}]}, {}, "notice.only_clicked", 1),
        ({}, {"session": "renewed"}, "orphan_clicks.another_session", 2),
        ({}, {"app": "shop"}, "orphan_clicks.another_app", 2),
        ({"id": "007"}, {"impression": 7}, "orphan_clicks.another_spelling", 2),
        ({}, {"impression": "never"}, "orphan_clicks.impression_unknown", 2),
        ({}, {"result": "z"}, "orphan_clicks.result_not_shown", 2),
    ],
)
def test_a_long_log_that_teaches_little_is_told_why_and_not_to_grow(tmp_path, on_list, on_click, cause, line):
    problem, *others = checked(tmp_path, searches(on_list, on_click)).problems
    assert (problem.cause, problem.example.line) == (cause, line)
    assert all("Mend the losses above" in other.advice for other in others)


def test_a_good_log_has_no_problem_and_a_short_one_is_told_to_grow(tmp_path):
    found = checked(tmp_path, searches())
    assert (found.problems, [step.passed for step in found.funnel]) == ([], [123, 123, 60, 60, 1])
    (problem,) = checked(tmp_path, searches()[-9:]).problems
    assert "longer log" in problem.advice


def test_replay_warns_of_what_check_finds(tmp_path):
    path = write_log(tmp_path / "log", searches(on_click={"session": "renewed"}))
    warning = f"60 orphan clicks whose list is in another session (such as {path} line 2)"
    done = goalstream("replay", path, "--json")
    assert (warning in done.stderr, json.loads(done.stdout)["orphan_clicks"]) == (True, 60)
    assert warning in goalstream("check", path).stdout


def test_a_live_funnel_says_what_is_still_open_and_keeps_nothing_of_a_user(live):
    live.send(show(0, session="private"), click(1, "a", session="private"), show(2) | {"time": "private"})
    funnel = asyncio.run(live.insights.funnel("default", 8))
    assert Counter(step.waiting for step in funnel.steps) == {0: 3, 1: 2}
    assert ([problem.cause for problem in funnel.problems], "private" in repr(funnel)) == (
        ["reason.invalid.time"],
        False,
    )


def test_the_share_of_results_with_text_is_of_the_whole_log(tmp_path):
    records = [show(n * 10, results=[{"id": n, "title": "t" * (n < 12_000)}], session=n) for n in range(16_000)]
    assert checked(tmp_path, records).results_with_text == pytest.approx(0.75, abs=0.02)
