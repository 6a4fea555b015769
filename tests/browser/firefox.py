"""Drives Firefox through Marionette, its own protocol. Playwright can drive only a Firefox that it has patched."""

import json
import shutil
import socket
from contextlib import ExitStack
from itertools import count

from tests.browser.chromium import AnyTab, ProtocolError
from tests.servers import MissingProgramError, Program, free_ports, wait_until

_BUTTONS = {"left": 0, "middle": 1, "right": 2}
_CONTROL_KEY = "\ue009"


class Firefox(ExitStack):
    def __init__(self, folder):
        super().__init__()
        if not (path := shutil.which("firefox-esr") or shutil.which("firefox")):
            raise MissingProgramError("Firefox is missing: `sudo apt install firefox-esr`")
        (self._port,) = free_ports(1)
        # A proxy that nothing answers keeps Firefox's own services off the network. It never applies to loopback.
        preferences = {"marionette.port": self._port, "network.proxy.type": 1, "browser.startup.page": 0}
        for scheme in ("http", "ssl"):
            preferences |= {f"network.proxy.{scheme}": "127.0.0.1", f"network.proxy.{scheme}_port": free_ports(1)[0]}
        lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in preferences.items()]
        (folder / "user.js").write_text("\n".join(lines))
        self._program = Program([path, "--headless", "--marionette", "--profile", folder], folder / "log", self._port)
        self._numbers = count(1)

    def __enter__(self):
        self.enter_context(self._program)
        connection = self.enter_context(socket.create_connection(("127.0.0.1", self._port), 60))
        self._stream = self.enter_context(connection.makefile("rwb"))
        self._read()
        self.call("NewSession", pageLoadStrategy="none")
        (self.first_tab,) = self.call("GetWindowHandles")
        return self

    def call(self, command, **parameters):
        body = json.dumps([0, next(self._numbers), f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%b" % (len(body), body))
        self._stream.flush()
        _, _, error, reply = self._read()
        if error:
            raise ProtocolError(error)
        return reply

    def _read(self):
        size = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(size)))


class FirefoxWindow:
    """Its tabs are closed after each test. The first tab stays, to set cookies."""

    def __init__(self, firefox):
        self._firefox = firefox
        self._first = FirefoxTab(firefox, firefox.first_tab)
        self._known = {firefox.first_tab}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for handle in set(self._firefox.call("GetWindowHandles")) - {self._firefox.first_tab}:
            FirefoxTab(self._firefox, handle).close()
        self._first.run("localStorage.clear()")

    def open(self, url):
        self._first.call("NewWindow", type="tab")
        tab = self.new_tab("about:")
        tab.show()
        tab.go(url)
        return tab

    def new_tab(self, url_start="http"):
        (handle,) = wait_until(lambda: set(self._firefox.call("GetWindowHandles")) - self._known, "a new tab")
        self._known.add(handle)
        tab = FirefoxTab(self._firefox, handle)
        tab.wait_for(f"document.readyState == 'complete' && location.href.startsWith({url_start!r})")
        return tab

    def set_cookie(self, url, name, value):
        if not self._first.run("location.href").startswith(url):
            self._first.show()
            self._first.go(f"{url}/plain/cookies")
        self._first.run(f"document.cookie = '{name}={value}; path=/'")

    def cookie_names(self):
        return {cookie["name"] for cookie in self._first.call("GetCookies")}


class FirefoxTab(AnyTab):
    def __init__(self, firefox, handle):
        self._firefox = firefox
        self._handle = handle

    def call(self, command, **parameters):
        self._firefox.call("SwitchToWindow", handle=self._handle, focus=False)
        return self._firefox.call(command, **parameters)

    def run(self, script):
        return self.call("ExecuteScript", script="return window.eval(arguments[0])", args=[script])["value"]

    def navigate(self, url):
        self.call("Navigate", url=url)

    def press(self, x, y, button, modifiers, times):
        clicks = [{"type": kind, "button": _BUTTONS[button]} for kind in ("pointerDown", "pointerUp")] * times
        mouse = [{"type": "pointerMove", "x": round(x), "y": round(y)}, *clicks]
        keys = [{"type": "keyDown", "value": _CONTROL_KEY}] * bool(modifiers)
        devices = [{"type": "key", "id": "keys", "actions": keys}, {"type": "pointer", "id": "mouse", "actions": mouse}]
        self.call("PerformActions", actions=devices)
        self.call("ReleaseActions")

    def activate(self):
        self._firefox.call("SwitchToWindow", handle=self._handle, focus=True)

    def close(self):
        self.call("CloseWindow")

    def errors(self):
        return self.run("window.uncaught ?? []")
