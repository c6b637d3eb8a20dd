"""Split a module into statements that can run on their own, by the names that they bind."""

import ast
from collections.abc import Iterator

DEFER_VALUE = "__probe_value__"
DEFER_DECORATOR = "__probe_decorator__"

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def statements_by_name(tree: ast.Module) -> dict[str, list[ast.stmt]]:
    """For each top-level name, the statements that bind it or fill it in, in order."""
    table: dict[str, list[ast.stmt]] = {}
    imported: set[str] = set()
    for statement in _one_name_per_import(tree.body):
        names = set(_bound_names(statement))
        if isinstance(statement, ast.Import | ast.ImportFrom):
            imported |= names
        names |= (set(_changed_names(statement)) & table.keys()) - imported
        for name in names:
            table.setdefault(name, []).append(statement)
        _defer_optional_parts(statement, frozenset())
    return table


def _one_name_per_import(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.Import):
            yield from (ast.copy_location(ast.Import([alias]), statement) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            for alias in statement.names if statement.module != "__future__" else ():
                yield ast.copy_location(ast.ImportFrom(statement.module, [alias], statement.level), statement)
        else:
            yield statement


def _bound_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _Function | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _bound_names(child)


def _changed_names(node: ast.AST) -> Iterator[str]:
    """TABLE, for `TABLE[key] = value`, `TABLE.field = value` and `TABLE.update(...)`."""
    part: ast.AST | None = None
    if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
        part = node
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        part = node.value.func
    while isinstance(part, ast.Subscript | ast.Attribute):
        part = part.value
        if isinstance(part, ast.Name):
            yield part.id
    if not isinstance(node, _Function | ast.ClassDef):
        for child in ast.iter_child_nodes(node):
            yield from _changed_names(child)


def _defer_optional_parts(node: ast.stmt, class_names: frozenset[str]) -> None:
    """Let a definition succeed even if a default, or a method that the probe never calls, needs an unknown name."""
    if isinstance(node, _Function):
        arguments = node.args
        arguments.defaults = [_deferred(DEFER_VALUE, value, class_names) for value in arguments.defaults]
        arguments.kw_defaults = [
            value and _deferred(DEFER_VALUE, value, class_names) for value in arguments.kw_defaults
        ]
        node.decorator_list = [_deferred(DEFER_DECORATOR, value, class_names) for value in node.decorator_list]
    elif isinstance(node, ast.ClassDef):
        earlier: frozenset[str] = frozenset()
        for member in node.body:
            _defer_optional_parts(member, earlier)
            if isinstance(member, ast.Assign | ast.AnnAssign) and member.value:
                member.value = _deferred(DEFER_VALUE, member.value, earlier)
            earlier |= set(_bound_names(member))


def _deferred(helper: str, value: ast.expr, class_names: frozenset[str]) -> ast.expr:
    """`helper(lambda: value)`. A lambda cannot see a class's own names, and a fault in our hook must show."""
    names = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
    if not names or names & class_names or any(name.startswith("_overlay_") for name in names):
        return value
    no_arguments = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
    call = ast.Call(ast.Name(helper, ast.Load()), [ast.Lambda(no_arguments, value)], [])
    return ast.fix_missing_locations(ast.copy_location(call, value))
