"""Layers as the cache keeps them: by digest, as an index and the few files that were asked for.

A layer's folder counts only with its seal, which is written last and holds a checksum of every other file. Whatever a
kill, a full disk or a bad sector leaves behind is therefore read again, never trusted.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from isal.isal_zlib import crc32

from .. import progress
from ..atomic import write_file
from ..errors import OverlayError
from ..locks import locked
from .documents import Descriptor
from .layer_index import Entry, LayerIndex, write_index
from .store import CorruptBlob, Store, stream_file, verified
from .streams import in_background, inflate, matching_diff_id
from .tar import DamagedTar, TarReader

_INDEX, _SEAL, _DOWNLOAD = "index.sqlite", "seal.json", "download.partial"

Chunk = TypeVar("Chunk", bytes, memoryview)


@dataclass(frozen=True)
class Interest:
    """Which files to keep while a layer streams past, by path and size. Any other costs a second pass."""

    in_index: Callable[[bytes, int], bool]
    on_disk: Callable[[bytes, int], bool]


class CachedLayer:
    def __init__(self, cache: Path, store: Store, blob: Descriptor, diff_id: str, interest: Interest) -> None:
        self._folder = cache / "layers-v1" / blob.hex
        self._store, self._blob, self._diff_id, self._interest = store, blob, diff_id, interest
        self.index = LayerIndex(self._sealed_file(_INDEX))

    def read(self, entry: Entry) -> bytes:
        content = self.index.content(entry)
        return self.extract(entry).read_bytes() if content is None else content

    def extract(self, entry: Entry) -> Path:
        """The entry's content as a file in the cache, to be read and not changed."""
        return self._sealed_file(_file_name(entry.position))

    def _sealed_file(self, name: str) -> Path:
        if not self._is_sound(name):
            with locked(self._folder / "lock", f"reading the layer {self._blob.hex[:12]}"):
                if not self._is_sound(name):
                    self._scan_or_explain(name)
        return self._folder / name

    def _is_sound(self, name: str) -> bool:
        try:
            return name in (sealed := self._seal()) and sealed[name] == _checksum(stream_file(self._folder / name))
        except FileNotFoundError:
            return False

    def _seal(self) -> dict[str, int]:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            seal = json.loads((self._folder / _SEAL).read_bytes())
            if seal["diff_id"] == self._diff_id:
                return dict(seal["crc32"])
        return {}

    def _scan_or_explain(self, wanted: str) -> None:
        download = self._folder / _DOWNLOAD
        resumed = download.exists()
        try:
            self._scan(wanted)
        except (DamagedTar, CorruptBlob) as error:
            download.unlink(missing_ok=True)
            if resumed:
                return self._scan_or_explain(wanted)  # the fault may have been in the part that we had kept
            if isinstance(error, CorruptBlob):
                raise
            raise OverlayError(
                f"The layer {self._blob.digest} of {self._store.reference} is corrupt or unsafe: {error}.",
                "Try again; if it happens again, repair that copy of the image or use another.",
            ) from error
        except sqlite3.Error as error:
            raise OverlayError(
                f"Cannot write to the cache in {self._folder}: {error}.",
                "Free some space, or set TRTLLM_OVERLAY_CACHE to another folder.",
            ) from error
        finally:
            for leftover in self._folder.glob("*.new"):
                leftover.unlink()
        download.unlink(missing_ok=True)

    def _scan(self, wanted: str) -> None:
        checksums = {}

        def collect(position: int, path: bytes, size: int, archive: TarReader) -> bytes | None:
            if self._interest.in_index(path, size):
                return b"".join(archive.content())
            if self._interest.on_disk(path, size) or (wanted != _INDEX and wanted == _file_name(position)):
                name = _file_name(position)
                checksums[name] = _checksum(_written_to(self._folder / f"{name}.new", "wb", archive.content()))
            return None

        (index := self._folder / f"{_INDEX}.new").unlink(missing_ok=True)
        with progress.transfer(f"Reading layer {self._blob.hex[:12]}", self._blob.size) as advance:
            download = verified(self._download(advance), self._blob, self._store.reference.name)
            # Only the thread that reads a stream may close it; the inner one closes when that thread drops it.
            with closing(in_background(matching_diff_id(inflate(in_background(download)), self._diff_id))) as inflated:
                write_index(index, TarReader(inflated), collect)
        checksums[_INDEX] = _checksum(stream_file(index))
        for name in checksums:
            (self._folder / f"{name}.new").replace(self._folder / name)
        seal = {"diff_id": self._diff_id, "crc32": self._seal() | checksums}
        write_file(self._folder / _SEAL, json.dumps(seal).encode())

    def _download(self, advance: progress.Advance) -> Iterator[bytes]:
        """The blob. What a registry sends is kept until the layer is sealed, so that the next run can resume."""
        partial, offset = self._folder / _DOWNLOAD, 0
        for chunk in stream_file(partial) if partial.exists() else ():
            offset += len(chunk)
            advance(len(chunk))
            yield chunk
        chunks = self._store.stream_blob(self._blob, offset)
        for chunk in _written_to(partial, "ab", chunks) if self._store.reference.registry else chunks:
            advance(len(chunk))
            yield chunk


def _file_name(position: int) -> str:
    return f"{position}.file"


def _written_to(path: Path, mode: str, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    with path.open(mode) as file:
        for chunk in chunks:
            file.write(chunk)
            yield chunk


def _checksum(chunks: Iterable[bytes | memoryview]) -> int:
    value = 0
    for chunk in chunks:
        value = crc32(chunk, value)
    return value
