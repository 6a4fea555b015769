import gzip
import json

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
    ],
    ids=["lines", "crlf", "no last newline", "blank lines", "array"],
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
        (b"session,time\ns,1\n", "no readable event .line 1: not JSON"),
        (gzip.compress(LINES.encode())[:-12], "cannot read"),
        (None, "cannot read .*No such file"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    with pytest.raises(GoalstreamError, match=complaint):
        read(write_log(tmp_path / "good", EVENTS), tmp_path / "log")
