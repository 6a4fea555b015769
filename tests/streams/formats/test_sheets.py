"""Sheets and Parquet files, as tools really export them."""

import datetime
import decimal
import json

import pyarrow
import pyarrow.parquet
import pytest

from models.events import NEVER
from streams.errors import GoalstreamError
from streams.formats.files import Log
from streams.settings import FormatSettings
from tests.events import T0, click, show
from tests.rewrites import ubi_event, ubi_query
from tests.streams.formats.test_other_formats import replayed
from tests.streams.stages.test_meanings import feedback


class Read:
    """The events that a sheet becomes. Its header is given with spaces between the names."""

    def __init__(self, folder, header, rows, separator=",", **formats):
        lines = [separator.join(map(str, row)) + "\n" for row in [header.split(), *rows]]
        (folder / "sheet").write_text("".join(lines), encoding="utf-8")
        with Log([str(folder / "sheet")], NEVER, FormatSettings(**formats)) as log:
            self.events = [json.loads(raw) for batch in log.batches(100) for _, raw in batch]
            self.notices = {name.removeprefix("notice."): one for name, one in log.notices.first.items()}
        self.lists = [[result["id"] for result in event["results"]] for event in self.of("impression")]
        self.reasons = [event["goalstream_unreadable"] for event in self.of(None)]

    def of(self, kind):
        return [event for event in self.events if event.get("type") == kind]

    def fields(self):
        return [result.get("fields") for event in self.of("impression") for result in event["results"]]


@pytest.mark.parametrize(
    ("cell", "seconds"),
    [
        *(('"1,250"', 1250), ('"1,250.5"', 1250.5), ('"1.250,5"', 1250.5), ("1\u202f250", 1250), ("1.250", 1.25)),
        *(("1.999e+01", 19.99), ("４５", 45)),
        *(("1500 ms", 1.5), ("2 min", 120), ("0:01:05", 65), ("0 days 00:00:45", 45), ("#N/A", None), ("NULL", None)),
    ],
)
def test_a_dwell_as_people_write_it(tmp_path, cell, seconds):
    read = Read(tmp_path, "session time query id clicked dwell_s", [["s", T0, "q", "a", 1, cell]])
    assert ([event["dwell_s"] for event in read.of("click")], read.notices) == ([seconds], {})


def test_a_doubtful_number_goes_by_the_others_in_its_column_and_is_never_guessed(tmp_path):
    def dwells(*cells):
        rows = [[n, T0 + n, "q", "a", 1, cell] for n, cell in enumerate(cells)]
        read = Read(tmp_path, "session time query id clicked dwell_s", rows, ";")
        return [event["dwell_s"] for event in read.of("click")]

    assert (dwells("1,250", "1.250", "4,5"), dwells("1,250", "4.5")) == ([1.25, 1250, 4.5], [1250, 4.5])
    assert dwells("1,250") == [None]


@pytest.mark.parametrize("column", ["time", "rank", "click_time", "dwell_s", "purchased", "score"])
@pytest.mark.parametrize("bad_row", [0, 1])
def test_one_bad_cell_does_not_cost_its_rows_click(tmp_path, column, bad_row):
    header = "session time query rank id clicked click_time dwell_s purchased score"
    rows = [["s", T0, "q", n + 1, name, int(n == bad_row), "", "", "", ""] for n, name in enumerate("abc")]
    rows[bad_row][header.split().index(column)] = "soon"
    read = Read(tmp_path, header, rows)
    assert (read.lists, [event["result"] for event in read.of("click")]) == ([["a", "b", "c"]], ["ab"[bad_row]])
    assert (read.notices["bad_cell"].source.line, column in read.notices["bad_cell"].detail) == (bad_row + 2, True)


def test_columns_under_their_usual_names(tmp_path):
    rows = [["s", T0, "q", place, name, name == "c", 1500] for place, name in [(3, "c"), (1, "a"), (2, "b")]]
    read = Read(tmp_path, "sessionId Timestamp search_term position product_id is_clicked dwell_ms", rows)
    assert (read.lists, read.of("click")[0]["dwell_s"]) == ([["a", "b", "c"]], 1.5)


def test_a_column_that_may_be_the_rank_or_a_dwell_is_not_passed_over_in_silence(tmp_path):
    rows = [["s", T0, "q", n, name, n, n] for n, name in enumerate("ab")]
    read = Read(tmp_path, "session time query serp_place id clicked dwell_time", rows)
    details = {name: notice.detail for name, notice in read.notices.items()}
    assert details == {"unread_columns": "serp_place, dwell_time"}


