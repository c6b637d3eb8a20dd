"""Which statements of a function run, given what is known of its conditions. Runs nothing."""

from __future__ import annotations

import ast
import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...source import DefinitionNode, last_name

Truth = bool | None  # None: cannot tell
Facts = Mapping[str, bool]  # the truth of attributes and calls, by their last name


@dataclass(frozen=True)
class Step:
    """A statement that may run."""

    node: ast.stmt
    certain: bool = True
    loops: tuple[ast.expr, ...] = ()  # what the enclosing loops iterate over, outermost first


def steps(function: DefinitionNode, facts: Facts) -> list[Step]:
    """The function's statements that the facts do not rule out, with aliases written out."""
    return _block(without_aliases(function).body, facts)[0]


def without_aliases(function: DefinitionNode) -> DefinitionNode:
    """A copy in which each local that is assigned once is replaced by its value."""
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
    stores = Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
    values: dict[str, ast.expr] = {}

    class Inliner(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return values.get(node.id, node)

        def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> ast.AST:
            self.generic_visit(node)
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and stores[target.id] == 1 and node.value:
                values[target.id] = node.value
            return node

        visit_AnnAssign = visit_Assign

    inlined: DefinitionNode = Inliner().visit(copy.deepcopy(function))
    return inlined


def truth(test: ast.expr, facts: Facts) -> Truth:
    match test:
        case ast.Constant(value):
            return bool(value)
        case ast.UnaryOp(ast.Not(), operand):
            return _negated(truth(operand, facts))
        case ast.BoolOp(operator, operands):
            decisive = isinstance(operator, ast.Or)
            truths = [truth(operand, facts) for operand in operands]
            return decisive if decisive in truths else None if None in truths else not decisive
        case ast.Compare(left, [ast.Is() | ast.IsNot() as operator], [ast.Constant(None)]):
            return isinstance(operator, ast.IsNot) if truth(left, facts) else None
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
            return facts.get(name)
        case ast.Call(function):
            return facts.get(last_name(function) or "")
    return facts.get(last_name(test) or "")


def _negated(value: Truth) -> Truth:
    return None if value is None else not value


def _block(body: list[ast.stmt], facts: Facts) -> tuple[list[Step], Truth]:
    """A block's steps, and whether control gets past its end."""
    found: list[Step] = []
    passes: Truth = True
    for node in body:
        inner, goes_on = _statement(node, facts)
        found += inner if passes else _uncertain(inner)
        if goes_on is False:
            return found, False
        passes = passes and goes_on
    return found, passes


def _statement(node: ast.stmt, facts: Facts) -> tuple[list[Step], Truth]:
    match node:
        case ast.If(test, body, orelse):
            taken = truth(test, facts)
            if taken is not None:
                return _block(body if taken else orelse, facts)
            (first, first_passes), (second, second_passes) = _block(body, facts), _block(orelse, facts)
            return _uncertain(first + second), first_passes if first_passes == second_passes else None
        case ast.For():
            inside = [replace(step, loops=(node.iter, *step.loops)) for step in _block(node.body, facts)[0]]
            may_return = any(isinstance(step.node, ast.Return) for step in inside)
            return inside + _block(node.orelse, facts)[0], None if may_return else True
        case ast.With():
            return _block(node.body, facts)
        case ast.Return() | ast.Continue() | ast.Break():
            return [Step(node)], False
        case ast.Raise():
            return [], True  # a server that refuses to start has no drafts to lose
    # Other compound statements are kept whole, so they match no pattern of a single statement.
    return [Step(node)], True


def _uncertain(found: list[Step]) -> list[Step]:
    return [replace(step, certain=False) for step in found]
