"""`python3 -m trtllm_overlay_smoke`: the GPU smoke suite of trtllm-overlay."""

import importlib
import importlib.util
import sys
from pathlib import Path

PACKAGE = "trtllm_overlay_installed"


def main() -> int:
    # Loaded by path, because importing tensorrt_llm starts CUDA and MPI in this process.
    location = Path(__file__).parent / "tensorrt_llm" / "_overlay" / "__init__.py"
    spec = importlib.util.spec_from_file_location(PACKAGE, location)
    if spec is None or not location.is_file():
        sys.exit(f"error: {location.parent} is missing. Install the patched tensorrt_llm again.")
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    status: int = importlib.import_module(f"{PACKAGE}.smoke.cli").main(sys.argv[1:])
    return status


if __name__ == "__main__":
    sys.exit(main())
