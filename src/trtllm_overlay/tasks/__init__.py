"""The Invoke tasks: thin wrappers that turn flags into calls and results into text."""

from invoke.collection import Collection

from .apply import apply
from .build import build, demo, wheel
from .check import check
from .options import SETTINGS
from .publish import publish, release

namespace = Collection(check, publish, release, build, demo, wheel, apply)
namespace.configure(SETTINGS)
