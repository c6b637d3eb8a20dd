"""The globals of a real module: each top-level statement runs when a name that it binds is first needed."""

import __future__

import ast
import builtins
from collections.abc import Callable, Mapping
from typing import Any

from .statements import DEFER_DECORATOR, DEFER_VALUE, statements_by_name
from .unknown import CannotRun, Unknown


class Namespace(dict[str, Any]):
    def __init__(
        self, file: str, tree: ast.Module, stand_ins: Mapping[str, object], importer: Callable[..., object]
    ) -> None:
        super().__init__()
        self.file = file
        self._statements = statements_by_name(tree)
        self._stand_ins = stand_ins
        self._started: set[ast.stmt] = set()
        inherited = {name: value for name, value in vars(builtins).items() if name not in self._statements}
        own = {"__import__": importer, DEFER_VALUE: _value_or_unknown, DEFER_DECORATOR: _decorator_or_unknown}
        self["__builtins__"] = _Builtins(self, inherited | own)

    def defines(self, name: str) -> bool:
        """Whether the module has a function, class or variable of that name, as opposed to importing it."""
        return any(not isinstance(node, ast.Import | ast.ImportFrom) for node in self._statements.get(name, ()))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._statements

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def __missing__(self, name: str) -> Any:
        # A stand-in replaces a name and never adds one: hooks ask which names a release has.
        if name in self._statements and name in self._stand_ins:
            return self._stand_ins[name]
        for statement in self._statements.get(name, ()):
            try:
                self._run(statement)
            except CannotRun as reason:
                self.pop(name, None)
                self._started -= set(self._statements[name])
                return Unknown(f"{reason} (to define {name})")
        if not super().__contains__(name):
            raise KeyError(name)
        return self[name]

    def lookup(self, name: str) -> Any:
        """A global for running code. An excerpt may lack a definition that its code mentions."""
        if name not in self and name in self._stand_ins:
            return self._stand_ins[name]
        try:
            return self[name]
        except KeyError:
            return Unknown(f"{self.file} uses {name} but does not define it")

    def _run(self, statement: ast.stmt) -> None:
        if statement in self._started:
            return
        self._started.add(statement)
        flags = __future__.annotations.compiler_flag
        code = compile(ast.Module([statement], []), self.file, "exec", flags, dont_inherit=True)
        try:
            exec(code, self)
        except Exception as error:
            # Under its own type, a KeyError or AttributeError would read as "no such name".
            raise RuntimeError(f"{self.file}:{statement.lineno} raised {error!r}") from error


class _Builtins(dict[str, Any]):
    """Class bodies read globals without `__missing__`, and then ask here."""

    def __init__(self, namespace: Namespace, names: Mapping[str, object]) -> None:
        super().__init__(names)
        self._namespace = namespace

    def __missing__(self, name: str) -> Any:
        return self._namespace.lookup(name)


def _value_or_unknown(evaluate: Callable[[], object]) -> Any:
    try:
        return evaluate()
    except CannotRun as reason:
        return Unknown(str(reason))
    except Exception as error:
        return Unknown(f"{evaluate.__code__.co_filename}:{evaluate.__code__.co_firstlineno} raised {error!r}")


def _decorator_or_unknown(evaluate: Callable[[], Any]) -> Callable[[object], object]:
    return lambda function: _value_or_unknown(lambda: evaluate()(function))
