"""The deployment files, as far as they can be checked without running them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
import yaml

from streams.cli.main import goalstream as commands
from tests.running import serving

ROOT = Path(__file__).parent.parent
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
ALERTS = yaml.safe_load((ROOT / "deploy/alerts.yml").read_text())["groups"][0]["rules"]


def run(program, *arguments):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is missing")
    done = subprocess.run([program, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


def test_compose_takes_the_file_and_publishes_on_loopback_only():
    services = json.loads(run("docker-compose", "--profile", "demo", "config", "--format", "json"))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    mounts = [mount for service in services.values() for mount in service.get("volumes", ())]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
    assert {name for name, service in services.items() if "healthcheck" not in service} == {"topics", "keys", "traffic"}


def test_our_services_commands_are_ones_that_goalstream_takes(tmp_path):
    (tmp_path / "keys.toml").touch()
    for name in ("topics", "worker", "api", "traffic"):
        assert parsed([word.replace("/data", str(tmp_path)) for word in SERVICES[name]["command"]])


def parsed(words):
    command = commands
    while isinstance(command, click.Group):
        command = command.get_command(None, words.pop(0))
    return command.make_context("goalstream", words).params


def test_the_helm_chart_gives_commands_and_settings_that_goalstream_takes(tmp_path, monkeypatch):
    settings = {"holdout": 0.1, "session-timeout": "20m", "redis-cluster": True, "encoder": ["xcode", "dssm"]}
    scaling = {"enabled": True, "prometheus": "http://prometheus:9090"}
    values = {"image": "goalstream:1", "kafka": "a:9092,b:9092", "secret": "ours", "tlsSecret": "certificates"}
    values |= {"imagePullSecrets": ["registry"], "serviceAccount": "search"}
    values |= {"settings": settings, "worker": {"changeSettings": True, "scaleOnLag": scaling}}
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    run("helm", "lint", "--strict", "deploy/helm", "--values", tmp_path / "values.yaml")
    made = yaml.safe_load_all(run("helm", "template", "shop", "deploy/helm", "--values", tmp_path / "values.yaml"))
    specs = {(one["kind"], one["metadata"]["name"]): one["spec"] for one in made if one}
    options = {}
    for kind, name in (("Deployment", "worker"), ("Deployment", "api"), ("Job", "topics")):
        pod = specs[kind, f"shop-{name}"]["template"]["spec"]
        assert (pod["imagePullSecrets"], pod["serviceAccountName"]) == ([{"name": "registry"}], "search")
        (container,) = pod["containers"]
        assert ("lifecycle" in container) == (name == "api")
        for variable in container["env"]:
            monkeypatch.setenv(variable["name"], variable["value"])
        options[name] = parsed(container["args"])
        assert (container["envFrom"], options[name]["kafka"]) == ([{"secretRef": {"name": "ours"}}], "a:9092,b:9092")
    for name in ("worker", "api"):
        found = [options[name][one] for one in ("holdout", "session_timeout", "redis_cluster", "encoder")]
        assert found == [0.1, 20 * 60_000, True, ("xcode", "dssm")]
    assert specs["Service", "shop-api"]["selector"] == specs["Deployment", "shop-api"]["selector"]["matchLabels"]
    assert "replicas" not in specs["Deployment", "shop-worker"]
    (trigger,) = specs["ScaledObject", "shop-worker"]["triggers"]
    rules = [{"name": "lag", "rules": [{"record": "lag", "expr": trigger["metadata"]["query"]}]}]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": rules}))
    run("promtool", "check", "rules", tmp_path / "rules.yml")


def test_the_keys_are_made_once_and_prometheuss_can_scrape(tmp_path):
    shown = [run(sys.executable, "deploy/make_keys.py", tmp_path, "--show") for _ in range(2)]
    assert shown[0] == shown[1]
    with serving(tmp_path, "--data", tmp_path / "state", "--config", tmp_path / "keys.toml") as call:
        assert call("/metrics")[0] == 401
        assert call("/metrics", None, {"Authorization": f"Bearer {(tmp_path / 'read').read_text()}"})[0] == 200


def test_the_image_does_not_run_as_root():
    assert re.findall(r"^USER (\d+)$", (ROOT / "deploy/Dockerfile").read_text().rpartition("FROM")[2], re.M) == [
        "10001"
    ]


def test_prometheus_takes_its_settings_and_every_panels_query(tmp_path):
    run("promtool", "check", "config", "--syntax-only", "deploy/prometheus.yml")
    panels = json.loads((ROOT / "deploy/grafana/dashboards/goalstream.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "5m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"panel{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    assert f"{len(queries)} rules found" in run("promtool", "check", "rules", tmp_path / "rules.yml")


HEALTHY = {
    "goalstream_clicks_total": "0+1000x40",
    "goalstream_orphan_clicks_total": "0+10x19 180+10x20",
    "goalstream_store_up": "1x40",
    "goalstream_kafka_up": "1x40",
    "goalstream_stall_seconds": "3x40",
    'goalstream_lag_records{task="a"}': "50x40",
    "goalstream_clock_delay_seconds": "5x40",
    "goalstream_paused_apps": "0x40",
    'goalstream_orphans_by_cause_total{cause="too_late"}': "3x40",
    "goalstream_records_total": "0+1000x40",
    "goalstream_rejected_total": "0+1x40",
    'goalstream_request_seconds_count{route="/v1/rerank"}': "0+1000x40",
    "goalstream_degraded_total": "0+1x40",
    "goalstream_faults_total": "2x40",
    "goalstream_lost_records_total": "0x40",
    'goalstream_webhook_total{outcome="failed"}': "0x40",
}
TROUBLES = {
    "ApiDown": ("goalstream_store_up", "1x20 stale"),
    "StoreDown": ("goalstream_store_up", "0x40"),
    "KafkaDown": ("goalstream_kafka_up", "0x40"),
    "Stalled": ("goalstream_stall_seconds", "0+60x40"),
    "Lagging": ('goalstream_lag_records{task="a"}', "0+10000x40"),
    "ClockBehind": ("goalstream_clock_delay_seconds", "0+60x40"),
    "DataQuality": ("goalstream_paused_apps", "1x40"),
    "ClicksTooLate": ('goalstream_orphans_by_cause_total{cause="too_late"}', "0x20 1x20"),
    "Orphans": ("goalstream_orphan_clicks_total", "0+300x40"),
    "Rejecting": ("goalstream_rejected_total", "0+100x40"),
    "Degraded": ("goalstream_degraded_total", "0+100x40"),
    "Faults": ("goalstream_faults_total", "0+1x40"),
    "WebhookFailing": ('goalstream_webhook_total{outcome="failed"}', "0+1x40"),
}


def test_each_alert_fires_for_its_own_trouble_only(tmp_path):
    def case(name, changed):
        firing = [{"labels": f'{{alertname="Goalstream{name}"}}', "value": 1}] if name else []
        query = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "35m",
            "exp_samples": firing,
        }
        series = [{"series": series, "values": values} for series, values in (HEALTHY | changed).items()]
        return {"interval": "1m", "input_series": series, "promql_expr_test": [query]}

    brief_lag = {'goalstream_lag_records{task="a"}': "_x33 500000x6"}
    cases = [case(None, {}), case(None, brief_lag), *(case(name, dict([change])) for name, change in TROUBLES.items())]
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(ROOT / "deploy/alerts.yml")], "tests": cases}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "cases.yml")
    assert {rule["alert"] for rule in ALERTS} == {f"Goalstream{name}" for name in TROUBLES}


def test_the_runbook_covers_each_alert():
    assert [rule["alert"] for rule in ALERTS if rule["alert"] not in (ROOT / "docs/runbook.md").read_text()] == []
