"""Models that are trained offline: kept in the store, and picked up by running servers."""

from collections.abc import Callable
from typing import Final, Generic, TypeVar

import msgspec

from models.keys import digest
from streams.errors import GoalstreamError
from streams.state.schema import model_address, version_address
from streams.state.store import Address, Store, Write

M = TypeVar("M")

_MODELS_IN_MEMORY: Final = 32


def save_model(store: Store, kind: str, app: str, name: str, model: msgspec.Struct) -> str:
    """Replaces the model, and returns its version. That goes in last, so whoever sees it finds the model there."""
    raw = msgspec.msgpack.encode(model)
    version = digest(raw)[:12]
    for address, value in (
        (model_address(kind, app, name), raw),
        (version_address(kind, app, name), version.encode()),
    ):
        store.put(Write(address.key, value))
    return version


class _Formatted(msgspec.Struct):
    format: int


def decode_model(raw: bytes, kind: type[M], known_format: int) -> M:
    if (found := msgspec.msgpack.decode(raw, type=_Formatted).format) != known_format:
        raise GoalstreamError(
            f"a trained model has format {found} and this goalstream reads {known_format}: upgrade it"
        )
    return msgspec.msgpack.decode(raw, type=kind)


def copies(store: Store, kind: str, app: str, name: str) -> list[Write]:
    """What would put this model into another store."""
    addresses = [model_address(kind, app, name), version_address(kind, app, name)]
    return [Write(address.key, raw) for address, raw in zip(addresses, store.fetch(addresses), strict=True) if raw]


class TrainedModels(Generic[M]):
    """A reader fetches the small version along with whatever else it needs, and the model only when that changes."""

    def __init__(self, kind: str, load: Callable[[bytes, bytes], M]) -> None:
        """`load` takes a stored model and its version."""
        self._kind = kind
        self._load = load
        self._loaded: dict[tuple[str, str], tuple[bytes, M]] = {}

    def get(self, app: str, name: str, version: bytes | None) -> M | None:
        held = self._loaded.get((app, name))
        return held[1] if held and held[0] == version else None

    def wanted(self, app: str, name: str, version: bytes) -> Address | None:
        """Where the model is, unless this version is in memory."""
        return None if self.get(app, name, version) else model_address(self._kind, app, name)

    def load(self, app: str, name: str, version: bytes, raw: bytes | None) -> None:
        if len(self._loaded) >= _MODELS_IN_MEMORY:
            del self._loaded[next(iter(self._loaded))]
        if raw:
            self._loaded[app, name] = version, self._load(raw, version)
