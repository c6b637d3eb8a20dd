"""Imports run one way: tasks → pipeline → (fixes, wheel, image) → oci."""

import ast
import importlib.util
import sys

from support.components import REPOSITORY

BUILDER = REPOSITORY / "src" / "trtllm_overlay"
# A module may import from its own package and from the levels below it.
LEVELS = [
    {"tasks"},
    {"pipeline"},
    {"smoke", "doctor", "inplace", "supply_chain", "standin", "prove"},
    {"image", "probe_process"},
    {"wheel"},
    {"changes"},
    {"stock"},
    {"fixes", "patches", "record"},
    {"distribution"},
    {"package", "payload"},
    {"oci"},
    {"locks", "progress"},
    {"atomic", "cache", "console", "engine", "hashing", "resources"},
    {"errors"},
]
LEVEL_OF = {name: at for at, names in enumerate(LEVELS) for name in names}


def imports_of(root):
    """(importing module, imported module) for every import below a folder."""
    for file in root.rglob("*.py"):
        if "files" in file.relative_to(root).parts[:-1]:
            continue  # the stand-in's files are data
        *package, name = file.relative_to(root.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((".".join([*package, name]), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(package))
                yield from ((".".join([*package, name]), f"{module}.{alias.name}") for alias in node.names)


def test_the_builders_imports_only_go_down():
    edges = {(a.split(".")[1], b.split(".")[1]) for a, b in imports_of(BUILDER) if b.startswith("trtllm_overlay.")}
    assert ("pipeline", "image") in edges
    assert {(a, b) for a, b in edges if a != b and LEVEL_OF[a] >= LEVEL_OF[b]} == set()


def test_only_the_tasks_know_invoke():
    assert {a.split(".")[1] for a, b in imports_of(BUILDER) if b.partition(".")[0] == "invoke"} == {"tasks"}


def test_the_overlay_imports_only_what_the_image_has():
    imported = {b.partition(".")[0] for _, b in imports_of(REPOSITORY / "overlay")} - sys.stdlib_module_names
    assert imported <= {"overlay", "torch", "safetensors", "tokenizers", "tensorrt_llm", "yaml", "transformers"}