def test_ids_that_a_spreadsheet_has_changed_are_mended_or_refused(tmp_path):
    ids = ['"=""007"""', "'008", "9.0", "4.006381333931E+12", "4.00638E+12", "4.00638E+12", "#N/A", "last"]
    read = Read(tmp_path, "session time query id clicked", [["7.0", T0, "q", name, 0] for name in ids])
    (listed,) = read.lists
    assert (listed[:4], listed[7], read.of("impression")[0]["session"]) == (
        ["007", "008", "9", "4006381333931"],
        "last",
        "7",
    )
    assert ["rounded" in reason for reason in read.reasons] == [True, True, False]
    rows = [["s", T0, "q", rank, "1234567890123450000", 0] for rank in (1, 2)]
    assert "15 digits" in Read(tmp_path, "session time query rank id clicked", rows).reasons[0]


def test_rows_with_times_of_their_own_are_one_list(tmp_path):
    rows = [["s", "i", T0 + 4000 * n, "q", n, name, 0] for n, name in enumerate("abc", 1)]
    read = Read(
        tmp_path, "session impression time query rank id clicked", [*rows, ["s", "i", T0 + 50_000, "q", 2, "b", 1]]
    )
    assert (read.lists, read.of("click")[0]["time"]) == ([["a", "b", "c"]], T0 + 50_000)
    rows = [["s", T0 + start + 7 * n, "q", n, name, 0] for start in (0, 9000) for n, name in enumerate("ab", 1)]
    assert Read(tmp_path, "session time query rank id clicked", rows).lists == [["a", "b"]] * 2


def test_merged_cells(tmp_path):
    rows = [["s", T0, "q", "a", 0], ["", "", "", "b", 1], ["t", T0 + 1, "q", "c", 0], ["", "", "", "d", 0]]
    assert Read(tmp_path, "session time query id clicked", rows).lists == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize(("ranks", "pages"), [((1, 2, 3, 4), "    "), ((0, 1, 2, 3), "    "), ((1, 2, 1, 2), "1122")])
