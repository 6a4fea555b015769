"""The example shop, started as its README says, on real OpenSearch."""

import json
import re
import runpy
import signal
import sys
import textwrap
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.browser.site import SNIPPET
from tests.conftest import started
from tests.servers import Program, free_ports, require_maven, wait_until

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/opensearch"
TIMEOUT_S = 3


class Example(Program):
    def __init__(self, folder, *options):
        require_maven()
        while (ports := free_ports(3))[2] != ports[0] + 2:
            pass
        self.shop, self.goalstream, self.opensearch = (f"http://127.0.0.1:{port}" for port in ports)
        command = [sys.executable, EXAMPLE / "run.py", "--port", ports[0], "--timeout", TIMEOUT_S, *options]
        super().__init__(command, folder / "example.log", ports[0])

    def kill(self):
        """It must stop the servers that it has started."""
        children = psutil.Process(self.process.pid).children() if self.process.poll() is None else []
        self.process.terminate()
        self.process.wait()
        assert not any(child.is_running() for child in children)

    @contextmanager
    def goalstream_hanging(self):
        (server,) = (child for child in psutil.Process(self.process.pid).children() if "serve" in child.cmdline())
        server.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            server.send_signal(signal.SIGCONT)

    def timeline(self, tab):
        return fetch(f"{self.goalstream}/v1/inspect?app=shop&session={tab.wait_for('goalstream.session')}")["timeline"]

    def bounce(self, tab, times):
        """Opens the first result and comes back, and then searches again."""
        for number in range(1, times + 1):
            tab.follow("li a")
            tab.wait_for("goalstream.isLoaded")
            tab.back()
            wait_until(lambda n=number: verdicts(self.timeline(tab)) == ["unsatisfied"] * n, "the bounce")
        tab.follow("header button")

    def search(self, window, query):
        tab = window.open(f"{self.shop}/?q={query}")
        tab.wait_for("goalstream.isLoaded")
        return tab


@pytest.fixture
def example(tmp_path_factory):
    yield from started(Example, tmp_path_factory)


def fetch(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def verdicts(timeline):
    return [step["verdict"] for step in timeline if step["type"] == "click"]


def texts(tab, selector):
    return tab.run(f"Array.from(document.querySelectorAll({selector!r}), (element) => element.textContent)")


def order(tab):
    return tab.run("Array.from(document.querySelectorAll('li'), (row) => row.dataset.goalstreamResult)")


def test_the_shop_from_a_search_through_bounces_to_a_changed_order(example, window, tmp_path):
    """This is one test because starting OpenSearch takes most of its time."""
    search = runpy.run_path(EXAMPLE / "search.py")
    index = f"{example.opensearch}/{search['INDEX']}/_search"

    tab = example.search(window, "mouse")
    bounced = order(tab)[0]
    example.bounce(tab, 3)
    first_page = order(tab)
    assert first_page[0] != bounced
    session = tab.wait_for("goalstream.session")
    brand = fetch(index, {"query": {"ids": {"values": [bounced]}}})["hits"]["hits"][0]["_source"]["brand"]
    assert fetch(f"{example.goalstream}/v1/sessions/{session}?app=shop")["domains"] == {brand: {"sat": 0, "unsat": 3}}
    assert not any("impression" in line for line in tab.console())

    # The second page has the rest, and a goal's tab has that goal's products.
    tab.follow("#pages a:last-child")
    assert len({*first_page, *order(tab)}) == 15
    assert len(texts(tab, "#goals a")) == 4
    tab.follow("#goals a:last-child")
    assert [title.endswith("trap") for title in texts(tab, "li a")] == [True] * 5
    tab.wait_for("goalstream.isLoaded")
    tab.follow("li a")
    tab.click("#add")
    wait_until(lambda: verdicts(example.timeline(tab))[3:] == ["satisfied"], "the conversion")

    # Without goalstream the order is the engine's, and it is logged once, by the tracker.
    request = search["search_request"]("filter", "")
    engine_order = [hit["_id"] for hit in fetch(index, request)["hits"]["hits"]]
    with example.goalstream_hanging():
        tab.go(f"{example.shop}/?q=filter")
    assert order(tab) == engine_order[:8]
    assert "did not answer" in texts(tab, "#status")[0]
    tab.wait_for("goalstream.isLoaded")
    tab.follow("li a")
    wait_until(lambda: len(verdicts(example.timeline(tab))) == 5, "the click")
    assert [step.get("query") for step in example.timeline(tab)].count("filter") == 1
    assert "orphan" not in verdicts(example.timeline(tab))

    markup = '"><img src=x>'
    tab.go(f"{example.shop}/?q={markup}&brand={markup}")
    assert tab.run("[document.querySelector('input').value, document.images.length]") == [markup, 0]
    assert not tab.errors()

    # Boosts match a brand as it is written, and keep the request's size and facets.
    boosts = {"urls": {engine_order[0]: 0.5}, "domains": {"Lumen Works": 2}}
    boosted = fetch(index, search["with_boosts"](request, boosts))
    hits = boosted["hits"]["hits"]
    assert [hit["_source"]["brand"] for hit in hits[:2]] == ["Lumen Works"] * 2
    assert (len(hits), hits[-1]["_id"]) == (12, engine_order[0])
    assert boosted["aggregations"] == fetch(index, request)["aggregations"]

    with Example(tmp_path, "--opensearch", example.opensearch, "--boosts") as boosting:
        tab = boosting.search(window, "filter")
        assert order(tab) == engine_order[:8]
        boosting.bounce(tab, 3)
        assert order(tab)[0] != engine_order[0]


def test_the_manuals_code_is_the_examples():
    section = (ROOT / "docs/ranking.md").read_text().partition("## With OpenSearch")[2].partition("\n## ")[0]
    blocks = re.findall(r"```python\n(.*?)```", section, re.S)
    source = (EXAMPLE / "search.py").read_text()
    assert len(blocks) == 3
    assert all(block in source or textwrap.indent(block, "    ") in source for block in blocks)
    assert SNIPPET.partition("\n")[2] in (EXAMPLE / "layout.html").read_text()
