import csv

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.events import click, show
from tests.running import goalstream, serving


def test_metrics_count_events_and_requests_and_hold_no_users_text(tmp_path):
    with serving(tmp_path, "--data", tmp_path / "state") as call:
        call("/v1/events", [show(0, query="secret"), click(1, "a"), {"type": "end"}, {"action_name": "secret"}])
        call("/v1/sessions/secret")
        call("/secret")
        text = call("/metrics")[1]
    found = {(s.name, *s.labels.values()): s.value for f in text_string_to_metric_families(text) for s in f.samples}
    assert found["goalstream_clicks_total",] == found["goalstream_rejected_by_kind_total", "invalid"] == 1
    assert found["goalstream_request_seconds_count", "/v1/sessions/{id}", "200"] == 1
    assert "secret" not in text


@pytest.mark.slow
def test_history_is_the_same_as_json_and_as_a_sheet(tmp_path):
    goalstream("demo", "--data", tmp_path / "state")
    with serving(tmp_path, "--data", tmp_path / "state") as call:
        periods = call("/v1/history?query=jaguar")[1]["periods"]
        rows = csv.DictReader(call("/v1/history.csv?query=jaguar")[1].splitlines())
        assert call("/v1/history")[0] == 400
    assert (
        [(row["label"], float(row["share"])) for row in rows]
        == [(goal["label"], goal["share"]) for period in periods for goal in period["goals"]]
        != []
    )
