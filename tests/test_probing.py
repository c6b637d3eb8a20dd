"""How the harness resolves names, on small packages of our own."""

import sys
import textwrap

import pytest
import torch

from overlay.probing import CannotRun, Upstream
from overlay.probing.cpu import cuda_as_cpu
from overlay.probing.upstream import unload

MAIN = "tensorrt_llm.core.main"


@pytest.fixture(autouse=True)
def no_package_is_left_behind():
    yield
    unload()


def load(main, stand_ins=None, real=(), **others):
    texts = {f"tensorrt_llm/core/{name}.py": text for name, text in {"main": main, **others}.items()}
    upstream = Upstream({path: textwrap.dedent(text).encode() for path, text in texts.items()}.get, "before")
    upstream.load([MAIN, *real], stand_ins)
    return upstream.module(MAIN)


def test_only_the_statements_that_are_needed_run():
    main = load("""
        import triton
        from tensorrt_llm.bindings import DataType
        raise SystemExit
        BROKEN = 1 / 0
        @triton.jit
        def kernel(): ...
        def answer(kind: DataType.HALF) -> Undefined:
            return _later() + len([])
        def _later():
            return LIMIT
        LIMIT = 40
        LIMIT += 2
    """)
    assert main.answer(None) == 42


def test_a_whole_class_works_although_its_other_members_need_the_bindings():
    main = load("""
        from ..bindings import Strategy, nvtx_range
        SIZE = 3
        class Layer:
            kind = Strategy.AUTO
            size = SIZE
            double = size * 2
            def __init__(self, strategy=Strategy.AUTO, *, size=size, other=Strategy()):
                self.strategy, self._size = strategy, size
            @nvtx_range("forward")
            def forward(self): ...
            @property
            def width(self):
                return self._size
            @width.setter
            def width(self, value):
                self._size = value
    """)
    layer = main.Layer()
    layer.width += layer.double
    assert layer.width == 9
    with pytest.raises(CannotRun, match=r"tensorrt_llm\.bindings\.nvtx_range"):
        layer.forward()
    with pytest.raises(CannotRun, match=r"tensorrt_llm\.bindings\.Strategy"):
        bool(layer.strategy)


def test_dataclasses_enums_and_filled_tables_are_what_python_makes_them():
    main = load("""
        import enum
        from dataclasses import dataclass, field, fields
        from typing import ClassVar
        from .config import Config
        class Mode(enum.Enum):
            A = enum.auto()
            B = enum.auto()
        @dataclass
        class Cost:
            count: ClassVar[int] = 0
            config: Config = None
            child: Child = None
            modes: list = field(default_factory=lambda: [Mode.B])
        class Child(Cost): ...
        TABLE = {}
        TABLE["a"] = 1
        TABLE.update(b=2)
        if TABLE:
            TABLE["c"] = 3
        try:
            from math import tau as TURN
        except ImportError:
            TURN = None
    """)
    assert [field.name for field in main.fields(main.Cost)] == ["config", "child", "modes"]
    assert main.Child().modes[0].value == 2
    assert main.TABLE == {"a": 1, "b": 2, "c": 3}
    assert main.TURN > 6


@pytest.mark.parametrize(
    "use",
    ["x()", "x.y", "bool(x)", "x == 1", "1 + x", "list(x)", "x[0]", "isinstance(1, x)", "getattr(x, 'y', 0)"],
)
def test_using_an_unknown_name_cannot_run_even_under_a_handler(use):
    main = load(f"""
        from tensorrt_llm.bindings import Thing as x
        def run():
            try:
                return {use}
            except Exception:
                return "a made-up answer"
    """)
    with pytest.raises(CannotRun, match=r"tensorrt_llm\.bindings\.Thing"):
        main.run()


def test_a_missing_base_class_or_definition_is_named():
    main = load("from other import Base\nclass Model(Base): ...\ndef run(): return helper()")
    with pytest.raises(CannotRun, match=r"other\.Base.*Model"):
        main.Model()
    with pytest.raises(CannotRun, match=r"core/main\.py uses helper"):
        main.run()


def test_a_definition_that_raises_is_not_taken_for_an_absent_one():
    with pytest.raises(RuntimeError, match=r"main\.py:1 raised KeyError"):
        hasattr(load("VALUE = {}['key']"), "VALUE")


@pytest.mark.parametrize(
    "statement",
    [
        "from .other import value",
        "from tensorrt_llm.core.other import value",
        "from . import value",
        "from . import other; value = other.value",
        "import tensorrt_llm.core.other as other; value = other.value",
    ],
)
@pytest.mark.parametrize("template", ["{}\ndef run(): return value()", "def run(): {}; return value()"])
def test_imports_lead_only_into_real_modules(statement, template):
    text, other = template.format(statement), "def value(): return 7"
    assert load(text, real=["tensorrt_llm.core.other"], other=other).run() == 7
    with pytest.raises(CannotRun):
        load(text, other=other).run()


def test_an_installed_package_is_real_only_when_named():
    text = "import yaml\ndef run(): return yaml.safe_load('1')"
    assert load(text, real=["yaml"]).run() == 1
    with pytest.raises(CannotRun, match=r"yaml\.safe_load"):
        load(text).run()


def test_stand_ins_replace_imports_definitions_and_shadowed_builtins():
    main = load(
        """
        from ..utils import first, filter
        def second(): return "the kernel"
        def run():
            from tqdm import third
            from ..a import fourth
            from ..b import fourth as fifth
            return [first(), second(), third, fourth, fifth, filter]
        """,
        {"first": lambda: 1, "second": lambda: 2, "third": 3, "fourth": 4, "tensorrt_llm.b.fourth": 5, "filter": 6},
    )
    assert main.run() == [1, 2, 3, 4, 5, 6]


def test_a_hook_finds_names_through_globals_and_sys_modules():
    main = load("def method(): ...\ndef a(): ...\ndef b(): ...\ndef c(): ...\ndef d(): ...", {"absent": 1})
    names, module = main.method.__globals__, sys.modules[main.method.__module__]
    assert "d" in names
    assert [found.__name__ for found in (names["a"], names.get("b"), vars(module)["c"], module.d)] == list("abcd")
    assert "absent" not in names and names.get("absent") is None and not hasattr(module, "absent")


def test_a_name_set_on_the_module_is_what_its_code_sees():
    main = load("LIMIT = 1\ndef run(): return LIMIT")
    main.LIMIT = 2
    assert main.run() == 2


def test_hooks_are_imported_from_the_overlay():
    main = load("from tensorrt_llm._overlay.runtime import is_disabled")
    assert main.is_disabled("any") is False


def test_a_module_that_the_source_lacks_cannot_run():
    upstream = Upstream({}.get, "before")
    upstream.load([MAIN])
    with pytest.raises(CannotRun, match="no module"):
        upstream.module(MAIN)


def test_cuda_is_the_cpu_on_request():
    with cuda_as_cpu():
        tensors = [torch.ones(1, device="cuda:0"), torch.ones(1).cuda(), torch.ones(1).to(torch.device("cuda"))]
    assert {tensor.device.type for tensor in tensors} == {"cpu"}
