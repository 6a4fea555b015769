"""The manual's examples run, and its tables match the code."""

import json
import os
import re
import subprocess
from pathlib import Path

from streams.cli.options import GROUPS, leaves, option_name, shown_default
from tests.running import GOALSTREAM
from tests.servers import free_ports

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_the_example_events_make_a_satisfied_feedback_session(live):
    example = re.search(r"```json\n(.*?)```", page("docs/events.md"), re.S)[1]
    live.send(*map(json.loads, example.splitlines())).finish()
    assert live.outputs.counters()["default", "s1"][1] == {"acme": {"sat": 1, "unsat": 0}}
    assert (live.counts["rejected"], live.counts["feedback_sessions"]) == (0, 1)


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


def test_every_setting_is_listed_with_its_default():
    listed = dict(re.findall(r"^\| `([a-z-]+)` \| `?(.*?)`? \|", page("docs/settings.md").partition("\n## ")[2], re.M))
    assert listed == {option_name(field): str(shown_default(field)) for group in GROUPS for field in leaves(group)}


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^.*/pytest$", page("README.md"), re.M)
    assert command in page(".ci/run").splitlines()


def test_every_link_leads_to_a_page_and_a_heading():
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")):
        for name, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", path.read_text(encoding="utf-8")):
            target = path.parent / name if name else path
            assert target.is_file(), (path.name, name)
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (
                path.name,
                anchor,
            )
