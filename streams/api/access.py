"""Who may do what: keys, their roles and their apps, and which web pages may call the API from a browser."""

import hashlib
import re
import socket
from collections.abc import Collection
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Final, Literal, NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from streams.errors import GoalstreamError
from streams.formats.native import DEFAULT_APP, OptionalName, text_of
from streams.settings import ServerSettings

Right = Literal["send", "read", "admin"]

_RIGHTS: Final[dict[str, tuple[Right, ...]]] = {
    "browser": ("send",),
    "send": ("send",),
    "read": ("read",),
    "search": ("send", "read"),
    "admin": ("send", "read", "admin"),
}
_LEAST_SECRET_CHARS: Final = 16
_NAMED_NETWORKS: Final = {
    "private": ["127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "::1", "fc00::/7"],
    "none": [],
}


class RefusedError(GoalstreamError):
    def __init__(self, reason: str, status: int = 403) -> None:
        super().__init__(reason)
        self.status = status


class Key(NamedTuple):
    role: str
    apps: tuple[str, ...] = ()
    """Empty for all."""

    def app(self, named: OptionalName) -> str:
        """The app that a request means, if this key has it."""
        app = text_of(named) or (self.apps[0] if len(self.apps) == 1 else DEFAULT_APP)
        if self.apps and app not in self.apps:
            raise RefusedError("this key is not for that `app`")
        return app

    def sees_everything(self) -> bool:
        return "read" in _RIGHTS.get(self.role, ()) and not self.apps


class Access:
    def __init__(self, settings: ServerSettings) -> None:
        self._keys = dict(map(_parsed, settings.key))
        if len(self._keys) < len(settings.key):
            raise GoalstreamError("two --key settings have the same secret")
        if not self._keys and not _is_loopback(settings.host):
            raise GoalstreamError(f"--host {settings.host} can be reached from other machines, so it needs --key")
        try:
            networks = [network for name in settings.trust_proxy for network in _NAMED_NETWORKS.get(name, [name])]
            self._proxies = [ip_network(network, strict=False) for network in networks]
        except ValueError as error:
            raise GoalstreamError(f"--trust-proxy: {error}") from None
        self._salt = hashlib.sha256(b"".join(sorted(self._keys))).digest()

    @property
    def has_keys(self) -> bool:
        return bool(self._keys)

    def require(self, request: web.Request, right: Right | None) -> Key:
        """The request's key. A route that needs no right is given one without any, if the request has none."""
        key = self._key(request)
        if right is None:
            return key or Key("")
        if key is None:
            raise RefusedError("this needs a valid key, as `Authorization: Bearer SECRET`", 401)
        if right not in _RIGHTS[key.role]:
            raise RefusedError(f"a {key.role} key may not {'administer' if right == 'admin' else right}")
        return key

    def _key(self, request: web.Request) -> Key | None:
        if not self._keys:
            return Key("admin")
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if scheme.casefold() == "bearer":
            return self._keys.get(_hashed(secret.strip()))
        # URLs end up in logs, so a key that is in one must be public anyway. UBI's clients can be given nothing but
        # a URL, so their routes also take a key that can only send.
        if "key" in request.match_info:
            key = self._keys.get(_hashed(request.match_info["key"]))
            return key if key and _RIGHTS[key.role] == ("send",) else None
        key = self._keys.get(_hashed(request.query.get("key", "")))
        return key if key and key.role == "browser" else None

    def client(self, request: web.Request) -> str:
        """Stands for the sender's address. One household has a whole IPv6 /64."""
        hops = ",".join([*request.headers.getall("X-Forwarded-For", ()), request.remote or ""]).split(",")
        while len(hops) > 1 and self._is_proxy(hops[-1]):
            hops.pop()
        return hashlib.blake2b(_network(hops[-1].strip()), key=self._salt, digest_size=8).hexdigest()

    def _is_proxy(self, hop: str) -> bool:
        try:
            return any(ip_address(hop.strip()) in network for network in self._proxies)
        except ValueError:
            return False


def _network(hop: str) -> bytes:
    try:
        address = ip_address(hop)
    except ValueError:
        return hop.encode(errors="replace")
    return (address.ipv4_mapped or address).packed[:8] if isinstance(address, IPv6Address) else address.packed


def _parsed(setting: str) -> tuple[bytes, Key]:
    role, _, rest = setting.partition(":")
    secret, limited, apps = rest.partition(":")
    names = tuple(filter(None, map(str.strip, apps.split(","))))
    if role not in _RIGHTS or (limited and not names):
        raise GoalstreamError(f"--key takes ROLE:SECRET or ROLE:SECRET:APP,APP, where ROLE is {', '.join(_RIGHTS)}")
    if len(secret) < _LEAST_SECRET_CHARS:
        raise GoalstreamError(
            f"a --key needs a secret of {_LEAST_SECRET_CHARS} characters or more: `openssl rand -hex 16`"
        )
    return _hashed(secret), Key(role, names)


def _hashed(secret: str) -> bytes:
    """Looking up the hash takes no longer for a guess that is nearly right."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def _is_loopback(host: str) -> bool:
    try:
        return all(ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError):
        return False


SCRIPT: Final = "/goalstream.js"

_KEY_IN_PATH: Final = re.compile(r"^/key/[^/]+/")
# Any other name could be a stranger's, pointed at this machine so that their page counts as ours.
_OWN_HOST: Final = re.compile(r"(?:(?:[\w-]+\.)*localhost|[\d.]+|\[[\da-f:.]+\])(?::\d+)?", re.I)


def origin_guard(allowed: Collection[str], has_keys: bool, event_paths: Collection[str]) -> Middleware:
    """Allowed pages may send events. No page from elsewhere may do anything else."""
    origins = {origin.rstrip("/").casefold() for origin in allowed}

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        origin = request.headers.get("Origin")
        path = _KEY_IN_PATH.sub("/key/{key}/", request.path)
        host_is_safe = has_keys or _OWN_HOST.fullmatch(request.host)
        if path == SCRIPT or (origin is None and path in event_paths):
            return await handler(request)
        if host_is_safe and (origin is None or origin.partition("://")[2] == request.host):
            reply = await handler(request)
            reply.headers["Cross-Origin-Resource-Policy"] = "same-origin"
            reply.headers["X-Content-Type-Options"] = "nosniff"
            return reply
        if origin is None:
            return web.json_response({"error": "without --key, the Host must be localhost or an address"}, status=403)
        if path not in event_paths or not origins & {origin.casefold(), "*"}:
            return web.json_response({"error": "this origin may not call this route; see --allow-origin"}, status=403)
        reply = web.Response(status=204) if request.method == "OPTIONS" else await handler(request)
        asked = request.headers.get("Access-Control-Request-Headers", "Content-Type")
        reply.headers.update(
            {"Access-Control-Allow-Origin": origin, "Access-Control-Allow-Headers": asked, "Vary": "Origin"}
        )
        reply.headers.update({"Access-Control-Allow-Methods": "POST", "Access-Control-Max-Age": "7200"})
        return reply

    return guard
