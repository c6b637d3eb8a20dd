"""Check that the sampler still leaves on each request the counts that the alarm reads."""

import ast

from ...source import Definition, Finding, Source, last_name

ACCEPTED = "py_num_accepted_draft_tokens"
REWOUND = "py_rewind_len"
STEP = "py_decoding_iter"


def detect(source: Source, target: Definition) -> Finding:
    def drifted(reason: str) -> Finding:
        return Finding("drifted", reason, target.file, target.line)

    if not any(
        isinstance(node, ast.Attribute) and ast.unparse(node) == "state.requests" for node in ast.walk(target.node)
    ):
        return drifted(f"{target.symbol} no longer goes through state.requests")
    nodes = [node for method in (target, *_helpers(source, target)) for node in ast.walk(method.node)]
    written = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    if lost := [name for name in (ACCEPTED, REWOUND, STEP) if name not in written]:
        return drifted(f"{target.symbol} no longer sets {', '.join(lost)}")
    if not any(map(_rewinds_the_rejected, nodes)):
        return drifted(f"{target.symbol} no longer sets {REWOUND} to the drafted less the accepted tokens")
    return Finding("applies", f"{target.symbol} counts accepted drafts and never warns", target.file, target.line)


def _helpers(source: Source, target: Definition) -> list[Definition]:
    """The methods of its own class that the target calls."""
    owner = target.symbol.partition(".")[0]
    found = (source.find(target.file, f"{owner}.{name}") for name in sorted(target.names()) if target.calls(name))
    return [helper for helper in found if helper]


def _rewinds_the_rejected(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.Assign)
        and REWOUND in map(last_name, node.targets)
        and any(isinstance(part, ast.Sub) for part in ast.walk(node.value))
    )
