"""What a probe saw in one run. The package's docstring says how each kind is judged."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Observation:
    kind: Literal["symptom", "unchanged", "check", "note"]
    label: str
    seen: str
    right: bool | None = None


def symptom(label: str, seen: str, right: bool) -> Observation:
    return Observation("symptom", label, seen, bool(right))


def unchanged(label: str, seen: str) -> Observation:
    return Observation("unchanged", label, seen)


def check(label: str, seen: str, right: bool) -> Observation:
    return Observation("check", label, seen, bool(right))


def note(label: str, seen: str) -> Observation:
    return Observation("note", label, seen)
