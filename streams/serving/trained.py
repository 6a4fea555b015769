"""Models that are trained offline: kept in the store, and picked up by running servers."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Final, Generic, TypeVar

import msgspec

from models.keys import digest
from models.options import DAY
from streams.errors import GoalstreamError
from streams.stores.base import Address, Store, Write

M = TypeVar("M")
Fetch = Callable[[Sequence[Address]], Awaitable[list[bytes | None]]]

_KEEP_MS: Final = 3650 * DAY
_MODELS_IN_MEMORY: Final = 32


def version_address(kind: str, app: str, name: str) -> Address:
    return Address("shared", key=f"v:{digest(kind, app, name)}")


def _model_address(kind: str, app: str, name: str) -> Address:
    return Address("shared", key=f"m:{digest(kind, app, name)}")


def save_model(store: Store, kind: str, app: str, name: str, model: msgspec.Struct, wall_ms: int) -> str:
    """Replaces the model, and returns its version. That goes in last, so whoever sees it finds the model there."""
    raw = msgspec.msgpack.encode(model)
    version = digest(raw)[:12]
    for address, value in (
        (_model_address(kind, app, name), raw),
        (version_address(kind, app, name), version.encode()),
    ):
        store.put(Write(address.key, value, wall_ms, _KEEP_MS))
    return version


class _Formatted(msgspec.Struct):
    format: int


def decode_model(raw: bytes, kind: type[M], known_format: int) -> M:
    if (found := msgspec.msgpack.decode(raw, type=_Formatted).format) != known_format:
        raise GoalstreamError(
            f"a trained model has format {found} and this goalstream reads {known_format}: upgrade it"
        )
    return msgspec.msgpack.decode(raw, type=kind)


class TrainedModels(Generic[M]):
    """A request reads the small version along with whatever else it needs. The model is read when that changes."""

    def __init__(self, kind: str, fetch: Fetch, load: Callable[[bytes], M]) -> None:
        self._kind = kind
        self._fetch = fetch
        self._load = load
        self._loaded: dict[tuple[str, str], tuple[bytes, M]] = {}

    async def get(self, app: str, name: str, version: bytes | None) -> M | None:
        held = self._loaded.get((app, name))
        if held and held[0] == version:
            return held[1]
        raw = version and (await self._fetch([_model_address(self._kind, app, name)]))[0]
        if not (version and raw):
            return None
        if len(self._loaded) >= _MODELS_IN_MEMORY:
            self._loaded.clear()
        self._loaded[app, name] = version, self._load(raw)
        return self._loaded[app, name][1]
