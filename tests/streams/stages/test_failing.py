"""Where search loses people."""

import asyncio
import json
from random import Random

import msgspec
import pytest

from streams.serving.reports import failing_as_csv
from tests.events import DAY, click, show
from tests.running import Embedded, goalstream

SHELF = [{"id": f"p{n}", "title": f"Thing {n}"} for n in range(5)]


def search(time_s, query, results=SHELF, dwell_s=None, **who):
    who = {"session": f"{query}{time_s}"} | who
    clicks = [] if dwell_s is None else [click(time_s + 1, "p0", dwell_s=dwell_s, **who)]
    return [show(time_s, results=results, query=query, **who), *clicks]


def days(first, count, is_mended=False):
    events = []
    for n in range(first * 48, (first + count) * 48):
        time_s = n * DAY // 48
        events += search(time_s, "kettle", dwell_s=60) + search(time_s, "toaster", dwell_s=60)
        events += search(time_s, "=airfryer", dwell_s=60) if is_mended else search(time_s, "=airfryer", [])
        events += search(time_s, "gift card") * (n % 3 > 0) + search(time_s, "lamp", dwell_s=2) * (n % 3 == 0)
        events += search(time_s, "order 4711", [], user="anna")
    return sorted(events, key=lambda event: event["time"])


def failing(live):
    return asyncio.run(live.insights.failing("default")).queries


def test_failing_queries_are_listed_worst_first_with_their_evidence_until_they_are_mended(tmp_path):
    with Embedded(folder=tmp_path) as live:
        rows = failing(live.send(*days(0, 3)).finish())
        assert [(row.query, row.kind) for row in rows] == [
            ("=airfryer", "no_results"),
            ("gift card", "no_clicks"),
            ("lamp", "unsatisfied"),
        ]
        assert failing_as_csv(rows).splitlines()[1].startswith("'=airfryer,no_results,")
        detail = asyncio.run(live.insights.query("default", "gift card"))
        assert [(day.searches, day.clicked) for day in detail.days[1:]] == [(32, 0), (32, 0)]
        assert [one.title for one in detail.shown] == [one["title"] for one in SHELF]
        assert not any(b"order 4711" in raw for _, raw in live.pipeline.store.scan("queries/0", ""))
    assert json.loads(goalstream("failing", "--json", "--data", tmp_path).stdout)["queries"] == msgspec.to_builtins(
        rows
    )
    goalstream("forget", "--query", "lamp", "--data", tmp_path)
    with Embedded(folder=tmp_path) as live:
        assert "lamp" not in [row.query for row in failing(live)]
        assert [row.query for row in failing(live.send(*days(3, 3, is_mended=True)).finish())] == ["gift card"]


@pytest.mark.slow
def test_nothing_is_listed_for_chance_alone(live):
    random = Random(1)
    events = [
        event
        for n in range(6000)
        for event in search(n * 10, f"q{random.randrange(400)}", dwell_s=random.choices([None, 2, 60], [5, 2, 3])[0])
    ]
    assert failing(live.send(*events).finish()) == []
