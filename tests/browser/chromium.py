"""Drives Chromium through its DevTools protocol.

Playwright makes every page believe that it is visible, and turns the back/forward cache off. Dwell depends on both.
"""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from itertools import count

from tests.servers import MissingProgramError, wait_until

CONTROL = 2
"""The protocol's number for that key."""


class ProtocolError(Exception):
    pass


def chromium_path():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        raise MissingProgramError("Chromium is missing: `sudo apt install chromium`")
    return path


class Chromium:
    def __init__(self, folder):
        options = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
        options += ["--disable-component-update", "--no-proxy-server", "--window-size=1200,900"]
        options += ["--no-sandbox"] * (os.geteuid() == 0)
        # Chromium reads commands from descriptor 3, and answers on descriptor 4.
        self._command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", chromium_path(), *options]
        self._command += ["--remote-debugging-pipe", f"--user-data-dir={folder}"]
        self._numbers = count(1)
        self._unread = b""
        self.events = []

    def __enter__(self):
        self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        return self

    def __exit__(self, *_):
        with self._process, suppress(ProtocolError):
            self.call("Browser.close")

    def call(self, method, session=None, **parameters):
        command = {"id": next(self._numbers), "method": method, "params": parameters}
        self._process.stdin.write(json.dumps(command | ({"sessionId": session} if session else {})).encode() + b"\0")
        while (message := self._read()).get("id") != command["id"]:
            self.events.append(message)
        if "error" in message:
            raise ProtocolError(message["error"])
        return message["result"]

    def _read(self):
        while b"\0" not in self._unread:
            if not (chunk := self._process.stdout.read(65536)):
                raise ProtocolError("Chromium has exited")
            self._unread += chunk
        message, self._unread = self._unread.split(b"\0", 1)
        return json.loads(message)


class Window:
    """A window with storage and a cache of its own."""

    def __init__(self, chromium):
        self.chromium = chromium
        self._context = {"browserContextId": chromium.call("Target.createBrowserContext")["browserContextId"]}
        self._known = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.chromium.call("Target.disposeBrowserContext", **self._context)

    def open(self, url):
        self.chromium.call("Target.createTarget", url="about:blank", **self._context)
        tab = self.new_tab("about:")
        tab.show()
        tab.go(url)
        return tab

    def new_tab(self, url_start="http"):
        """The tab that has just been opened, once it has loaded."""

        def unknown():
            targets = self.chromium.call("Target.getTargets")["targetInfos"]
            pages = [one for one in targets if one["type"] == "page" and self._context.items() <= one.items()]
            return [page["targetId"] for page in pages if page["targetId"] not in self._known]

        (target,) = wait_until(unknown, "a new tab")
        self._known.add(target)
        tab = Tab(self.chromium, target)
        tab.wait_for(f"document.readyState == 'complete' && location.href.startsWith({url_start!r})")
        return tab

    def set_cookie(self, url, name, value):
        self.chromium.call("Storage.setCookies", cookies=[{"url": url, "name": name, "value": value}], **self._context)

    def cookie_names(self):
        return {cookie["name"] for cookie in self.chromium.call("Storage.getCookies", **self._context)["cookies"]}


class AnyTab:
    """What a tab does in any browser. A subclass gives `run`, `navigate`, `press`, `activate`, `close` and `errors`."""

    def wait_for(self, script):
        def holds():
            # A page cannot be asked while it is being replaced.
            with suppress(ProtocolError):
                return self.run(script)

        return wait_until(holds, script, 30)

    def load(self, action):
        """Does something that leads to another page, or to the same one again, and waits for it."""
        mark = self.run("window.mark = Math.random()")
        action()
        self.wait_for(f"window.mark != {mark} && document.readyState == 'complete' && !document.hidden")

    def go(self, url):
        self.load(lambda: self.navigate(url))

    def follow(self, selector):
        self.load(lambda: self.click(selector))

    def back(self):
        self.load(lambda: self.run("setTimeout(() => history.back())"))

    def reload(self):
        self.load(lambda: self.run("setTimeout(() => location.reload())"))

    def click(self, selector, button="left", modifiers=0, times=1):
        x, y = self.wait_for(f"""(() => {{
            const element = document.querySelector({json.dumps(selector)});
            element.scrollIntoView({{block: "center"}});
            const box = element.getClientRects()[0];
            return [box.x + box.width / 2, box.y + box.height / 2];
        }})()""")
        # A page that has not been drawn yet takes no input.
        self.run("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        self.press(x, y, button, modifiers, times)

    def show(self):
        self.activate()
        self.wait_for("!document.hidden")


class Tab(AnyTab):
    def __init__(self, chromium, target):
        self._chromium = chromium
        self._target = target
        self._session = chromium.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        self.call("Runtime.enable")

    def call(self, method, **parameters):
        return self._chromium.call(method, self._session, **parameters)

    def run(self, script):
        outcome = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        if "exceptionDetails" in outcome:
            raise ProtocolError(outcome["exceptionDetails"])
        return outcome["result"].get("value")

    def navigate(self, url):
        self.call("Page.navigate", url=url)

    def press(self, x, y, button, modifiers, times):
        for number in range(1, times + 1):
            for kind in ("mousePressed", "mouseReleased"):
                mouse = {"x": x, "y": y, "button": button, "modifiers": modifiers, "clickCount": number}
                self.call("Input.dispatchMouseEvent", type=kind, **mouse)

    def activate(self):
        self._chromium.call("Target.activateTarget", targetId=self._target)

    def close(self):
        self._chromium.call("Target.closeTarget", targetId=self._target)

    def console(self):
        """The text of what the page has logged."""
        calls = self._events("Runtime.consoleAPICalled")
        return [" ".join(str(part.get("value", "")) for part in call["args"]).strip() for call in calls]

    def errors(self):
        return self._events("Runtime.exceptionThrown")

    def _events(self, method):
        self.run("0")
        ours = (event for event in self._chromium.events if event.get("sessionId") == self._session)
        return [event["params"] for event in ours if event.get("method") == method]
