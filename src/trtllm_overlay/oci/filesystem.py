"""A stack of layers seen as a container sees it. Layers are opened from the top, only as far as a question needs."""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import OverlayError
from .layer_cache import CachedLayer
from .layer_index import IMPLIED, OPAQUE, WHITEOUT, Entry, LayerIndex
from .tar import FILE, HARDLINK, SYMLINK

MAX_LINK_HOPS = 40
_REBUILD = "Use another base, or flatten this one first (`crane flatten`)."


@dataclass(frozen=True)
class Node:
    entry: Entry
    # 0 is the top layer.
    depth: int


@dataclass(frozen=True)
class _Sighting:
    """What one layer says about a path."""

    entry: Entry | None
    hides_lower: bool
    hides_lower_children: bool


@dataclass(frozen=True)
class Filesystem:
    """Paths have no leading slash. `open_layer` takes a depth, and should remember its results."""

    open_layer: Callable[[int], CachedLayer]
    depths: range

    def top(self, count: int) -> "Filesystem":
        return replace(self, depths=self.depths[:count])

    def lstat(self, path: str) -> Node | None:
        """The entry at a path that has no symlink among its folders. A hard link shows as its file."""
        found = None
        for depth, sighting in self._sightings(path):
            if (entry := sighting.entry) and found is None:
                found = self._through_hard_links(Node(entry, depth))
            elif entry and entry.kind == SYMLINK:
                raise OverlayError(
                    f"A layer writes below /{path}, a symlink in a lower layer; runtimes disagree on the result.",
                    _REBUILD,
                )
            if sighting.hides_lower or (entry and entry.kind != IMPLIED):
                break
        return found

    def realpath(self, path: str) -> str:
        """With symlinks resolved inside the image's root. Parts that do not exist are kept."""
        resolved, pending, hops = "", path.split("/"), 0
        while pending:
            part = pending.pop(0)
            if part in ("", ".", ".."):
                resolved = posixpath.dirname(resolved) if part == ".." else resolved
                continue
            candidate = posixpath.join(resolved, part)
            node = self.lstat(candidate)
            if node is None or node.entry.kind != SYMLINK:
                resolved = candidate
                continue
            if (hops := hops + 1) > MAX_LINK_HOPS:
                raise OverlayError(f"The symlinks at /{path} form a loop.", _REBUILD)
            resolved = "" if node.entry.link.startswith("/") else resolved
            pending[:0] = node.entry.link.split("/")
        return resolved

    def file(self, path: str) -> Node | None:
        """The regular file that opening this path would give."""
        node = self.lstat(self.realpath(path))
        return node if node and node.entry.kind == FILE else None

    def listdir(self, path: str) -> list[str]:
        folder = self.realpath(path)
        names = set()
        for depth, sighting in self._sightings(folder):
            if folder == "" or (sighting.entry and sighting.entry.is_folder):
                names.update(self.open_layer(depth).index.children(folder))
            if sighting.hides_lower_children:
                break
        return sorted(name for name in names if self.lstat(posixpath.join(folder, name)))

    def read(self, node: Node) -> bytes:
        return self.open_layer(node.depth).read(node.entry)

    def extract(self, node: Node) -> Path:
        return self.open_layer(node.depth).extract(node.entry)

    def _sightings(self, path: str) -> Iterator[tuple[int, _Sighting]]:
        return ((depth, _look(self.open_layer(depth).index, path)) for depth in self.depths)

    def _through_hard_links(self, node: Node) -> Node:
        for _ in range(MAX_LINK_HOPS):
            link = node.entry
            if link.kind != HARDLINK:
                return node
            # The target as it was when the link was made: a later entry replaces the name, not the file.
            sighting = _look(self.open_layer(node.depth).index, link.link, before=link.position)
            lower = replace(self, depths=range(node.depth + 1, self.depths.stop))
            target = Node(sighting.entry, node.depth) if sighting.entry else None
            target = target or (None if sighting.hides_lower else lower.lstat(link.link))
            if target is None or target.entry.is_folder:
                break
            node = target
        raise OverlayError(f"The hard link /{link.path} leads to no file in the layers that were read.", _REBUILD)


def _look(index: LayerIndex, path: str, before: float = float("inf")) -> _Sighting:
    parts = path.split("/") if path else []
    entry: Entry | None = None
    replaced_at, hidden, opaque = -1, False, False
    for count in range(len(parts) + 1):
        if count > 1 and not (entry and entry.is_folder):
            return _Sighting(None, hidden or opaque, hidden or opaque)
        hidden, opaque, entry = hidden or opaque, False, None
        for each in index.at("/".join(parts[:count])):
            if each.position >= before:
                break
            if each.kind == OPAQUE:
                opaque = True
            elif each.kind == WHITEOUT:
                hidden = True  # in lower layers only, wherever it stands in this one
            elif each.position > replaced_at and not (entry and each.kind == IMPLIED):
                entry = each
                if not each.is_folder:
                    hidden, replaced_at = True, each.position
    return _Sighting(entry, hidden, hidden or opaque)
