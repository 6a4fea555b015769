import json
from random import Random

import pytest

from models.events import NEVER
from streams.errors import GoalstreamError
from streams.formats.files import Log
from streams.offline.replay import replay
from streams.settings import FormatSettings, PipelineSettings
from streams.stages.texts import TextReader
from tests.events import at, click, show, write_log
from tests.rewrites import FORMATS, native_log, ubi_event, ubi_query
from tests.running import Embedded
from tests.streams.stages.test_meanings import feedback, orphans

SHEET = """session,time,query,rank,url,title,snippet,clicked,dwell_s
7,2026-01-13T10:00:00Z,café,1,https://a.example/,"One, two",,0,
7,2026-01-13T10:00:00Z,café,2,https://b.example/,Three,,1,4.5
8,2026-01-13T10:05:00Z,café,1,https://a.example/,"One, two",,1,45
"""


def replayed(*paths, folder=None, keep_open=False, **formats):
    settings = PipelineSettings(formats=FormatSettings(**formats))
    with Embedded(settings, folder) as live, Log(list(map(str, paths)), NEVER, settings.formats) as log:
        live.run = replay(log, live.pipeline, keep_open=keep_open, on_records=live.outputs.add).counts
        return live


def sessions(live):
    return sorted((r["session"], r["query"], json.dumps(r["results"])) for r in live.outputs["feedback-sessions"])


def sheet(folder, text, encoding="utf-8", **formats):
    (folder / "sheet").write_bytes(text.encode(encoding))
    return replayed(folder / "sheet", **formats)


@pytest.mark.parametrize("name", ["ubi", "metarank", "csv"])
@pytest.mark.slow
def test_one_log_gives_the_same_sessions_and_labelled_goals_in_every_format(tmp_path, name):
    def goals(live):
        last = {update["query"]: update["goals"] for update in live.outputs["goal-updates"]}
        return {query: [(goal["label"], sorted(goal["results"])) for goal in goals] for query, goals in last.items()}

    ours, theirs = (replayed(*FORMATS[kind](tmp_path, native_log(300))) for kind in ("native", name))
    assert sessions(theirs) == sessions(ours) != []
    assert goals(theirs) == goals(ours) != {}
    assert (theirs.run["impressions"], theirs.run["rejected"]) == (ours.run["impressions"], 0)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.slow
def test_twice_overlapping_or_continued_counts_nothing_twice(tmp_path, name):
    events, folders = native_log(150), [tmp_path / part for part in ("whole", "yesterday", "today")]
    cut = next(event["time"] for event in events if event["session"] == "s1-100")
    starts = {event["id"]: event["time"] for event in events if "id" in event}
    for folder in folders:
        folder.mkdir()
    whole = FORMATS[name](folders[0], events)
    yesterday = FORMATS[name](folders[1], [e for e in events if starts[e.get("id") or e["impression"]] < cut])
    today = FORMATS[name](folders[2], [e for e in events if starts[e.get("id") or e["impression"]] > cut - 600_000])
    expected = sessions(replayed(*whole))
    assert sessions(replayed(*whole, *whole)) == expected
    runs = [replayed(*files, folder=tmp_path, keep_open=files is yesterday) for files in (yesterday, today, whole)]
    assert sorted(sessions(runs[0]) + sessions(runs[1])) == expected
    assert (runs[2].run["impressions"], runs[2].run["clicks"], sessions(runs[2])) == (0, 0, [])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        pytest.param(SHEET.replace("\n", "\r\n"), "utf-8-sig", id="Excel"),
        pytest.param(SHEET.replace("\n", "\r"), "utf-8", id="CR"),
        pytest.param(SHEET.replace(", ", "~").replace(",", "\t").replace("~", ", "), "utf-16", id="Unicode text"),
        pytest.param(
            SHEET.replace(", ", "~").replace(",", ";").replace("~", ", ").replace("4.5", "4,5"),
            "utf-8",
            id="semicolons",
        ),
        pytest.param("Clicks, January\n\n" + SHEET + ",,,,,,,,\n\n", "utf-8", id="title"),
        pytest.param(SHEET.replace(",45", ",4.5E+01 s"), "utf-8", id="exponent and unit"),
        pytest.param(
            SHEET.replace("session,time", "Session, Time").replace("dwell_s", "Dwell S"), "utf-8", id="headers"
        ),
        pytest.param(SHEET.replace(",,1,", ",,TRUE,").replace(",,0,", ",,no,"), "utf-8", id="yes and no"),
        *(
            pytest.param(SHEET.replace("2026-01-13T", day).replace(":00Z", rest), "utf-8", id=day)
            for day, rest in [
                ("13.01.2026 ", ""),
                ("1/13/2026 ", ":00 AM"),
                ("13/01/26 ", ":00"),
                ("2026/01/13 ", " UTC"),
                ("13 Jan 2026 ", ""),
            ]
        ),
    ],
)
def test_a_sheet_as_people_save_it_gives_the_clean_ones_result(tmp_path, text, encoding):
    clean, saved = sheet(tmp_path, SHEET), sheet(tmp_path, text, encoding)
    assert [marks for _, marks in feedback(clean)] == ["-u", "S"]
    assert saved.outputs.feedback() == clean.outputs.feedback()


