"""Ways to run goalstream in a test, and to read what it gave."""

import asyncio
import json
import subprocess
import sys
import urllib.error
import urllib.request
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from models.events import NEVER
from models.records import OUTPUTS, Source
from streams.embedded import Pipeline, open_store
from streams.serving.insights import Insights
from streams.serving.requests import GROUP_REQUEST, RERANK_REQUEST
from streams.settings import PipelineSettings
from tests.events import DAY, at
from tests.servers import Program, free_ports

GOALSTREAM = str(Path(sys.executable).with_name("goalstream"))


class Outputs(defaultdict):
    """Records as JSON values, by output."""

    def __init__(self):
        super().__init__(list)

    @classmethod
    def of_folder(cls, folder):
        outputs = cls()
        for name in OUTPUTS:
            outputs[name] = [json.loads(line) for line in (folder / f"{name}.jsonl").read_bytes().splitlines()]
        return outputs

    def add(self, records):
        for record in records:
            self[record.output].append(msgspec.to_builtins(record))

    def feedback(self):
        """Each feedback session's highest version, without that number or the clock, which may differ between runs."""
        records = sorted(self["feedback-sessions"], key=lambda record: record["version"])
        latest = {record["id"]: {**record, "time": None, "version": None} for record in records}
        return {name: record for name, record in latest.items() if record["results"]}

    def counters(self):
        """Each session's highest version."""
        signals = sorted(self["rerank-signals"], key=lambda signal: signal["version"])
        return {(signal["app"], signal["session"]): (signal["urls"], signal["domains"]) for signal in signals}


class Embedded(ExitStack):
    def __init__(self, settings=None, folder=None, learns=True):
        super().__init__()
        self.pipeline = Pipeline(
            self.enter_context(open_store(folder, settings)), settings or PipelineSettings(), learns
        )
        self.insights = Insights(self.pipeline.service)
        self.outputs = Outputs()
        self.wall_ms = at(3650 * DAY)
        self.pipeline.store.wall_ms = lambda: self.wall_ms

    @property
    def counts(self):
        return self.pipeline.counts

    @property
    def clock_ms(self):
        return self.pipeline.sessions.stage.clock_ms

    @property
    def open_sessions(self):
        return self.pipeline.sessions.stage.table.open

    def send(self, *events, source=None):
        raws = [event if isinstance(event, bytes) else json.dumps(event).encode() for event in events]
        with self.pipeline.transaction():
            self.outputs.add(
                self.pipeline.feed([(source or Source("test", n), raw) for n, raw in enumerate(raws, 1)], self.wall_ms)
            )
        return self

    def wait(self, seconds):
        self.wall_ms += seconds * 1000
        with self.pipeline.transaction():
            self.outputs.add(self.pipeline.tick(self.wall_ms))
        return self

    def finish(self):
        with self.pipeline.transaction():
            self.pipeline.close(NEVER, self.outputs.add)
        return self

    def urls(self, session="s"):
        """A session's published counters, as (sat, unsat)."""
        urls, _ = self.outputs.counters()["default", session]
        return {name: (count["sat"], count["unsat"]) for name, count in urls.items()}

    def goals(self, query, app="default"):
        return _answer(self.pipeline.service.goals(app, query))

    def session(self, session, app="default"):
        return _answer(self.pipeline.service.session(app, session))

    def history(self, query):
        return _answer(self.insights.history("default", query))

    def overview(self, app="default"):
        return _answer(self.insights.overview(app))

    def group(self, **body):
        return _answer(self.pipeline.service.group(GROUP_REQUEST.decode(json.dumps(body))))

    def rerank(self, **body):
        return _answer(self.pipeline.service.rerank(RERANK_REQUEST.decode(json.dumps(body))))


def _answer(question):
    return msgspec.to_builtins(asyncio.run(question))


def goalstream(*arguments, check=True, **options):
    done = subprocess.run([GOALSTREAM, *map(str, arguments)], capture_output=True, text=True, **options)
    assert not (check and done.returncode), done.stderr
    return done


@contextmanager
def serving(folder, *options, command="serve", program=(GOALSTREAM,)):
    """Runs `goalstream serve`. Yields call(path, body, headers), which gives the status and the reply."""
    (port,) = free_ports(1)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(path, body=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            reply = direct.open(urllib.request.Request(call.address + path, data, headers or {}), timeout=30)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            is_json = reply.headers.get_content_type() == "application/json"
            return reply.status, json.load(reply) if is_json else reply.read().decode()

    call.address = f"http://127.0.0.1:{port}"
    with Program([*program, command, "--port", port, *options], folder / "serve.log", port) as server:
        call.server = server
        call.process = server.process
        yield call
