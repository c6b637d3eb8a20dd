"""Seeded bytes that compress about as well as an image of machine code and source does."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy

CHUNK_BYTES = 4 << 20
# Bytes in for each byte out of gzip. NVIDIA's image is reported at 55 GB on disk for 20 GB compressed.
RATIO = 2.5


@dataclass(frozen=True)
class File:
    path: str
    size: int
    chunks: Iterable[bytes | memoryview]

    @classmethod
    def of(cls, path: str, content: bytes) -> "File":
        return cls(path, len(content), [content])


class Content:
    """Files are slices of one pool. Deflate looks back only 32 KiB, so it cannot tell."""

    def __init__(self, seed: int) -> None:
        generator = numpy.random.default_rng(seed)
        words = generator.integers(0, 256, (4096, 8), dtype=numpy.uint8)
        chosen = generator.zipf(1.19, 4 << 20) % len(words)
        self._binary = memoryview(words[chosen].tobytes())
        letters = words % 26 + ord("a")
        letters[:, -1] = ord(" ")
        self._text = letters[chosen[: 1 << 19]].tobytes()
        self._random = random.Random(seed)

    def library(self, path: str, size: int) -> File:
        starts = range(0, size, CHUNK_BYTES)
        return File(path, size, [self._slice(min(CHUNK_BYTES, size - start)) for start in starts])

    def small_files(self, folder: str, count: int) -> Iterator[File]:
        """One in six is Python; the others pass for headers."""
        for number in range(count):
            size = min(int(self._random.lognormvariate(8, 1)), 200_000)
            start = self._random.randrange(len(self._text) - size)
            path = f"{folder}/part_{number // 400}/group_{number // 20 % 20}/file_{number}"
            yield File.of(path + (".h" if number % 6 else ".py"), b"# " + self._text[start : start + size] + b"\n")

    def _slice(self, size: int) -> memoryview:
        start = self._random.randrange(len(self._binary) - size)
        return self._binary[start : start + size]
