"""Reads how an app is being ranked, and turns that into the boosts of its re-rank signals."""

from functools import lru_cache
from typing import Final

from models.ranking.experiment import held_out
from models.ranking.ordering import Booster
from models.ranking.ranker import RankerView
from models.ranking.settings import RankingSettings
from models.records import RerankSignal
from streams.state.schema import WEIGHTS_CODEC, Topology
from streams.state.store import Reader

NO_SWITCH: Final = "default"
"""In an app's own switch, this overrules the switch for every app, and leaves the mode to `--rerank`."""


def read_switch(own: bytes | None, of_every_app: bytes | None) -> str:
    return (own or of_every_app or b"").decode() or NO_SWITCH


@lru_cache(maxsize=64)
def read_ranker(stored: tuple[bytes | None, ...], settings: RankingSettings) -> tuple[RankerView, str]:
    """From the values at `Topology.ranker_addresses`: the weights, and the mode that is in force."""
    weights, own, of_every_app = stored
    switch = read_switch(own, of_every_app)
    return WEIGHTS_CODEC.read(weights) or RankerView(), settings.rerank if switch == NO_SWITCH else switch


@lru_cache(maxsize=64)
def read_booster(stored: tuple[bytes | None, ...], settings: RankingSettings) -> Booster | None:
    view, mode = read_ranker(stored, settings)
    return Booster(view.serving_weights()) if mode == "on" else None


def add_boosts(signal: RerankSignal, user: str, booster: Booster | None, holdout: float) -> None:
    if booster and not (holdout and held_out(signal.app, signal.session, user, holdout)):
        signal.boosts = booster.boosts(signal.urls, signal.domains)


class BoostReader:
    """What it reads of the store is good until `refresh`."""

    def __init__(self, store: Reader, topology: Topology, settings: RankingSettings) -> None:
        self._store = store
        self._topology = topology
        self._settings = settings
        self._boosters: dict[str, Booster | None] = {}

    def refresh(self) -> None:
        self._boosters.clear()

    def add_to(self, signal: RerankSignal, user: str) -> None:
        if signal.urls:
            if signal.app not in self._boosters:
                stored = self._store.fetch(self._topology.ranker_addresses(signal.app))
                self._boosters[signal.app] = read_booster(tuple(stored), self._settings)
            add_boosts(signal, user, self._boosters[signal.app], self._settings.holdout)
