"""What teams already have, on real Kafka: their own field names, Avro, and records that name only their list."""

import io
import json
from contextlib import closing, contextmanager
from types import SimpleNamespace

import fastavro
from kafka import KafkaProducer

from streams.stages.texts import TextReader
from tests.events import at, show
from tests.rewrites import ubi_event, ubi_query
from tests.running import serving
from tests.servers import QuietHandler, http_server
from tests.streams.stages.test_join import interaction, ranking

MAP = ["--map", "session=visit,time=ts,query=q,results=hits,result=sku,impression=search"]
OPTIONAL = {
    "visit": "string",
    "search": "string",
    "ts": {"type": "long", "logicalType": "timestamp-micros"},
    "q": "string",
    "hits": {"type": "array", "items": "string"},
    "sku": "string",
    "id": "string",
    "title": "string",
}
RECORD = {
    "type": "record",
    "name": "Event",
    "fields": [{"name": name, "type": ["null", kind], "default": None} for name, kind in OPTIONAL.items()],
}
SCHEMAS = {1: {"schema": json.dumps(RECORD)}, 2: {"schema": '"string"'}, 3: {"schema": "{}", "schemaType": "JSON"}}


@contextmanager
def registry():
    """Answers as a schema registry does, with 503 while it `is_down`."""
    state = SimpleNamespace(is_down=False, credentials=None)

    class Handler(QuietHandler):
        def do_GET(self):
            state.credentials = self.headers["Authorization"]
            number = int(self.path.partition("?")[0].rpartition("/")[2].replace("-", ""))
            if number >= 2**31:
                return self.send_error(404)
            schema = SCHEMAS.get(number)
            status, reply = (200, schema) if schema else (404, {"error_code": 40403, "message": "Schema not found"})
            self.send_response(503 if state.is_down else status)
            self.end_headers()
            self.wfile.write(b"" if state.is_down else json.dumps(reply).encode())
            return None

    with http_server(Handler) as address:
        state.url = f"http://user:pass@{address}"
        yield state


def avro(value, schema_id=1):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, json.loads(SCHEMAS[schema_id]["schema"]), value)
    return b"\0" + schema_id.to_bytes(4) + body.getvalue()


def own(session):
    common = {"visit": session, "search": "1"}
    return common | {"ts": at(0) * 1000, "q": "q", "hits": ["a", "b"]}, common | {"ts": at(1) * 1000, "sku": "b"}


def publish(cluster, *messages):
    with closing(KafkaProducer(bootstrap_servers=cluster.settings.kafka)) as producer:
        for topic, key, value, *headers in messages:
            producer.send(cluster.settings.topic(topic), value, key, headers, partition=0).get()


def test_avro_and_own_names_on_topics_and_no_record_is_lost_while_the_registry_is_down(cluster):
    shown, clicked = own("avro")
    publish(
        cluster,
        *(("items", avro(name, 2), avro({"id": name, "title": name})) for name in "ab"),
        ("items", avro("a", 2), None),
        ("impressions", None, avro(shown)),
        ("clicks", None, avro(clicked)[5:], ("__value_schema_id", b"\1" + (1).to_bytes(16))),
        ("clicks", None, b"\0\xff\xff\xff\xff too high"),
        ("impressions", None, json.dumps(own("json")[0]).encode()),
        ("clicks", None, b"\0\0\0\0\3" + json.dumps(own("json")[1]).encode()),
        ("clicks", None, b"\0\0\0\0\11 unknown"),
        ("clicks", None, avro(clicked)[:8]),
    )
    with registry() as schemas:
        schemas.is_down = True
        worker = cluster.start_worker(*MAP, "--schema-registry", schemas.url)
        assert (worker.wait(90), cluster.counts()["rejected"]) == (1, 0)
        log = worker.log.read_text()
        assert ("cannot use the schema registry" in log, "pass@" in log, "Traceback" in log) == (True, False, False)
        schemas.is_down = False
        cluster.start_worker(*MAP, "--schema-registry", schemas.url)
        cluster.wait_for(items=3, impressions=2, clicks=2, rejected=3)
    assert schemas.credentials == "Basic dXNlcjpwYXNz"
    assert list(TextReader(cluster.store).items("default", ["a", "b"])) == ["b"]
    outputs = cluster.outputs()
    assert sorted(reject["reason"][:28] for reject in outputs["rejects"]) == [
        "the record does not fit its ",
        *["the record's schema, number "] * 2,
    ]
    assert {name: urls for (_, name), (urls, _) in outputs.counters().items()} == {"avro": {}, "json": {}}


def test_posted_records_are_mapped_and_joined_across_partitions_and_the_funnel_has_the_servers_rejects(cluster):
    records = [*own("own"), show(0) | {"time": "soon"}]
    for n in range(8):
        records += [ranking(n, f"r{n}", session=f"m{n}"), interaction(n + 1, f"r{n}")]
        records += [ubi_query(at(n), f"q{n}"), ubi_event(at(n + 1), "click", "a", f"q{n}", f"u{n}", application="shop")]
    cluster.start_worker("--idle-after", "2s")
    with serving(cluster.folder, *cluster.both, *MAP, "--read-timeout", "10s") as call:
        assert call("/v1/events", records)[1]["accepted"] == len(records) - 1
        cluster.wait_for(impressions=17, clicks=17)

        def joined():
            steps = {app: call(f"/v1/funnel?app={app}")[1]["steps"] for app in ("default", "shop")}
            return {app: (some[0]["entered"], some[2]["passed"]) for app, some in steps.items()}

        # Later events move the clock on, which closes the sessions.
        call("/v1/events", [show(9000 + n, session=f"later{n}", app="other") for n in range(40)])
        cluster.wait_until(lambda: joined() == {"default": (19, 9), "shop": (16, 8)}, "the funnels")
        assert "reason.invalid.time" in [problem["cause"] for problem in call("/v1/funnel")[1]["problems"]]
