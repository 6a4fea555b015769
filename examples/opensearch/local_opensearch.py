"""Fetches OpenSearch with Maven and runs it on loopback, in a temporary folder."""

import os
import pwd
import re
import shutil
import socket
import subprocess
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

VERSION = "2.19.1"
# This distribution is OpenSearch's core without plugins, so it asks for no password.
ARTIFACT = f"org.opensearch.distribution.integ-test-zip:opensearch:{VERSION}:zip"
START_TIMEOUT_S = 180


@contextmanager
def running(name: str, command: list[Any], port: int, output: IO[str] | None = None, **options: Any) -> Iterator[str]:
    """Runs a server until the block ends. Yields its address once it listens."""
    if is_listening(port):
        raise SystemExit(f"{name} cannot start, because port {port} is in use")
    with subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    said = Path(output.name).read_text()[-3000:] if output else ""
                    raise SystemExit(f"{name} did not start\n{said}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def local_opensearch(port: int) -> Iterator[str]:
    if not (shutil.which("java") and shutil.which("mvn")):
        raise SystemExit("Install Java 17 or 21 and Maven, or give --opensearch the address of a server of your own")
    with TemporaryDirectory(prefix="opensearch-") as name, Path(name, "output.log").open("w") as output:
        folder = Path(name)
        home = _unpack(folder)
        settings = {
            "discovery.type": "single-node",
            "network.host": "127.0.0.1",
            "http.port": port,
            "transport.port": 0,
            "cluster.routing.allocation.disk.threshold_enabled": "false",
        }
        command = ["bash", home / "bin/opensearch", *(f"-E{key}={value}" for key, value in settings.items())]
        environment = os.environ | {
            "OPENSEARCH_JAVA_HOME": _java_home(),
            "OPENSEARCH_JAVA_OPTS": "-Xms384m -Xmx384m -XX:TieredStopAtLevel=1",
            "OPENSEARCH_TMPDIR": name,
        }
        with running("OpenSearch", command, port, output, cwd=home, env=environment, **_as_user(folder)) as address:
            yield address


def _unpack(folder: Path) -> Path:
    fetch = ["mvn", "-q", "-B", "dependency:copy", f"-Dartifact={ARTIFACT}", f"-DoutputDirectory={folder}"]
    done = subprocess.run(fetch, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"Maven could not fetch OpenSearch:\n{done.stdout[-2000:]}")
    with zipfile.ZipFile(folder / f"opensearch-{VERSION}.zip") as archive:
        archive.extractall(folder)
    return folder / f"opensearch-{VERSION}"


def _java_home() -> str:
    said = subprocess.run(["java", "-XshowSettings:properties", "-version"], capture_output=True, text=True).stderr
    if not (found := re.search(r"java\.home = (.*)", said)):
        raise SystemExit(f"Java does not run:\n{said}")
    return found[1]


def _as_user(folder: Path) -> dict[str, Any]:
    """OpenSearch refuses to run as root, so root gives the folder and the process to `nobody`."""
    if os.geteuid() != 0:
        return {}
    for path in (folder, *folder.rglob("*")):
        shutil.chown(path, "nobody")
    return {"user": "nobody", "group": pwd.getpwnam("nobody").pw_gid, "extra_groups": []}
