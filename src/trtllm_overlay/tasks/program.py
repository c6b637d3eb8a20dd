"""`trtllm-overlay`: the same tasks as `invoke`, outside a checkout."""

import os

from invoke.program import Program

from ..resources import VERSION
from . import namespace


class _Program(Program):
    def create_config(self) -> None:
        super().create_config()
        # Invoke looks for invoke.yaml beside tasks.py. Without one, that place is the current folder.
        self.config.set_project_location(os.getcwd())
        self.config.load_project()


def main() -> None:
    name = "trtllm-overlay"
    _Program(version=VERSION, namespace=namespace, name=name, binary=name, binary_names=[name]).run()
