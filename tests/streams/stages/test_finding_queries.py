"""The index behind /v1/queries."""

import asyncio
from contextlib import closing
from random import Random

import pytest

from models.keys import app_scope, name_key
from streams.embedded import service_on
from streams.errors import BadRecordError
from streams.serving.insights import Insights
from streams.settings import PipelineSettings
from streams.state.owned import OwnedValues
from streams.state.query_index import BUCKET_CODEC, ListedQuery, QueryIndexWriter
from streams.state.schema import INDEX_PREFIX
from streams.state.sqlite import SqliteStore
from streams.state.store import Changes, Commit
from tests.events import click, other_traffic, show
from tests.partitioned import TOPOLOGY, as_a_backlog
from tests.running import Embedded, goalstream


def searched(counts, start_s=0, app=None):
    """Each query is searched for and clicked on by so many people."""
    queries = [query for query, count in counts.items() for _ in range(count)]
    return [
        event
        for n, query in enumerate(queries)
        for event in (
            show(start_s + 2 * n, query=query, session=f"s{start_s}-{n}", app=app),
            click(start_s + 2 * n + 1, "a", session=f"s{start_s}-{n}", app=app),
        )
    ]


def listed(insights, app="default", **parameters):
    return [(one.query, one.sessions) for one in asyncio.run(insights.queries(app, **parameters)).queries]


def index_of(live):
    return b"".join(raw for _, raw in live.pipeline.store.scan("queries/0", INDEX_PREFIX))


def test_queries_are_found_by_parts_of_their_text_within_their_app(live):
    events = searched({"Red Boots": 3, "boots for rain": 5, "חולצה": 2, "socks": 4})
    live.send(*events, *searched({"other boots": 2}, 100, "other")).finish()
    assert listed(live.insights, search="OOT") == [("boots for rain", 5), ("red boots", 3)]
    assert listed(live.insights, search=" boots  red") == [("red boots", 3)]
    assert listed(live.insights, search="ולצ") == [("חולצה", 2)]
    assert listed(live.insights, "other") == [("other boots", 2)]


def test_a_query_that_one_person_has_clicked_on_stores_nothing(live):
    live.send(*searched({"private": 1})).finish()
    assert (listed(live.insights), index_of(live)) == ([], b"")


def test_paging_gives_each_query_of_every_partition_once_busiest_first():
    counts = {f"query {n}": 2 + (n % 97 == 0) for n in range(400)}
    with closing(SqliteStore(None)) as store:
        as_a_backlog(searched(counts), Random(1), most=300, store=store)
        insights = Insights(service_on(store, TOPOLOGY, PipelineSettings()))
        pages = [asyncio.run(insights.queries("default", limit="30"))]
        while pages[-1].next:
            pages.append(asyncio.run(insights.queries("default", limit="30", after=pages[-1].next)))
    found = [(one.query, one.sessions) for page in pages for one in page.queries]
    assert found == sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    assert {page.total for page in pages} == {400}


def test_a_change_rewrites_one_small_bucket_however_many_queries_there_are():
    with closing(SqliteStore(None)) as store:
        lease = store.claim("task")
        index = QueryIndexWriter(values := OwnedValues("task", store))
        for first in range(0, 20_000, 4000):
            for query in map(str, range(first, first + 4000)):
                index.put(name_key("app", query), ListedQuery(query, 2, 1))
            index.flush()
            store.commit(Commit(lease, first, Changes(b"", b"", owned=values.take_writes())))
        buckets = [BUCKET_CODEC.decode(raw) for _, raw in store.scan("task", f"{INDEX_PREFIX}{app_scope('app')}:")]
        assert sorted(int(one.query) for bucket in buckets for one in bucket.values()) == list(range(20_000))
        index.put(name_key("app", "7"), None)
        index.flush()
        assert 0 < sum(len(write.value) for write in values.take_writes()) < 6000


def test_an_expired_query_leaves_the_list_and_the_index(live):
    live.send(*searched({"older": 3})).finish()
    live.send(*other_traffic(0, 89)).finish()
    assert listed(live.insights) == [("older", 3)]
    live.send(*other_traffic(89, 92)).finish()
    assert (listed(live.insights), b"older" in index_of(live)) == ([], False)
    keys = [f"{prefix}:{name_key('default', 'older')}" for prefix in "qgk"]
    assert [found for key in keys for found in live.pipeline.store.scan("queries/0", key)] == []


@pytest.mark.slow
def test_forgetting_and_importing_keep_the_list_right(tmp_path):
    for name, counts in (("from", {"kept": 4, "secret": 3, "rare there": 1}), ("to", {"replaced": 2, "rare there": 2})):
        with Embedded(folder=tmp_path / name) as live:
            live.send(*searched(counts)).finish()
    goalstream("export", tmp_path / "backup", "--data", tmp_path / "from")
    goalstream("import", tmp_path / "backup", "--data", tmp_path / "to")
    goalstream("forget", "--query", "Secret", "--data", tmp_path / "to")
    with Embedded(folder=tmp_path / "to") as live:
        assert listed(live.insights) == [("kept", 4)]
        assert not any(text in index_of(live) for text in (b"secret", b"replaced", b"rare"))


@pytest.mark.parametrize("parameters", [{"limit": "0"}, {"limit": "1001"}, {"limit": "²"}, {"after": "boots"}])
def test_a_bad_parameter_is_named(live, parameters):
    with pytest.raises(BadRecordError, match=f"`{next(iter(parameters))}`"):
        listed(live.insights, **parameters)