def test_a_date_that_could_be_either_way_round_is_not_guessed(tmp_path):
    doubtful = SHEET.replace("2026-01-13T", "01/02/2026 ").replace("Z", "")
    with pytest.raises(GoalstreamError, match="--date-order"):
        sheet(tmp_path, doubtful)
    assert (
        sheet(tmp_path, doubtful, date_order="dmy").outputs.feedback()
        == sheet(tmp_path, SHEET.replace("01-13", "02-01")).outputs.feedback()
    )


@pytest.mark.parametrize(
    ("cell", "bad", "named"),
    [
        (",1,45", ",maybe,45", "`clicked`"),
        ('https://a.example/,"One, two",,1', "#REF!,One,,1", "`url`"),
        ("2026-01-13T10:05:00Z", "1.76823E+12", "`time`"),
        ("2026-01-13T10:05:00Z", "10:05", "`time`"),
        (",45", ",45,more", "cells"),
    ],
)
def test_a_bad_row_is_rejected_by_line_and_the_rest_go_on(tmp_path, cell, bad, named):
    live = sheet(tmp_path, SHEET.replace(cell, bad))
    (reject,) = live.outputs["rejects"]
    assert (named in reject["reason"], reject["source"]["line"], len(feedback(live))) == (True, 4, 1)


def test_one_mapping_serves_sheets_json_rows_json_events_and_catalogues(tmp_path):
    mapping = ("session=visit,time=meta.ts", "query=q", "id=sku", "title=name")
    common = {"visit": "s", "meta": {"ts": at(0)}, "q": "q"}
    (tmp_path / "items").write_text("SKU;Name\n007;First\n")
    (tmp_path / "sheet").write_text(f"visit,meta.ts,q,sku,clicked\ns,{at(0)},q,006,0\ns,{at(0)},q,007,1\n")
    rows = write_log(
        tmp_path / "rows", [common | {"sku": "006", "clicked": False}, common | {"sku": "007", "clicked": True}]
    )
    events = [
        common | {"search": 1, "hits": ["006", {"sku": "007"}]},
        *(common | {"search": 1, "sku": "007", "kind": k} for k in ("click", "hover")),
    ]
    for path in (tmp_path / "sheet", rows, write_log(tmp_path / "events", events)):
        more = ("results=hits,result=sku,impression=search,type=kind",) * (path.name == "events")
        items = tmp_path / "items", write_log(tmp_path / "more", [{"sku": 6, "name": "Other"}])
        live = replayed(*items, path, map=mapping + more)
        assert [[r["id"] for r in one["results"]] for one in live.outputs["feedback-sessions"]] == [["006", "007"]]
        assert (live.run["items"], live.run["rejected"]) == (2, 0)


def test_a_list_is_not_made_up_from_its_clicks(live):
    live.send(ubi_query(at(0), hits=None), ubi_event(at(1), "click", "b", ordinal=7)).finish()
    assert (feedback(live), orphans(live)) == ([], {"result_not_shown": 1})


@pytest.mark.parametrize("first", [20, 21])
def test_a_ubi_list_that_is_rebuilt_starts_where_its_ordinals_do(live, first):
    seen = [ubi_event(at(1), "impression", name, ordinal=n) for n, name in enumerate("abcd", first)]
    live.send(ubi_query(at(0), hits=None), *seen, ubi_event(at(2), "click", "b")).finish()
    assert [(one["offset"], len(one["results"])) for one in live.outputs["feedback-sessions"]] == [(20, 2)]


def test_a_whole_reply_from_opensearch(tmp_path):
    hits = [{"_source": record} for record in (ubi_query(at(0)), ubi_event(at(1), "click", "b"))]
    assert feedback(sheet(tmp_path, json.dumps({"took": 3, "hits": {"hits": hits}}))) == [("q1", "-S")]


@pytest.mark.parametrize("seed", range(6))
def test_a_ubi_search_comes_out_the_same_in_any_order(live, seed):
    records = [
        ubi_query(at(0), hits=None),
        *(ubi_event(at(1), "impression", name, ordinal=n) for n, name in enumerate("abc")),
        ubi_event(at(5), "click", "b", ordinal=0),
        ubi_query(at(60), "q2", hits=[]),
        ubi_query(at(60.1), "q2", hits="xyz"),
        ubi_query(at(60.2), "q2", hits=[]),
        ubi_query(at(90), "q2", hits="uvw", query="another"),
        ubi_event(at(95), "click", "z", "q2"),
        ubi_event(at(96), "purchase", "z", None),
        ubi_event(at(97), "global_click", "u", "q2"),
    ]
    for record in Random(seed).sample(records, len(records)):
        live.send(record)
    assert sorted(feedback(live.finish())) == [("q1", "-S"), ("q2", "--S")]
    assert list(live.outputs.counters()) == [("default", "s")]
    assert sum(live.counts[name] for name in ("impressions", "clicks", "conversions", "merged", "skipped")) == len(
        records
    )
    assert (live.counts["impressions"], orphans(live)) == (3, {})


