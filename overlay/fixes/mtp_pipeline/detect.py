"""Tell what `DecoderModel.__pp_init__` does to the MTP layers and the embedding of the last stage."""

from __future__ import annotations

import ast
from typing import Literal

from ...source import Definition, Finding, Source, last_name
from .families import MODEL_CLASS
from .flow import Facts, Step, steps, truth
from .layer_index import layer_index_notices

DEEPSEEK = "tensorrt_llm/_torch/models/modeling_deepseekv3.py"
SPECULATIVE = "tensorrt_llm/_torch/models/modeling_speculative.py"
FLAG = "keep_embed_tokens"
STRIPPERS = frozenset({"skip_forward", "remove_weights"})

# The last of several stages, with one-model MTP and untied embeddings.
DRAFTING_STAGE: Facts = {
    "has_pp": True,
    "is_first_pp_rank": False,
    "is_last_pp_rank": True,
    "spec_config": True,
    "use_one_engine": True,
    "is_mtp_one_model": True,
    "tie_word_embeddings": False,
    "hasattr": True,
    FLAG: False,
}

Span = Literal["main", "extra", "ends", "unknown"]


class Drift(Exception):
    """The code is neither the known bug nor a recognisable repair of it."""

    def __init__(self, reason: str, where: Definition, line: int | None = None) -> None:
        super().__init__(reason)
        self.finding = (reason, where.file, line or where.line)


def detect(source: Source, target: Definition) -> Finding:
    notices = layer_index_notices(source)
    try:
        stub, drop = _layer_stub(source, target), _embedding_drop(source, target)
        if stub:
            _require_bounded_main_loop(source)
    except Drift as drift:
        return Finding("drifted", *drift.finding, notices)
    # Each half of the hook changes nothing where its defect is gone, so one defect is enough.
    if stub and drop:
        reason = "the last pipeline stage stubs the MTP layers and drops the embedding that they need"
    elif stub:
        reason = "the last pipeline stage keeps the embedding, but stubs the MTP layers"
    elif drop:
        reason = "the last pipeline stage runs the MTP layers, but drops the embedding that they need"
    else:
        reason = "the last pipeline stage keeps the MTP layers and the embedding"
        return Finding("not-needed", reason, target.file, target.line, notices)
    return Finding("applies", reason, target.file, stub or drop, notices)


def _layer_stub(source: Source, target: Definition) -> int | None:
    """The line that stubs the layers past `num_hidden_layers` on the last stage."""
    line = None
    for step in steps(target.node, DRAFTING_STAGE):
        spans = {_span(loop) for loop in step.loops}
        if "extra" in spans and step.certain and _is_stub(step.node):
            line = step.node.lineno
        elif _may_touch_extra_layers(source, target, step, spans):
            reason = "it may strip the MTP layers of the last stage in a way that the fix cannot undo"
            raise Drift(f"{target.symbol} has changed: {reason}", target, step.node.lineno)
    return line


def _is_stub(node: ast.stmt) -> bool:
    match node:
        case ast.Assign([ast.Attribute(attr="forward")], ast.Attribute(attr="skip_forward")):
            return True
    return False


def _may_touch_extra_layers(source: Source, target: Definition, step: Step, spans: set[Span]) -> bool:
    if spans & {"main", "ends"}:
        return False
    names = _names(step.node)
    if names & STRIPPERS or ("extra" in spans and "forward" in names):
        return True
    owner = target.symbol.partition(".")[0]
    called = (last_name(node.func) for node in ast.walk(step.node) if isinstance(node, ast.Call))
    helpers = (source.find(target.file, f"{scope}{name}") for name in called for scope in ("", f"{owner}."))
    return any(helper is not None and helper.names() & STRIPPERS for helper in helpers)


