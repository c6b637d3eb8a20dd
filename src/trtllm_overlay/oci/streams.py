"""Turn a compressed layer into its tar stream, with download, hashing and inflating side by side."""

import hashlib
import io
import itertools
import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING

from .store import CHUNK_BYTES
from .tar import DamagedTar

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

QUEUED_CHUNKS = 8
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


def in_background(chunks: Iterable[bytes]) -> Generator[bytes, None, None]:
    """Produce the chunks in another thread, a few ahead of the consumer."""
    ready: queue.Queue[bytes | BaseException | None] = queue.Queue(QUEUED_CHUNKS)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            for chunk in chunks:
                if abandoned.is_set():
                    return
                ready.put(chunk)
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=produce, daemon=True).start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        abandoned.set()
        while not ready.empty():  # frees a producer that waits for room
            ready.get()


def inflate(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """By content, as Docker does: media types are often wrong. No piece is larger than a chunk."""
    chunks = iter(chunks)
    start = b""
    while len(start) < len(_ZSTD) and (chunk := next(chunks, None)) is not None:
        start += chunk
    chunks = itertools.chain([start], chunks)
    if start.startswith(_GZIP):
        return _gunzip(chunks)
    return _unzstd(chunks) if start.startswith(_ZSTD) else chunks


def matching_diff_id(chunks: Iterable[bytes], diff_id: str) -> Iterator[bytes]:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
        yield chunk
    if f"sha256:{hasher.hexdigest()}" != diff_id:
        raise DamagedTar("its content does not match the diff_id in the image's config")


def _gunzip(chunks: Iterator[bytes]) -> Iterator[bytes]:
    from isal import igzip_lib

    member = None
    try:
        for chunk in chunks:
            while chunk or (member and not member.needs_input):
                member = member or igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
                yield member.decompress(chunk, CHUNK_BYTES)
                chunk, member = (member.unused_data, None) if member.eof else (b"", member)
    except igzip_lib.IsalError as error:  # type: ignore[misc]  # its stub is wrong
        raise DamagedTar(f"it cannot be inflated ({error})") from error
    if member:
        raise DamagedTar("its gzip stream ends early")


def _unzstd(chunks: Iterator[bytes]) -> Iterator[bytes]:
    import zstandard

    source = io.BufferedReader(_ChunkFile(chunks))
    try:
        reader = zstandard.ZstdDecompressor().stream_reader(source, CHUNK_BYTES, read_across_frames=True)
        yield from iter(lambda: reader.read(CHUNK_BYTES), b"")
    except zstandard.ZstdError as error:
        raise DamagedTar(f"it cannot be inflated ({error})") from error


class _ChunkFile(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        target = memoryview(buffer)
        count = min(len(target), len(self._rest))
        target[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
