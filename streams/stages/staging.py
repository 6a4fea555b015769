"""Imported state waits in the store, in parts, until the tasks that will own it take it in."""

from collections.abc import Iterator
from typing import Final

import msgspec

from streams.errors import GoalstreamError
from streams.stages.orders import Import
from streams.stores.base import Address, Reader

Part = list[tuple[str, bytes]]
"""Keys and values."""

_MANIFEST: Final = msgspec.msgpack.Decoder(dict[str, int])
_PART: Final = msgspec.msgpack.Decoder(Part)


def manifest_key(import_id: str) -> str:
    """Holds each task's number of parts."""
    return f"x:{import_id}"


def part_key(import_id: str, task: str, number: int) -> str:
    return f"x:{import_id}:{task}:{number}"


def staged(store: Reader, order: Import, task: str) -> Iterator[Part] | None:
    """None if the import has expired, or was made into a store that has since been lost."""
    (manifest,) = store.fetch([Address("shared", key=manifest_key(order.id))])
    if manifest is None:
        return None
    return (_part(store, part_key(order.id, task, n)) for n in range(_MANIFEST.decode(manifest).get(task, 0)))


def _part(store: Reader, key: str) -> Part:
    (raw,) = store.fetch([Address("shared", key=key)])
    if raw is None:
        raise GoalstreamError(
            f"part of an import has gone from the store: delete {key.rsplit(':', 2)[0]} and repeat it"
        )
    return _PART.decode(raw)
