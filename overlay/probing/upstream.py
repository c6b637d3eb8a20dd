"""Stands behind `import tensorrt_llm` in a probe's process."""

import builtins
import importlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from ..source import Source
from .namespace import Namespace
from .unknown import CannotRun, Unknown, is_dunder

PACKAGE = "tensorrt_llm"
OVERLAY = f"{PACKAGE}._overlay"
ALWAYS_REAL = frozenset({*sys.stdlib_module_names, "torch", "typing_extensions", PACKAGE})

Stage = Literal["before", "after", "as-is"]


class Upstream:
    """The source under test. `source` looks at it without running it."""

    def __init__(self, read: Callable[[str], bytes | None], stage: Stage) -> None:
        self.stage = stage
        self.source = Source(read)
        self._read = read

    def has(self, module: str) -> bool:
        return _file_of(self.source, module) is not None

    def load(self, real: Iterable[str], stand_ins: Mapping[str, object] | None = None) -> None:
        """Choose the modules that run from the source, and values for the other names that they use."""
        unload()
        sys.meta_path.insert(0, _Importer(Source(self._read), frozenset(real), dict(stand_ins or {})))

    def module(self, name: str) -> Any:
        if not self.has(name):
            raise CannotRun(f"the source has no module {name}")
        return importlib.import_module(name)


def unload() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Importer)]
    for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
        del sys.modules[name]


def _file_of(source: Source, module: str) -> str | None:
    path = module.replace(".", "/")
    return next((file for file in (f"{path}/__init__.py", f"{path}.py") if source.tree(file)), None)


class _Importer:
    """Finder and loader of everything under tensorrt_llm, but for the hooks, which Python loads as usual."""

    def __init__(self, source: Source, real: frozenset[str], stand_ins: Mapping[str, object]) -> None:
        self._stand_ins = stand_ins
        self._packages = ALWAYS_REAL | {name.partition(".")[0] for name in real}
        self._namespaces: dict[str, Namespace] = {}
        for name in sorted(real):
            file = _file_of(source, name) if name.partition(".")[0] == PACKAGE else None
            if file and (tree := source.tree(file)):
                self._namespaces[name] = Namespace(file, tree, self._stand_ins_of(name), self._import)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != PACKAGE or name.startswith(f"{OVERLAY}."):
            return None
        namespace = self._namespaces.get(name)
        is_package = namespace is None or namespace.file.endswith("/__init__.py")
        spec = ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]
        if name == OVERLAY:
            spec.submodule_search_locations = [str(Path(__file__).parent.parent)]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        if spec.name in self._namespaces:
            return _real_module(spec.name, self._namespaces[spec.name])
        return None if spec.name == OVERLAY else self._closed_module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Nothing runs until a name is needed."""

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top in self._packages:
            return builtins.__import__(name, globals, locals, fromlist, level)
        return self._closed_module(name if fromlist else top)

    def _stand_ins_of(self, module: str) -> dict[str, object]:
        dotted = {name.removeprefix(f"{module}."): value for name, value in self._stand_ins.items()}
        return {**self._stand_ins, **{name: dotted[name] for name in dotted if f"{module}.{name}" in self._stand_ins}}

    def _closed_module(self, module: str) -> ModuleType:
        """A module whose own code does not run."""
        stand_ins = self._stand_ins_of(module)
        below = {name: namespace for name, namespace in self._namespaces.items() if name.startswith(f"{module}.")}

        def attribute(name: str) -> object:
            if is_dunder(name):
                raise AttributeError(name)
            if name in stand_ins:
                return stand_ins[name]
            if any(f"{real}.".startswith(f"{module}.{name}.") for real in below):
                return importlib.import_module(f"{module}.{name}")
            # A package's __init__ passes on names from the modules below it.
            homes = [real for real, namespace in below.items() if namespace.defines(name)]
            if len(homes) == 1:
                return getattr(importlib.import_module(homes[0]), name)
            return Unknown(f"the source needs {module}.{name}, and the probe has no stand-in for it")

        closed = ModuleType(module)
        vars(closed)["__getattr__"] = attribute
        return closed


def _real_module(module: str, namespace: Namespace) -> ModuleType:
    """A module's dictionary cannot be of our own class, so this one forwards to the namespace."""

    class RealModule(ModuleType):
        @property
        def __dict__(self) -> Namespace:  # type: ignore[override]
            return namespace

        def __getattr__(self, name: str) -> Any:
            try:
                return namespace[name]
            except KeyError:
                raise AttributeError(f"{namespace.file} does not define {name}") from None

        def __setattr__(self, name: str, value: object) -> None:
            namespace[name] = value
            if is_dunder(name):
                super().__setattr__(name, value)

    namespace.update(__name__=module, __file__=namespace.file)
    return RealModule(module)