def test_a_later_page_has_its_offset(tmp_path, ranks, pages):
    rows = [["s", T0 + n // 2 * 9000, "q", rank, pages[n], n, 0] for n, rank in enumerate(ranks)]
    read = Read(tmp_path, "session time query rank page id clicked", rows)
    assert [event["offset"] for event in read.of("impression")] == [0, 2]


@pytest.mark.parametrize("separator", ["\t", ","])
def test_stray_quotation_marks_are_text_and_swallow_no_rows(tmp_path, separator):
    queries = ['"jaguar xf', "plain", 'tv 27"', '"red" shoes', '"two\nlines"', '"say \\"hi\\""', '"last']
    read = Read(
        tmp_path, "session time query id clicked", [[n, T0 + n, q, "a", 1] for n, q in enumerate(queries)], separator
    )
    assert [event["query"] for event in read.of("impression")] == [*queries[:4], "two\nlines", 'say "hi"', '"last']


def test_only_the_columns_that_are_named_become_fields(tmp_path):
    rows = [
        [
            n * 2 + k,
            n,
            T0 + n,
            "q",
            k,
            k,
            f"10.0.0.{n}",
            "$1.50" if k else "",
            40 * k,
            f"0{k}",
            "\"['x', 'y']\"" * k or "z",
        ]
        for n in range(30)
        for k in (0, 1)
    ]
    rows[0][7] = "2 €"
    read = Read(
        tmp_path,
        "row_id session time query id clicked ip price seconds_on_page code tags",
        rows,
        fields="Price,code,tags",
    )
    assert read.fields()[:2] == [
        {"price": 2, "code": "00", "tags": "z"},
        {"price": 1.5, "code": "01", "tags": ["x", "y"]},
    ]
    assert read.notices["unread_columns"].detail == "row_id, ip, seconds_on_page"


def test_purchases_and_a_catalogues_updates(tmp_path):
    read = Read(tmp_path, "session time query id clicked purchased revenue", [["s", T0, "q", "a", 0, 1, 17.5]])
    assert [(event["action"], event["value"]) for event in read.of("conversion")] == [("purchase", 17.5)]
    items = Read(tmp_path, "id price deleted", [["a", 4, ""], ["b", "", "TRUE"]]).of("item")
    assert [(item["fields"], item.get("deleted", False), "title" in item) for item in items] == [
        ({"price": 4}, False, False),
        ({}, True, False),
    ]


def test_a_sheet_with_a_row_for_each_event(tmp_path):
    (tmp_path / "queries").write_text(
        f'query_id,timestamp,user_query,query_response_hit_ids\nq1,{T0},q,"[""a"",""b""]"\n'
    )
    (tmp_path / "events").write_text(
        f"action_name,query_id,timestamp,event_attributes.object.object_id\nclick,q1,{T0},b\n"
    )
    assert feedback(replayed(tmp_path / "queries", tmp_path / "events")) == [("q1", "-S")]


def parquet(path, records, **types):
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: pyarrow.array([record.get(name) for record in records], types.get(name)) for name in names}
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    return path


def test_parquet_rows(tmp_path):
    at = datetime.datetime.fromtimestamp(T0 / 1000, datetime.UTC)
    common = {"session": 7.0, "impression": b"i1", "time": at, "query": "q", "price": decimal.Decimal("1.50")}
    rows = [
        common | {"id": 1, "clicked": None, "dwell_s": float("nan")},
        common | {"id": 2, "clicked": True, "dwell_s": 2},
    ]
    live = replayed(parquet(tmp_path / "rows", rows, time=pyarrow.timestamp("ns")))
    assert (feedback(live), live.outputs["feedback-sessions"][0]["session"]) == ([("i1", "-u")], "7")


@pytest.mark.parametrize(
    "events", [[show(0, "q1"), click(1, "b", "q1")], [ubi_query(T0), ubi_event(T0 + 1, "click", "b")]]
)
def test_parquet_events(tmp_path, events):
    assert feedback(replayed(parquet(tmp_path / "events", events))) == [("q1", "-S")]


def test_a_rank_outranks_a_rows_place(tmp_path):
    rows = [["s", T0, "q", rank, f"r{rank}", int(rank == 24)] for rank in (24, 21, 22)]
    read = Read(tmp_path, "session time query rank id clicked", rows)
    assert (read.of("impression")[0]["offset"], read.lists) == (20, [["r21", "r22", "(no id at rank 23)", "r24"]])


def test_a_row_above_the_header_is_read_and_a_title_is_not(tmp_path):
    (tmp_path / "log").write_text(f"Clicks,,,,\ns,{T0},q,a,1\nsession,time,query,id,clicked\nt,{T0},q,a,1\n")
    assert (len(feedback(live := replayed(tmp_path / "log"))), live.run["rejected"]) == (2, 0)


@pytest.mark.parametrize("header", ["product_id title url keywords", "id title link clicks"])
def test_a_catalogue_keeps_its_ids_and_all_its_other_columns(tmp_path, header):
    (item,) = Read(tmp_path, header, [["7", "Boot", "https://shop.example/7", "x"]]).of("item")
    assert (item["id"], item["url"], item["fields"]) == ("7", "https://shop.example/7", {header.split()[-1]: "x"})


@pytest.mark.parametrize(
    ("formats", "complaint"),
    [
        ({"map": ("sesion=session",)}, "sesion is not one of our names; did you mean session"),
        ({"map": ("dwell_s=dwel",)}, "no record has the name in --map dwell_s=dwel"),
        ({"fields": "prise"}, "no record has the name in --fields prise"),
    ],
)
def test_a_name_that_would_do_nothing_is_an_error(tmp_path, formats, complaint):
    with pytest.raises(GoalstreamError, match=complaint):
        Read(tmp_path, "session time query id clicked dwell price", [["s", T0, "q", "a", 1, 4, 5]], **formats)


def test_a_folder_from_spark_is_one_table(tmp_path):
    (folder := tmp_path / "searches" / "app=shop").mkdir(parents=True)
    (folder.parent / "_SUCCESS").touch()
    (folder / ".part-0.crc").write_bytes(b"\xff")
    rows = [
        {"session": n, "time": T0, "query": "q", "rank": k, "id": k, "clicked": k == 2} for n in "st" for k in (1, 2)
    ]
    parts = [parquet(folder / f"part-{n}", rows[n::2]) for n in (0, 1)]
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(parts[0]).slice(0, 0), folder / "part-2")
    for paths in ([folder.parent], sorted(folder.glob("part-*"))):
        live = replayed(*paths)
        assert [marks for _, marks in feedback(live)] == ["-S", "-S"]
        assert {one["app"] for one in live.outputs["feedback-sessions"]} == {"shop"}


def test_parquet_with_nested_times_durations_and_binary_ids(tmp_path):
    common = {"session": "s", "query": "q", "meta": {"at": T0 * 10**6 + 1}, "took": [1], "dwell_s": 2 * 10**9 + 1}
    rows = [common | {"id": bytes([n]), "clicked": n == 202} for n in (200, 201, 202)]
    types = {"meta": pyarrow.struct({"at": pyarrow.timestamp("ns")}), "took": pyarrow.list_(pyarrow.time64("ns"))}
    path = parquet(tmp_path / "rows", rows, dwell_s=pyarrow.duration("ns"), **types)
    assert [marks for _, marks in feedback(replayed(path, map=("time=meta.at",)))] == ["--u"]


def test_a_lone_row_with_no_result_is_a_search_that_found_nothing(tmp_path):
    rows = [("s", T0, "airfryer", "NULL", "", 0), ("clicked", T0, "q", "", "", 1), ("ranked", T0, "q", 1, "", 0)]
    read = Read(tmp_path, "session time query rank id clicked", rows)
    assert (read.lists, read.of("impression")[0]["query"]) == ([[]], "airfryer")
    assert read.reasons == ["the row needs `url` or `id`"] * 2
