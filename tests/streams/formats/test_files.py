import gzip
import json
import tracemalloc

import pytest

from models.events import NEVER
from streams.errors import GoalstreamError
from streams.formats.files import Log
from tests.events import DAY, at, click, show, write_log

EVENTS = [show(0, query="café 苹果\u2028"), click(1, "a"), click(2, "b")]
LINES = "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in EVENTS)


def read(*paths):
    with Log([str(path) for path in paths], NEVER) as log:
        return [(source, raw) for batch in log.batches(2) for source, raw in batch]


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        LINES,
        LINES.replace("\n", "\r\n"),
        LINES.rstrip("\n"),
        "\n" + LINES.replace("\n", "\n \n"),
        json.dumps(EVENTS, indent=2),
        LINES.replace("\n", "\r"),
        LINES.replace("\n", ""),
        "\n".join(json.dumps(event, indent=2) for event in EVENTS),
        "\n".join(json.dumps([event]) for event in EVENTS),
    ],
    ids=["lines", "crlf", "no last newline", "blank lines", "array", "cr", "no breaks", "indented", "arrays"],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, text, encoding, pack):
    (tmp_path / "log").write_bytes(pack(text.encode(encoding)))
    assert [json.loads(raw) for _, raw in read(tmp_path / "log")] == EVENTS


def test_files_are_merged_in_time_order_with_items_first_and_keep_their_lines(tmp_path):
    clicks = write_log(tmp_path / "clicks", [click(9, "a"), click(3, "b"), {"type": "item", "id": "a"}])
    shown = write_log(tmp_path / "shown", [show(0), show(5, "i2")])
    places = [(source.file, source.line) for source, _ in read(clicks, shown)]
    assert places == [
        (str(file), line) for file, line in [(clicks, 3), (shown, 1), (clicks, 2), (shown, 2), (clicks, 1)]
    ]


def test_more_files_than_can_be_held_open(tmp_path):
    paths = [write_log(tmp_path / f"{n}", [show(-n)]) for n in range(130)]
    assert [source.file for source, _ in read(*paths)] == [str(path) for path in reversed(paths)]


def test_strays_that_sorting_brings_together_do_not_set_the_clock(tmp_path):
    path = write_log(
        tmp_path / "log", [show(0), click(200 * DAY, "a"), show(5), click(300 * DAY, "a"), show(9), show(10)]
    )
    with Log([str(path)], NEVER) as log:
        assert (log.clock_limit_ms, log.last_ms) == (at(9), at(300 * DAY))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "no readable event .it is empty"),
        (b"session,time\ns,1\n", "has the columns session, time. A log needs"),
        (b"hello\n", "no readable event .line 1: not JSON"),
        (b"PK\x03\x04\0\0", "is a workbook"),
        (b"PAR1 and no more", "cannot read .* as Parquet"),
        (json.dumps(EVENTS, indent=1).encode()[:-20], "line [0-9]+: an element of the array .* cut short"),
        (json.dumps(EVENTS).encode()[:-1], "ends inside an array"),
        (gzip.compress(LINES.encode())[:-12], "cannot read"),
        (None, "cannot read .*No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    with pytest.raises(GoalstreamError, match=complaint):
        read(write_log(tmp_path / "good", EVENTS), tmp_path / "log")


def peak_bytes_of_reading(path):
    """With the sizes of the records."""
    tracemalloc.start()
    try:
        with Log([str(path)], NEVER) as log:
            sizes = [len(raw) for batch in log.batches(20) for _, raw in batch]
        return tracemalloc.get_traced_memory()[1], sizes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("frame", ["[%s]", '{"took": 1, "hits": {"total": 9, "hits": [%s]}, "more": [1]}'])
def test_a_large_array_is_read_in_bounded_memory(tmp_path, frame):
    record = json.dumps(show(0, padding="é" * 25_000), ensure_ascii=False)
    (tmp_path / "log").write_text(frame % ",".join([record] * 1000), encoding="utf-8")
    peak, sizes = peak_bytes_of_reading(tmp_path / "log")
    assert (peak < 20_000_000, sizes) == (True, [len(record.encode())] * 1000)


def test_a_huge_line_is_rejected_in_bounded_memory_and_the_rest_go_on(tmp_path):
    write_log(tmp_path / "log", [show(0), show(1, padding="x" * 50_000_000), click(2, "a")])
    peak, sizes = peak_bytes_of_reading(tmp_path / "log")
    assert (peak < 10_000_000, [size > 1_000_000 for size in sizes]) == (True, [False, True, False])


@pytest.mark.parametrize(
    ("start", "complaint"), [('[{"a": "', "element"), ("session,time,query,id\n", "line 2 has over")]
)
def test_a_huge_element_or_row_is_refused(tmp_path, start, complaint):
    (tmp_path / "log").write_text(start + "x" * 10_000_000 + '"}]')
    with pytest.raises(GoalstreamError, match=complaint):
        read(tmp_path / "log")


def test_an_items_earliest_record_comes_first_and_its_updates_at_their_times(tmp_path):
    def item(seconds, price):
        return {"event": "item", "item": "a", "timestamp": at(seconds), "fields": {"price": price}}

    untimed = [{"type": "item", "id": "b", "title": title} for title in ("old", "new")]
    events = [item(15, 2), show(0), untimed[0], show(10), untimed[1], show(20), item(5, 1)]
    order = [source.line for source, _ in read(write_log(tmp_path / "log", events))]
    assert order == [3, 7, 2, 4, 5, 1, 6]


@pytest.mark.parametrize("between", ["", "\n", " "])
def test_replies_that_were_appended_to_one_file_are_all_read(tmp_path, between):
    pages = [{"took": 1, "hits": {"hits": [event], "total": 3}, "aggregations": {"a": ["}{"]}} for event in EVENTS]
    (tmp_path / "log").write_text(between.join(map(json.dumps, [pages[0], {"took": 1, "error": "busy"}, *pages[1:]])))
    assert [json.loads(raw) for _, raw in read(tmp_path / "log")] == [{"took": 1, "error": "busy"}, *EVENTS]


def test_a_batch_ends_at_a_size_in_bytes_and_is_followed_by_a_full_one(tmp_path, monkeypatch):
    path = write_log(tmp_path / "log", [click(n, "a") for n in range(10, 20)])
    monkeypatch.setattr("streams.formats.files._BATCH_BYTES", len(read(path)[0][1]) * 3)
    with Log([str(path)], NEVER) as log:
        assert [len(batch) for batch in log.batches(4)] == [3, 3, 3, 1]
