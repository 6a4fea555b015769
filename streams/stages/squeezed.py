"""Large stored values are compressed: a query's state names the same results many times."""

from typing import Final, Generic, TypeVar

import msgspec
from cramjam import zstd

from streams.stages.base import pack

T = TypeVar("T")

_PLAIN_BYTES: Final = 4000
_MAGIC: Final = b"\x28\xb5\x2f\xfd"
"""No MessagePack array or map starts so."""


def squeeze(value: object) -> bytes:
    raw = pack(value)
    return raw if len(raw) <= _PLAIN_BYTES else bytes(zstd.compress(raw, 1))


class Unsqueezer(Generic[T]):
    def __init__(self, decoder: msgspec.msgpack.Decoder[T]) -> None:
        self._decoder = decoder

    def decode(self, stored: bytes) -> T:
        return self._decoder.decode(bytes(zstd.decompress(stored)) if stored.startswith(_MAGIC) else stored)
