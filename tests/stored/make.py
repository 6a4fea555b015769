"""python -m tests.stored.make writes the fixture of a new format version. One that exists is never made again."""

import gzip
import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from random import Random

import msgspec
import redis

from streams.settings import RedisSettings
from streams.state.redis import RedisStore
from streams.state.versions import FORMAT_VERSION
from tests.events import click, convert, dwell, show
from tests.partitioned import TOPOLOGY, as_a_backlog
from tests.rewrites import ubi_query
from tests.running import Embedded, goalstream
from tests.servers import Redis
from tests.streams.stages.test_drift import MIXED, traffic

BUSY = traffic(700, lambda n: [0.75, 0.25, 0] if n < 500 else [0.2, 0.8, 0], spacing_s=1)
EVENTS = [
    {"type": "item", "id": "sku", "title": "An item", "domain": "acme"},
    *sorted(
        [*BUSY, *({**e, "type": "end", "time": e["time"] + 9000} for e in BUSY if "results" in e)],
        key=lambda e: e["time"],
    ),
    show(750, query="once", session="once"),
    show(800, results=[*MIXED, {"id": "sku"}], query="jaguar", session="open", user="u"),
    click(801, "sku", session="open"),
    dwell(803, "sku", 2, session="open"),
    convert(804, MIXED[0]["id"], session="open"),
    ubi_query(show(805)["time"], "ubi") | {"type": None, "time": show(805)["time"]},
]
SEARCH = {"session": "open", "query": "jaguar", "results": MIXED}


def make(folder, scratch):
    with Embedded(folder=scratch) as live:
        live.send(*EVENTS)
    pages = [{"title": result["title"], "kind": result["id"][:3]} for result in MIXED] * 3
    (scratch / "pages.jsonl").write_text("\n".join(map(json.dumps, pages)))
    goalstream("train", "categories", scratch / "pages.jsonl", "--data", scratch)
    goalstream("forget", "--session", "once", "--data", scratch)
    goalstream("export", folder / "export.gz", "--data", scratch)
    with Embedded(folder=scratch) as live:
        expected = {
            "goals": live.goals("jaguar"),
            "history": live.history("jaguar"),
            "facet": live.group(**SEARCH, facet="kind"),
        }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    (folder / "goalstream.sqlite.gz").write_bytes(gzip.compress((scratch / "goalstream.sqlite").read_bytes()))
    with Redis(scratch) as server, closing(RedisStore(RedisSettings(server.url, "old"))) as store:
        store.check_layout(TOPOLOGY.stateful_partitions(), record=True)
        as_a_backlog(EVENTS, Random(1), 200, store, sent := [], close=False)
        client = redis.Redis.from_url(server.url)
        keys = {
            key: client.hgetall(key) if client.type(key) == b"hash" else client.get(key) for key in client.scan_iter()
        }
    envelopes = dict(sorted(((m.topic, m.value) for m in sent), key=lambda pair: len(pair[1])))
    (folder / "redis-and-topics.msgpack.gz").write_bytes(gzip.compress(msgspec.msgpack.encode([keys, envelopes])))


if __name__ == "__main__":
    if (target := Path(__file__).with_name(f"v{FORMAT_VERSION}")).exists():
        sys.exit(f"{target.name} exists")
    target.mkdir()
    with tempfile.TemporaryDirectory() as temporary:
        make(target, Path(temporary))
