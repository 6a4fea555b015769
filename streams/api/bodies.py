"""Reads requests' bodies within bounds of size, time and total memory."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Final

from aiohttp import web

from streams.api.access import RefusedError
from streams.errors import BadRecordError, GoalstreamError

_TIMEOUT_S: Final = 30
_SLOW_AFTER_S: Final = 1
"""When memory is short, a body that has been arriving for this long is dropped to make room."""
_TOTAL_BYTES: Final = 80_000_000
_BYTES_A_REQUEST: Final = 128_000
"""What a request counts for beyond its body, which bounds their number too."""
_MOST_GZIP_MEMBERS: Final = 1000
_PACKED_BYTES_A_STEP: Final = 64 * 1024
_UNPACKED_BYTES_A_STEP: Final = 256 * 1024


@dataclass(eq=False, slots=True)
class _Share:
    """What one request holds of the total."""

    size: int = 0


class BodyReader:
    """Each kind of route has a reader of its own, so that senders of one kind cannot use up another's memory.

    The server must have aiohttp's own decompression turned off, because that runs before any key is checked.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._held_bytes = 0
        self._arriving: dict[_Share, tuple[float, asyncio.Timeout]] = {}
        """The start and the timeout of each unfinished body, oldest first."""

    @asynccontextmanager
    async def read(self, request: web.Request) -> AsyncIterator[bytes]:
        """Yields the body, decompressed. It counts towards the total until the block ends."""
        encoding = request.headers.get("Content-Encoding", "").strip().lower()
        if encoding in ("br", "zstd"):
            raise RefusedError(f"`Content-Encoding: {encoding}` is not supported: use gzip or deflate", 415)
        self._check_size(request.content_length or 0)
        share = _Share()
        try:
            self._reserve(share, _BYTES_A_REQUEST)
            body = await self._receive(request, share)
            if body and encoding in ("gzip", "deflate"):
                body = await self._decompress(body, encoding, share)
            yield body
        finally:
            self._release(share)

    async def _receive(self, request: web.Request, share: _Share) -> bytes:
        body = bytearray()
        try:
            # Most bodies arrive with their headers, and need no timer.
            async with asyncio.timeout(None if request.content.is_eof() else _TIMEOUT_S) as timeout:
                self._arriving[share] = (asyncio.get_running_loop().time(), timeout)
                while chunk := await request.content.readany():
                    self._check_size(len(body) + len(chunk))
                    self._reserve(share, len(chunk))
                    body += chunk
        except TimeoutError:
            raise RefusedError("the body did not arrive in time: send it again", 408) from None
        except (ConnectionError, web.RequestPayloadError):
            raise BadRecordError("the body is cut short, or its chunks are malformed") from None
        finally:
            self._arriving.pop(share, None)
        return bytes(body)

    async def _decompress(self, packed: bytes, encoding: str, share: _Share) -> bytes:
        """Works in short steps, so that it stops at the limit and lets other requests in between."""
        if encoding == "gzip":
            window = 16 + zlib.MAX_WBITS
        else:
            # Some clients send deflate without its zlib header.
            window = zlib.MAX_WBITS if packed[0] & 0x0F == zlib.DEFLATED else -zlib.MAX_WBITS
        body = bytearray()
        unread = memoryview(packed)
        for _ in range(_MOST_GZIP_MEMBERS):
            member = zlib.decompressobj(window)
            while not member.eof:
                step = unread[:_PACKED_BYTES_A_STEP]
                try:
                    chunk = member.decompress(step, _UNPACKED_BYTES_A_STEP)
                except zlib.error as error:
                    raise BadRecordError(f"the body is not valid {encoding}: {error}") from None
                if not (step or chunk or member.eof):
                    raise BadRecordError(f"the {encoding} body is cut short")
                unread = unread[len(step) - len(member.unused_data if member.eof else member.unconsumed_tail) :]
                self._check_size(len(body) + len(chunk))
                self._reserve(share, len(chunk))
                body += chunk
                if unread:
                    await asyncio.sleep(0)
            if not unread:
                return bytes(body)
        raise BadRecordError(f"the body has over {_MOST_GZIP_MEMBERS:,} {encoding} members", "too_large")

    def _check_size(self, size: int) -> None:
        if size > self._limit_bytes:
            raise BadRecordError(f"the body has over {self._limit_bytes:,} bytes", "too_large")

    def _reserve(self, share: _Share, size: int) -> None:
        while self._held_bytes + size > _TOTAL_BYTES:
            if not self._drop_slowest(share):
                raise GoalstreamError("too many requests are waiting: send this one again")
        share.size += size
        self._held_bytes += size

    def _release(self, share: _Share) -> None:
        self._held_bytes -= share.size
        share.size = 0

    def _drop_slowest(self, spared: _Share) -> bool:
        """Otherwise a few senders that stall could keep all others out until their timeouts."""
        now_s = asyncio.get_running_loop().time()
        oldest = next(iter(self._arriving), spared)
        if oldest is spared or now_s - self._arriving[oldest][0] < _SLOW_AFTER_S:
            return False
        _, timeout = self._arriving.pop(oldest)
        if not timeout.expired():
            timeout.reschedule(now_s)
        self._release(oldest)
        return True
