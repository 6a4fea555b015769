"""What users can set about re-ranking."""

from dataclasses import dataclass
from typing import Final

from models.options import SECOND, setting

MODES: Final = ("on", "shadow", "off")


@dataclass(frozen=True, slots=True)
class RankingSettings:
    rerank: str = setting("on", "In shadow, replies keep the engine's order and say what ours would be.", choices=MODES)
    max_move: int = setting(1000, "No result moves more places than this. No list is longer than the default.")
    stock_field: str = setting("in_stock", "A result whose field of this name is false or 0 is never moved up.")
    holdout: float = setting(
        0.0, "The share of users, or else of sessions, that keep the engine's order, to compare with.", most=1
    )
    encoder: tuple[str, ...] = setting((), "Adds semantic features: xcode, dssm, cdssm, minilm or minilm:MODEL.")
    unseen_text: str = setting(
        "estimate",
        "What a request does with text that minilm has not yet met in the stream.",
        choices=("estimate", "encode"),
    )
    example_every_ms: int = setting(
        2 * SECOND, "Beyond 1,000 clicked pages of an app a day, the ranker learns from one this often."
    )
