"""Look at a checkpoint's value, a tensor or a lazy safetensors slice, without reading its data."""

from __future__ import annotations

from typing import Any

import torch


def dtype_name(value: Any) -> str:
    """torch's name for a tensor (torch.float32), safetensors' name for a slice (F32)."""
    if hasattr(value, "get_dtype"):
        return str(value.get_dtype())
    return str(getattr(value, "dtype", type(value).__name__))


def shape_of(value: Any) -> list[int]:
    return list(value.get_shape() if hasattr(value, "get_shape") else getattr(value, "shape", ()))


def is_fp8(value: Any) -> bool:
    """Packed NVFP4 has a scale too, but is uint8. e8m0 holds exponents, never weights."""
    return dtype_name(value).startswith(("torch.float8_e4", "torch.float8_e5", "F8_E4", "F8_E5"))


def is_float(value: Any) -> bool:
    return dtype_name(value).startswith(("torch.float", "torch.bfloat", "F", "BF"))


def read(value: Any) -> torch.Tensor:
    tensor: torch.Tensor = value if isinstance(value, torch.Tensor) else value[...]
    return tensor


def private_copy(value: Any) -> Any:
    """The value on the CPU, safe from later writes to its buffer and from its file being closed."""
    if isinstance(value, torch.Tensor) or hasattr(value, "get_shape"):
        return read(value).detach().to("cpu", copy=True)
    return value
