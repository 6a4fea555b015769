"""A shop for the tracker to run on, in front of a real `goalstream serve`, with clocks that a test can move on."""

import json
import re
import sys
import threading
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.running import serving
from tests.servers import QuietHandler, http_server, wait_until

SNIPPET = re.search(
    r"```html\n(<script data-src.*?)```", (Path(__file__).parents[2] / "docs/tracker.md").read_text(), re.S
)[1]
CLOCK_COOKIE = "ahead_ms"
_PAGE_CLOCK = f"""<script>
addEventListener("error", ({{ message }}) => (window.uncaught ??= []).push(message));
const trueNow = Date.now;
Date.now = () => trueNow() + Number(document.cookie.match(/{CLOCK_COOKIE}=(-?\\d+)/)?.[1] ?? 0);
</script>"""
_SERVER_WITH_CLOCK = """
import pathlib, time
true_ns = time.time_ns
time.time_ns = lambda: true_ns() + int(pathlib.Path("ahead_ms").read_text()) * 10**6
from streams.cli.main import main
main()
"""


def results(names, query="boots", link="", path="/p/", **attributes):
    """A list of results, whose links have the ids `a`, `b` and so on."""
    rows = "".join(f'<li data-goalstream-result="{n}"><a id="{n}" href="{path}{n}" {link}>Boot {n}</a>' for n in names)
    more = "".join(f" data-goalstream-{name}='{value}'" for name, value in attributes.items())
    return f'<ol data-goalstream-query="{query}"{more}>{rows}</ol>'


@contextmanager
def _answering(answer):
    """`answer` takes the request's handler, and gives a status, headers and a body, or None to hang up."""

    class Handler(QuietHandler):
        def do_GET(self):
            if reply := answer(self):
                status, headers, body = reply
                with suppress(ConnectionError):
                    self.send_response(status)
                    for name, value in headers.items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(body)

        def do_POST(self):
            self.do_GET()

    with http_server(Handler) as address:
        yield f"http://{address}"


class Site(ExitStack):
    """Pages under /p/ have the tracker, and those under /plain/ do not. The tracker reaches the server by a proxy."""

    def __init__(self, folder, *options):
        super().__init__()
        self._folder = folder
        self._clock_lock = threading.Lock()
        self._set_ahead(0)
        self.address = self.enter_context(_answering(self._page))
        self.proxy = self.enter_context(_answering(self._forward))
        program = (sys.executable, "-c", _SERVER_WITH_CLOCK)
        self.call = self.enter_context(serving(folder, *options, "--allow-origin", self.address, program=program))

    def start_test(self, window, app):
        self.window = window
        self.app = app
        self.pages = {}
        self.tag = self.snippet()
        self.fault = None
        """`503`, `lost reply` or `hang`."""
        self.posts = []
        """The events of each request that has reached the proxy."""
        self.skew_ms = 0
        self.skip(0)

    def snippet(self, attributes=""):
        """The manual's own."""
        ours = f'<script data-src="{self.proxy}/goalstream.js" data-app="{self.app}" {attributes}>'
        return re.sub(r"<script data-src.*?>", ours, SNIPPET)

    def open(self, body, path="/search"):
        self.pages[path] = body
        tab = self.window.open(self.address + path)
        self.loaded(tab)
        return tab

    def loaded(self, tab):
        tab.wait_for("goalstream.isLoaded")
        return tab

    def skip(self, seconds):
        """Time passes, for the browser and the server alike."""
        with self._clock_lock:
            self._set_ahead(self._ahead_ms + round(seconds * 1000))
            self.window.set_cookie(self.address, CLOCK_COOKIE, str(self._ahead_ms + self.skew_ms))

    def sent(self, kind):
        """The distinct events of one type that the tracker has posted."""
        distinct = {json.dumps(event): event for post in self.posts for event in post}
        return [event for event in distinct.values() if event["type"] == kind and event["app"] == self.app]

    def timeline(self, session):
        return self.call(f"/v1/inspect?app={self.app}&session={session}")[1].get("timeline", [])

    def expect(self, tab, *steps):
        """Waits until the tracker has nothing left to send, and the server has these searches and judged clicks."""
        session = tab.run("goalstream.session")

        def found():
            kept = (step for step in self.timeline(session) if step["type"] in ("impression", "click"))
            return tuple(f"{step['result']} {step['verdict']}" if "result" in step else step["query"] for step in kept)

        is_sent = "Object.keys(localStorage).every((key) => !key.includes('.event.'))"
        with suppress(AssertionError):
            wait_until(lambda: tab.run(is_sent) and found() == steps, steps, 45)
        assert found() == steps, self.timeline(session)
        assert tab.run(is_sent)
        assert not tab.errors(), tab.errors()

    def _set_ahead(self, ms):
        self._ahead_ms = ms
        (self._folder / "next").write_text(str(ms))
        (self._folder / "next").replace(self._folder / "ahead_ms")

    def _page(self, request):
        if request.path.startswith("/redirect/"):
            return 302, {"Location": request.path.replace("redirect", "p")}, b""
        page = self.pages.get(
            request.path, """<button onclick="goalstream.convert(); this.id = 'added'">Add</button>"""
        )
        tag = "" if request.path.startswith("/plain/") else self.tag
        html = f'<!doctype html><link rel="icon" href="data:,">{_PAGE_CLOCK}{tag}{page() if callable(page) else page}'
        return 200, {"Content-Type": "text/html; charset=utf-8"}, html.encode()

    def _forward(self, request):
        body = request.rfile.read(int(request.headers.get("Content-Length", 0))) or None
        fault = self.fault
        self.posts += [json.loads(body)] if body else []
        if fault == "hang":
            wait_until(lambda: self.fault != "hang", "the test to end")
            return None
        if fault == "503":
            return 503, {"Access-Control-Allow-Origin": self.address}, b"{}"
        passed = {name: request.headers[name] for name in ("Origin", "Accept-Encoding") if name in request.headers}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            # A request must not find one clock moved and the other not.
            with self._clock_lock:
                reply = direct.open(urllib.request.Request(self.call.address + request.path, body, passed))
        except urllib.error.HTTPError as error:
            reply = error
        except OSError:
            return None
        with reply:
            headers = {name: value for name, value in reply.headers.items() if name != "Transfer-Encoding"}
            return None if fault == "lost reply" else (reply.status, headers, reply.read())
