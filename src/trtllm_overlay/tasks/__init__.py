"""The Invoke tasks: thin wrappers that turn flags into calls and results into text."""

from invoke.collection import Collection

from .build import build, demo, wheel
from .options import SETTINGS

namespace = Collection(build, demo, wheel)
namespace.configure(SETTINGS)
