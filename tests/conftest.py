import os
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests import servers
from tests.running import Embedded

# The commands that tests start must run this checkout, whichever copy is installed.
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"kafka", "brokers", "redis_nodes", "chromium", "firefox", "browser"} & set(item.fixturenames):
            item.add_marker("slow")


def started(server, tmp_path_factory):
    with ExitStack() as stack:
        try:
            running = stack.enter_context(server(tmp_path_factory.mktemp(server.__name__)))
        except servers.MissingProgramError as missing:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))
        yield running


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    for server in started(servers.Redis, tmp_path_factory):
        yield server.url


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    yield from started(servers.Kafka, tmp_path_factory)


@pytest.fixture(scope="module")
def brokers(tmp_path_factory):
    yield from started(servers.kafka_cluster, tmp_path_factory)


@pytest.fixture(scope="module")
def redis_nodes(tmp_path_factory):
    yield from started(servers.redis_cluster, tmp_path_factory)


@pytest.fixture(scope="session")
def kafka_address(kafka):
    return kafka.address


@pytest.fixture
def unique():
    return f"t{uuid.uuid4().hex[:10]}"


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(monkeypatch):
    for name in list(os.environ):
        if name.startswith("GOALSTREAM_"):
            monkeypatch.delenv(name)


@pytest.fixture
def live():
    """An embedded pipeline that takes events in the order given."""
    with Embedded() as embedded:
        yield embedded