def test_text_in_a_ubi_event_never_replaces_the_catalogues(live):
    seen = [ubi_event(at(0), "impression", name, application="shop") for name in "ab"]
    for event in seen:
        event["event_attributes"]["object"]["description"] = "from the event"
    live.send({"type": "item", "id": "a", "title": "from the catalogue", "app": "shop"}).send(*seen)
    texts = TextReader(live.pipeline.store).items("shop", ["a", "b"])
    assert [text.title for text in texts.values()] == ["from the catalogue", "from the event"]


def test_tracking_parameters_make_no_new_url_and_outputs_give_ids_as_sent(live):
    one, other, page = (
        "https://a.example/p?id=1&utm_source=x#top",
        "https://a.example/p?gclid=9&id=1#top",
        "https://a.example/p?id=2#top",
    )
    live.send(show(0, results=[{"url": one}, {"url": page}]), show(9, "i2", [{"url": other}]))
    live.send(click(1, other, dwell_s=1), click(10, one, "i2", dwell_s=1), click(11, other, "i2", dwell_s=1))
    reply = live.rerank(session="s", query="q", results=[{"url": other}, {"url": page}])
    assert [result["id"] for result in reply["results"]] == [page, other]
    assert live.finish().urls() == {one: (0, 3)}
    assert [record["results"][0]["id"] for record in live.outputs["feedback-sessions"]] == [one, other]


def test_keystrokes_need_not_be_plain_edits(live):
    queries = ["t", "と", "とう", "東京", "東京 runing shoes", "東京 running shoes"]
    live.send(*(show(n / 2, f"t{n}", query=query) for n, query in enumerate(queries))).finish()
    assert live.counts["typing_impressions"] == 5


def test_two_users_under_one_session_id_do_not_end_each_others_dwell(live):
    live.send(show(0, user="ann"), click(5, "a", user="ann"), show(8, "i2", query="x", user="bob"))
    live.send(click(9, "a", "i2", user="bob"), show(50, "i3", query="y", user="ann"), show(12, "i4", user="bob"))
    assert (sorted(feedback(live.finish())), live.counts["notice.shared_session"]) == ([("i1", "S"), ("i2", "u")], 1)


def test_typing_and_turning_the_page_are_not_failed_searches(live):
    arm = {"arm": "goalstream"}
    live.send(*(show(n / 2, f"t{n}", query="jaguar"[:n], **arm) for n in range(1, 7)))
    assert "shown_before" not in str(live.rerank(session="s", query="x", results=[{"id": "z"}], explain=True))
    seen = live.rerank(session="s", query="jaguar", results=[{"id": "a"}], explain=True)["results"][0]["explain"]
    assert seen["shown_before"]["value"] == pytest.approx(0.693, abs=1e-3)
    live.send(show(20, "page2", "def", "jaguar", offset=3, **arm), click(25, "d", "page2")).finish()
    (outcome,) = live.pipeline.ranker.stage.ranker("default").experiment.totals().values()
    assert (live.counts["typing_impressions"], outcome.pages, outcome.reciprocal_rank) == (5, 1, 0.25)


ODD = [
    None,
    "",
    " ",
    0,
    -1,
    1e308,
    2**70,
    True,
    [],
    {},
    [{}],
    [[1]],
    [None],
    "\0",
    "²",
    "x" * 3000,
    "1e999",
    {"index": []},
]


def spoilt(value, random):
    if not (isinstance(value, dict | list) and value) or random.random() < 0.3:
        return random.choice(ODD)
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy = value.copy()
    copy[key] = spoilt(value[key], random)
    return copy


@pytest.mark.parametrize("name", ["ubi", "metarank"])
def test_no_record_crashes_a_reader(live, tmp_path, name):
    random = Random(3)
    records = [
        json.loads(line) for path in FORMATS[name](tmp_path, native_log(8)) for line in path.read_bytes().splitlines()
    ]
    live.send(*(spoilt(random.choice(records), random) for _ in range(4000))).finish()
    assert (live.counts["faults"], live.counts["rejected"] > 500, live.counts["clicks"] > 5) == (0, True, True)


@pytest.mark.parametrize("name", FORMATS)
def test_no_file_crashes_a_reader(tmp_path, name):
    random, outcomes = Random(4), set()
    content = FORMATS[name](tmp_path, native_log(2))[-1 if name != "ubi" else 1].read_bytes()
    for number in range(60):
        damaged = bytearray(content)
        for _ in range(random.choice([1, 5, 40])):
            place = random.randrange(random.choice([60, len(damaged)]))
            damaged[place : place + random.randrange(4)] = random.choice(
                [b"", b'"', b",", b"\n", b"\0", b"\xff", b"[", b"{", b"9" * 30, b"/"]
            )
        (tmp_path / "damaged").write_bytes(damaged)
        try:
            outcomes.add(replayed(tmp_path / "damaged", map=("query=type",) * (number % 2)).run["faults"])
        except GoalstreamError:
            outcomes.add("refused")
    assert outcomes - {"refused"} == {0}
