"""The encoders that the settings name, with each app's trained towers as the store has them."""

from collections.abc import Sequence
from functools import cache

from models.ranking.encoders.base import Encoder, Xcode
from models.ranking.encoders.towers import ARCHITECTURES, MODEL_FORMAT, StoredTowers, TowerEncoder, restored, untrained
from streams.errors import GoalstreamError
from streams.state.schema import version_address
from streams.state.store import Address, Reader
from streams.state.trained import TrainedModels, decode_model


class Encoders:
    """Loads the named encoders for an app.

    `current` does it all with a blocking store. An asynchronous caller fetches `version_addresses`, then whatever is
    `stale`, gives that to `load`, and calls `of`.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(dict.fromkeys(names))
        for name in self.names:
            built_in(name)

    def version_addresses(self, app: str) -> list[Address]:
        return [version_address("encoder", app, name) for name in self.names if name in ARCHITECTURES]

    def stale(self, app: str, versions: Sequence[bytes | None]) -> list[tuple[str, bytes, Address]]:
        """The trained models that must be read before `of`."""
        trainable = [name for name in self.names if name in ARCHITECTURES]
        return [
            (name, version, address)
            for name, version in zip(trainable, versions, strict=True)
            if version and (address := _TRAINED.wanted(app, name, version))
        ]

    def load(self, app: str, stale: list[tuple[str, bytes, Address]], raws: Sequence[bytes | None]) -> None:
        for (name, version, _), raw in zip(stale, raws, strict=True):
            _TRAINED.load(app, name, version, raw)

    def of(self, app: str, versions: Sequence[bytes | None]) -> list[Encoder]:
        """The app's encoders. Towers that it has not trained are given untrained, and compare letter trigrams."""
        version_of = dict(zip((name for name in self.names if name in ARCHITECTURES), versions, strict=True))
        return [_TRAINED.get(app, name, version_of.get(name)) or built_in(name) for name in self.names]

    def current(self, app: str, store: Reader) -> list[Encoder]:
        addresses = self.version_addresses(app)
        versions = store.fetch(addresses) if addresses else []
        if stale := self.stale(app, versions):
            self.load(app, stale, store.fetch([address for _, _, address in stale]))
        return self.of(app, versions)


def _load_towers(raw: bytes, version: bytes) -> Encoder:
    model = decode_model(raw, StoredTowers, MODEL_FORMAT)
    return TowerEncoder(model.architecture, restored(model), version.decode())


# A process keeps one copy of each trained model, however many tasks it runs.
_TRAINED = TrainedModels("encoder", _load_towers)


@cache
def built_in(name: str) -> Encoder:
    if name == "xcode":
        return Xcode()
    if name in ARCHITECTURES:
        return TowerEncoder(name, untrained(name))
    kind, _, model = name.partition(":")
    if kind != "minilm":
        raise GoalstreamError(f"unknown encoder {name!r}: choose xcode, dssm, cdssm, minilm or minilm:MODEL")
    try:
        from streams.encoders.pretrained import DEFAULT_MODEL, Pretrained
    except ImportError:
        raise GoalstreamError('the minilm encoder needs an extra: pip install ".[minilm]" in the clone') from None
    return Pretrained(name, model or DEFAULT_MODEL)
