"""Other trackers' routes, pages from other origins, and the generated descriptions."""

import json
from functools import partial
from http.server import SimpleHTTPRequestHandler

import jsonschema
import pytest

from models.records import OUTPUTS
from streams.api.openapi import json_schema
from tests.events import at, click, show
from tests.rewrites import ubi_event, ubi_query
from tests.running import serving
from tests.servers import http_server
from tests.traffic import untidy_traffic


@pytest.fixture
def site(tmp_path):
    """The address of a site of our own, which serves the test's folder."""
    (tmp_path / "result.html").write_text("<p>A result</p>")
    with http_server(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as address:
        yield f"http://{address}"


def test_a_page_may_send_only_if_its_origin_is_allowed_and_may_never_read(browser, site, tmp_path):
    post = """([url, body]) =>
        fetch(url, {method: "POST", body: JSON.stringify(body), headers: {"Content-Type": "application/json"}})
        .then((reply) => reply.status, () => "refused")"""
    page = browser.new_page()
    page.goto(f"{site}/result.html")
    for options, outcome in (((), "refused"), (("--allow-origin", site), 200)):
        with serving(tmp_path, "--data", tmp_path / "data", *options) as call:
            page.evaluate(
                "([url, body]) => fetch(url, {method: 'POST', body, mode: 'no-cors'})",
                [f"{call.address}/v1/events", json.dumps(show(0))],
            )
            assert page.evaluate(post, [f"{call.address}/ubi_queries", [ubi_query(at(0))]]) == outcome
            assert page.evaluate(post, [f"{call.address}/v1/group", {"query": "q", "results": []}]) == "refused"
            assert call("/healthz")[1]["counts"]["records"] == (2 if options else 0)


def test_ubi_and_metarank_routes_and_the_openapi_description(tmp_path):
    ranking = {"event": "ranking", "id": "r", "session": "m", "timestamp": at(0), "items": [{"id": "a"}]}
    interactions = [
        {"event": "interaction", "type": t, "ranking": "r", "item": "a", "session": "m", "timestamp": at(1)}
        for t in ("click", "purchase")
    ]
    with serving(tmp_path, "--data", tmp_path / "data") as call:
        description = call("/openapi.json")[1]

        def checked(path, body=None, route=None):
            status, reply = call(path, body)
            (operation,) = description["paths"][route or path].values()
            schema = operation["responses"]["200" if status == 200 else "default"]["content"]["application/json"][
                "schema"
            ]
            jsonschema.validate(reply, {**schema, "components": description["components"]})
            return reply

        assert checked("/ubi_queries", [ubi_query(at(0))])["accepted"] == 1
        checked("/ubi_events", [ubi_event(at(1), "click", "b"), ubi_event(at(2), "click", "c")])
        assert checked("/v1/sessions/s", route="/v1/sessions/{id}")["urls"] == {"b": {"sat": 0, "unsat": 1}}
        reply = checked(
            "/feedback", "\n".join(map(json.dumps, [ranking, *interactions, {"event": "ranking"}])).encode()
        )
        assert (reply["status"], reply["accepted"], reply["rejected"][0]["index"], "tookMillis" in reply) == (
            "ok",
            3,
            3,
            True,
        )
        assert call("/v1/sessions/m")[1]["urls"] == {"a": {"sat": 1, "unsat": 0}}
        for path in ("/v1/rerank", "/v1/group"):
            checked(path, {"session": "s", "query": "q", "results": [{"id": 1}], "explain": True})
            assert "error" in checked(path, {})
        assert call("/schemas/events.json")[1] == json_schema("events")


def test_events_and_records_fit_their_schemas(live):
    events = untidy_traffic(60, seed=1)
    outputs = live.send(*events, b"bad").finish().outputs
    for name, records in {
        "events": events,
        **{name: outputs[name] for name in OUTPUTS if name != "drift-alerts"},
    }.items():
        validator = jsonschema.Draft202012Validator(json_schema(name))
        assert records
        assert all(map(validator.is_valid, json.loads(json.dumps(records))))
    validator = jsonschema.Draft202012Validator(json_schema("events"))
    assert not any(
        map(validator.is_valid, [show(0, results=[{"title": "no id"}]), click(0, "a", dwell_s=-1), {"type": "end"}])
    )
