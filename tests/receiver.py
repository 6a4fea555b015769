"""A webhook on loopback."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

from tests.servers import QuietHandler, http_server


@contextmanager
def receiver(status=200):
    """Yields its `url`, the `tries` it has seen and the bodies `taken`. Its `status` can be changed."""
    hook = SimpleNamespace(status=status, tries=0, taken=[])

    class Handler(QuietHandler):
        def do_POST(self):
            body, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), hook.status
            hook.tries += 1
            hook.taken += [body] * (status == 200)
            self.send_response(status)
            self.end_headers()

    with http_server(Handler) as address:
        hook.url = f"http://{address}/secret-path"
        yield hook
