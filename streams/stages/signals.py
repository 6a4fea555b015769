"""The sessions stage's work for ranking: boosts for signals, and encodings of what a session has done."""

from functools import lru_cache
from typing import Final

import msgspec

from models.events import Text
from models.ranking.controls import Booster, held_out
from models.ranking.encoders.base import Encoder, EncoderInput, Role, embedding_key
from models.ranking.features import FEATURES
from models.ranking.ranker import RankerView
from models.ranking.settings import RankingSettings
from models.records import RerankSignal
from models.session.session import Session
from streams.encoders.library import Encoders
from streams.stages.texts import TextReader
from streams.stages.topology import Topology, switch_address
from streams.stores.base import Address, Reader

_RANKER_VIEW: Final = msgspec.msgpack.Decoder(RankerView)
_ENCODINGS_A_SESSION: Final = 64


def ranker_addresses(topology: Topology, app: str) -> list[Address]:
    return [topology.weights_address(app), switch_address(app)]


def read_ranker(raw: bytes | None, switch: bytes | None, settings: RankingSettings) -> tuple[RankerView, str]:
    """The weights, and the mode: the operator's switch if it is set, or else the setting."""
    return _RANKER_VIEW.decode(raw) if raw else RankerView(), switch.decode() if switch else settings.rerank


def booster_for(view: RankerView, mode: str) -> Booster | None:
    return Booster(view.serving_weights(FEATURES)) if mode == "on" else None


@lru_cache(maxsize=64)
def _stored_booster(raw: bytes | None, switch: bytes | None, settings: RankingSettings) -> Booster | None:
    return booster_for(*read_ranker(raw, switch, settings))


def add_boosts(signal: RerankSignal, booster: Booster | None, holdout: float) -> None:
    if booster and not held_out(signal.app, signal.session, holdout):
        signal.boosts = booster.boosts(signal.urls, signal.domains)


class SignalWork:
    """What it reads of the store is good until `refresh`."""

    def __init__(self, store: Reader, topology: Topology, settings: RankingSettings, texts: TextReader) -> None:
        self._store = store
        self._topology = topology
        self._settings = settings
        self._texts = texts
        self._library = Encoders(settings.encoder)
        self._boosters: dict[str, Booster | None] = {}
        self._encoders: dict[str, list[Encoder]] = {}

    def refresh(self) -> None:
        self._boosters.clear()
        self._encoders.clear()

    def boost(self, signals: list[RerankSignal]) -> None:
        boosters, holdout = self._boosters, self._settings.holdout
        for signal in signals:
            if signal.urls:
                if signal.app not in boosters:
                    raw, switch = self._store.fetch(ranker_addresses(self._topology, signal.app))
                    boosters[signal.app] = _stored_booster(raw, switch, self._settings)
                add_boosts(signal, boosters[signal.app], holdout)

    def encode(self, session: Session) -> None:
        """Encodes the session's latest queries and clicked results, so that no request has to."""
        state, visit = session.state, session.timeline.current()
        if visit is None:
            return
        if state.app not in self._encoders:
            self._encoders[state.app] = self._library.current(state.app, self._store)
        kept: dict[int, bytes] = {}
        for encoder in self._encoders[state.app]:
            for listing in visit.listings[-_ENCODINGS_A_SESSION:]:
                shown = listing.impression
                wanted: list[tuple[Role, str, int]] = [("query", shown.query, -1)]
                wanted += [("result", joined.click.result, joined.position) for joined in listing.clicks]
                for role, name, position in wanted[:_ENCODINGS_A_SESSION]:
                    key = embedding_key(encoder, role, name)
                    if key in (known := state.encodings or {}):
                        kept[key] = known[key]
                        continue
                    text = (
                        Text(name)
                        if role == "query"
                        else self._texts.texts(state.app, shown, [position]).get(position, Text())
                    )
                    kept[key] = encoder.quantised(
                        EncoderInput.of(name * (role == "result"), text.title, text.snippet), role
                    )
        state.encodings = kept
