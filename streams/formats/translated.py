"""What a record in another format amounts to."""

from dataclasses import dataclass

from models.sessions.ubi import UbiRecord
from streams.formats.native import EventIn
from streams.formats.validate import Item, SessionEvent


@dataclass(slots=True)
class Translated:
    app: str
    topic: str = "clicks"
    """The input that it travels on."""
    event: SessionEvent | Item | None = None
    search: str = ""
    ubi: UbiRecord | None = None
    """For the join stage, under the id `search`."""
    user: str = ""
    hint: Item | None = None
    """Text that it happens to carry, for use if the catalogue has none."""
    skipped: str = ""
    """The name of its action, if that means nothing to us."""
    unusable_ids: int = 0
    written: EventIn | None = None
    """As one of our events, if it is exactly one."""
