"""The manual's examples run, and its tables match the code."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from streams.cli.options import GROUPS, leaves, option_name
from tests.running import GOALSTREAM, goalstream
from tests.servers import free_ports

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_the_example_events_make_a_satisfied_feedback_session(live):
    example = re.search(r"```json\n(.*?)```", page("docs/events.md"), re.S)[1]
    live.send(*map(json.loads, example.splitlines())).finish()
    assert live.outputs.counters()["default", "s1"][1] == {"acme": {"sat": 1, "unsat": 0}}
    assert (live.counts["rejected"], live.counts["feedback_sessions"]) == (0, 1)


@pytest.mark.slow
def test_the_guides_commands_go_from_a_log_to_reranking_that_is_on(tmp_path):
    (port,) = free_ports(1)
    steps = "".join(re.findall(r"```sh\n(.*?)```", page("docs/guide.md"), re.S)).replace(":8000", f":{port}")
    script = f"set -e\ntrap 'kill $!' EXIT\n{steps}\ncurl http://127.0.0.1:{port}/v1/sessions/s1"
    env = os.environ | {"GOALSTREAM_PORT": str(port), "PATH": f"{Path(GOALSTREAM).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for expected in ("MAP shows", "jaguar", '"arm":"shadow"', '"shadow_rank"', "Re-ranking is on", "Re-ranking is off"):
        assert expected in done.stdout
    assert '"b":{"sat":1,"unsat":0}' in done.stdout


@pytest.mark.slow
def test_the_readme_goes_from_no_log_to_failing_searches(tmp_path):
    steps = re.search(r"```sh\n.*\n((?s:.*?))goalstream serve", page("README.md"))[1]
    env = os.environ | {"PATH": f"{Path(GOALSTREAM).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", steps], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert re.search(r"jagaur +no_results.*\n +sun cream +no_clicks", done.stdout), done.stderr


def test_the_help_has_every_setting_and_the_manual_names_no_other():
    helps = [goalstream(command, "--help").stdout for command in ("serve", "worker")]
    settings = {f"--{option_name(field)}" for group in GROUPS for field in leaves(group)}
    assert settings <= set(re.findall(r"^  (--[\w-]+)", "".join(helps), re.M))
    assert helps[0].index("--data") < helps[0].index("--port") < helps[0].index("Kafka:") < helps[0].index("--kafka-ca")
    named = {name for path in ROOT.glob("docs/*.md") for name in re.findall(r"`(--[\w-]+)", page(path))}
    source = "".join(map(page, [*ROOT.glob("streams/cli/*.py"), ROOT / "benchmarks/__main__.py"]))
    assert {name for name in named - settings if not re.search(rf'["/](--)?{name[2:]}["/]', source)} == {"--build-arg"}


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^.*/pytest$", page("README.md"), re.M)
    assert command in page(".ci/run").splitlines()


def test_every_link_leads_to_a_page_and_a_heading():
    for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")):
        for name, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", path.read_text(encoding="utf-8")):
            target = path.parent / name if name else path
            assert target.is_file(), (path.name, name)
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (
                path.name,
                anchor,
            )
