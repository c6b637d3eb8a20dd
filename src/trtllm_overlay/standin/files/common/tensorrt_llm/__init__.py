"""Stand-in for TensorRT-LLM, written for trtllm-overlay. It is not NVIDIA's code and serves no model."""

from .version import __version__

__all__ = ["__version__"]