def _span(iterable: ast.expr) -> Span:
    """What a loop goes over: the model's own layers, those past them, or the prologue or epilogue."""
    match iterable:
        case ast.Call(ast.Name("enumerate" | "list" | "tuple"), [inner, *_]):
            return _span(inner)
        case ast.Attribute(attr="prologue" | "epilogue"):
            return "ends"
        case ast.Subscript(_, ast.Slice(None | ast.Constant(0), stop)) if _is_depth(stop):
            return "main"
        case ast.Call(ast.Name("range"), [stop] | [ast.Constant(0), stop]) if _is_depth(stop):
            return "main"
        case ast.Call(function, [_, stop]) if last_name(function) == "islice" and _is_depth(stop):
            return "main"
        case ast.Subscript(_, ast.Slice(start)) | ast.Call(ast.Name("range"), [start, _]) if _is_depth(start):
            return "extra"
    return "unknown"


def _is_depth(bound: ast.expr | None) -> bool:
    return bound is not None and last_name(bound) == "num_hidden_layers"


def _embedding_drop(source: Source, target: Definition) -> int | None:
    """The line that hands the embedding to the prologue, which later stages strip."""
    if drops := _embedding_uses(target, {**DRAFTING_STAGE, FLAG: True}):
        raise Drift(f"{target.symbol} no longer keeps the embedding when {FLAG} is set", target, drops[0])
    drops = _embedding_uses(target, DRAFTING_STAGE)
    if not drops and "embed_tokens" not in target.names():
        raise Drift(f"{target.symbol} no longer decides which stages keep the embedding", target)
    return drops[0] if drops and not _sets_flag(source, target, before=drops[0]) else None


def _embedding_uses(target: Definition, facts: Facts) -> list[int]:
    return [
        step.node.lineno
        for step in steps(target.node, facts)
        if "embed_tokens" in (names := _names(step.node)) and names & {"prologue", *STRIPPERS}
    ]


def _sets_flag(source: Source, target: Definition, before: int) -> bool:
    """Whether upstream itself is sure to keep the embedding for MTP. In doubt, setting the flag again is harmless."""
    earlier = [
        source.find(target.file, "DecoderModelForCausalLM.__init__"),
        source.find(target.file, "DecoderModelForCausalLM.__pp_init__"),
        source.find(SPECULATIVE, "SpecDecOneEngineForCausalLM.__init__"),
        source.find(SPECULATIVE, "MTPForCausalLM.__init__"),
        source.find(DEEPSEEK, "DeepseekV3ForCausalLM.__init__"),
    ]
    candidates = [step for step in steps(target.node, DRAFTING_STAGE) if step.node.lineno < before]
    candidates += [step for function in earlier if function for step in steps(function.node, DRAFTING_STAGE)]
    return any(step.certain and _is_flag_set(step.node) for step in candidates)


def _is_flag_set(node: ast.stmt) -> bool:
    match node:
        case ast.Assign([ast.Attribute(attr=name)], value) | ast.AugAssign(
            ast.Attribute(attr=name), ast.BitOr(), value
        ):
            return name == FLAG and truth(value, DRAFTING_STAGE) is True
    return False


def _require_bounded_main_loop(source: Source) -> None:
    """The stub keeps the MTP layers out of a main loop that runs every layer; restoring them would corrupt it."""
    symbol = f"{MODEL_CLASS}.forward"
    forward = source.find(DEEPSEEK, symbol)
    if forward is None:
        return  # fix.toml needs it, so the builder reports that
    looped = [step for step in steps(forward.node, {}) if step.loops]
    loops = {loop for step in looped for loop in step.loops if "layers" in _names(loop)}
    loops |= {step.loops[0] for step in looped if "layers" in _names(step.node)}  # a loop over indices
    if {_span(loop) for loop in loops} != {"main"}:
        raise Drift(f"{symbol} may not stop at num_hidden_layers, and would then run the restored MTP layers", forward)


def _names(node: ast.AST) -> set[str]:
    return {name for part in ast.walk(node) if (name := last_name(part))}
