"""Builds our image with podman, and runs the compose file's commands in it. No image is pulled."""

import json
import re
import resource
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from tests.running import goalstream
from tests.servers import free_ports, wait_until

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
PYTHON = Path(sys.executable).resolve()
CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")
LIMITS = [
    f"--ulimit={name}={resource.getrlimit(kind)[1]}:{resource.getrlimit(kind)[1]}"
    for name, kind in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC))
]


def write_base(path):
    """A file system with this machine's Python, the three programs that the Dockerfile calls, and their libraries."""
    library = Path(sysconfig.get_path("stdlib"))
    programs = {"/bin/python3": PYTHON} | {f"/bin/{name}": shutil.which(name) for name in ("sh", "useradd", "install")}
    binaries = [*programs.values(), *library.glob("lib-dynload/*.so")]
    linked = set(
        re.findall(r"\s(/\S+) \(0x", subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout)
    )
    # Wheels take these libraries for granted.
    usual = r"=> (\S+/lib(?:stdc\+\+|gcc_s|pthread|dl|rt|util|resolv|z)\.so\.\d+)$"
    linked |= set(re.findall(usual, subprocess.check_output(["ldconfig", "-p"], text=True), re.M))

    def wanted(entry):
        return None if Path(entry.name).name in ("site-packages", "test", "__pycache__") else entry

    with tarfile.open(path, "w", dereference=True) as base:
        for name in (*linked, PYTHON, library, CERTIFICATES):
            base.add(name, filter=wanted)
        for name, program in programs.items():
            link = tarfile.TarInfo(name[1:])
            link.type, link.linkname = tarfile.SYMTYPE, str(PYTHON)
            base.addfile(link) if program == PYTHON else base.add(program, name)
        for name in ("etc/passwd", "etc/group"):
            base.addfile(tarfile.TarInfo(name))
        scratch = tarfile.TarInfo("tmp")
        scratch.type, scratch.mode = tarfile.DIRTYPE, 0o1777
        base.addfile(scratch)


@pytest.fixture
def podman(tmp_path):
    if not (program := shutil.which("podman")) or sys.platform != "linux":
        pytest.skip("podman on Linux is missing")
    options = [f"--root={tmp_path}/images", f"--runroot=/tmp/{tmp_path.name}"[:50], "--storage-driver=vfs"]
    options += ["--cgroup-manager=cgroupfs", "--events-backend=none"]

    def run(*arguments):
        done = subprocess.run([program, *options, *map(str, arguments)], capture_output=True, text=True)
        assert not done.returncode, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout.strip()

    (tmp_path / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    policy = f"--signature-policy={tmp_path}/policy.json"
    write_base(tmp_path / "base.tar")
    run(
        "import",
        policy,
        "--change=ENV=PATH=/bin",
        f"--change=ENV=PIP_CERT={CERTIFICATES}",
        tmp_path / "base.tar",
        "base",
    )
    building = ["--build-arg=BASE=localhost/base", "--pull=never", "--network=host", "--layers=false", "--tag=ours"]
    run("build", policy, *LIMITS, *building, "--file", ROOT / "deploy/Dockerfile", ROOT)
    yield run
    run("rm", "--all", "--force", "--time=0")
    run("rmi", "--all", "--force")


@pytest.mark.timeout(900)
def test_the_image_learns_goals_read_only_as_its_own_user_and_stops_cleanly(podman, cluster, redis_url, tmp_path):
    api, health = free_ports(2)
    keys = tmp_path / "keys"
    keys.mkdir()
    keys.chmod(0o777)
    settings = {"KAFKA": cluster.settings.kafka, "REDIS": redis_url, "GROUP": cluster.name, "PORT": api}
    settings["TOPIC_PREFIX"] = cluster.settings.topic_prefix
    confined = ["--read-only", "--read-only-tmpfs=false", "--tmpfs=/tmp", "--cap-drop=ALL", *LIMITS]
    confined += ["--security-opt=no-new-privileges", "--network=host", f"--volume={keys}:/data"]
    confined += [f"--env=GOALSTREAM_{name}={value}" for name, value in settings.items()]

    def start(service, *options):
        # The containers share this machine's network, so they listen on loopback and on free ports.
        words = [{"0.0.0.0": "127.0.0.1", "8001": health}.get(word, word) for word in SERVICES[service]["command"]]
        return podman("run", *confined, f"--name={service}", *options, "ours", *words)

    def get(port, path, key=""):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers={"Authorization": f"Bearer {key}"})
        with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)
        return {}

    start("topics")
    entrypoint = json.dumps(SERVICES["keys"]["entrypoint"])
    start("keys", f"--entrypoint={entrypoint}", f"--volume={ROOT}/deploy/make_keys.py:/make_keys.py:ro")
    start("worker", "--detach")
    start("api", "--detach")
    wait_until(lambda: get(health, "/healthz"), "the worker to be healthy")
    (tmp_path / "demo.jsonl").write_text(goalstream("demo", "--events").stdout)
    cluster.send(tmp_path / "demo.jsonl", "--close")
    key = (keys / "read").read_text()
    wait_until(lambda: len(get(api, "/v1/goals?query=jaguar", key).get("goals", ())) > 1, "goals")

    look = "import os, pyarrow, fastavro; print(os.getuid(), open('/proc/1/cmdline').read().split(chr(0))[2])"
    for service, command in (("worker", "worker"), ("api", "serve")):
        assert podman("run", *confined, f"--pid=container:{service}", "--entrypoint=python", "ours", "-c", look) == (
            f"10001 {command}"
        )
        podman("stop", "--time=30", service)
        assert podman("inspect", "--format={{.State.ExitCode}}", service) == "0"
