import sqlite3
from contextlib import closing

import pytest

from streams.embedded import open_store
from streams.errors import GoalstreamError
from streams.state.sqlite import FILE_NAME, SqliteStore
from tests.events import click, show


def test_a_newer_format_is_refused_untouched(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as db:
        db.execute("PRAGMA user_version = 99")
    before = (tmp_path / FILE_NAME).read_bytes()
    with pytest.raises(GoalstreamError, match="format version 99"):
        SqliteStore(tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == before


def test_a_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / FILE_NAME).write_text("not a database at all")
    with pytest.raises(GoalstreamError, match=FILE_NAME):
        SqliteStore(tmp_path)


def test_a_second_writer_is_refused(tmp_path):
    with open_store(tmp_path), pytest.raises(GoalstreamError, match="in use"), open_store(tmp_path):
        pass


def test_a_failed_commit_leaves_nothing_behind_in_memory(live):
    live.send(show(0))
    live.pipeline.store._db.execute("PRAGMA max_page_count = 1")
    with pytest.raises(GoalstreamError, match="full"):
        live.send(click(1, "a", dwell_s=1), *(show(2, session=f"s{n}") for n in range(500)))
    live.pipeline.store._db.execute("PRAGMA max_page_count = 100000")
    assert live.send(click(3, "b", dwell_s=1)).urls() == {"b": (0, 1)}
