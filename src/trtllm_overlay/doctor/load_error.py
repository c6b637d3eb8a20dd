"""How far the stock load of one FP8 tensor, its bare codes, lies from codes times scale."""

import math
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from .headers import Tensor

BLOCK = 128
FP8_TYPES = ("F8_E4M3", "F8_E5M2")
_SCALE_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "F8_E8M0": 1} | dict.fromkeys(FP8_TYPES, 1)
MAX_VALUES = 2**21  # DeepSeek-V3.2's wk has 917,504.

Values = NDArray[np.float64]


class Unmeasurable(Exception):
    """Says why, in words that follow the tensor's name."""


@dataclass(frozen=True)
class LoadError:
    tensor: str
    shape: tuple[int, ...]
    scale_min: float
    scale_max: float
    magnitude_ratio: float  # Mean size of the loaded values over that of the right ones.
    relative_error: float  # In the Frobenius norm.
    row_cosine_mean: float
    row_cosine_min: float

    def summary(self) -> str:
        ratio = f"{self.magnitude_ratio:.0f}" if 100 <= self.magnitude_ratio < 1e9 else f"{self.magnitude_ratio:.3g}"
        return (
            f"{self.tensor} has scales from {self.scale_min:.3g} to {self.scale_max:.3g}. Without them its values "
            f"are {ratio} times their right size, and its rows have a mean cosine of {self.row_cosine_mean:.3f} "
            f"with the right ones (lowest {self.row_cosine_min:.3f}; 1 is the same direction)."
        )

    def to_json(self) -> dict[str, object]:
        return asdict(self) | {"shape": list(self.shape)}


def is_block_scale(weight: Tensor, scale: Tensor) -> bool:
    """The fix's own condition: one float for each block, as [R, C] or [R, 1, C, 1]."""
    if len(weight.shape) != 2 or scale.dtype not in _SCALE_BYTES:
        return False
    rows, columns = _grid(weight)
    return scale.shape in ((rows, columns), (rows, 1, columns, 1))


def measure_load_error(weight: Tensor, scale: Tensor) -> LoadError:
    if not 0 < math.prod(weight.shape) <= MAX_VALUES:
        raise Unmeasurable(f"has the unexpected shape {list(weight.shape)}")
    with np.errstate(all="ignore"):
        loaded, grid = _read(weight), _read(scale).reshape(_grid(weight))
        rows, columns = (np.arange(length) // BLOCK for length in weight.shape)
        right = loaded * grid[rows[:, None], columns]
        lengths = np.linalg.norm(loaded, axis=1) * np.linalg.norm(right, axis=1)
        if not lengths.any():
            raise Unmeasurable("is all zeros")
        cosines = (loaded * right).sum(axis=1)[lengths != 0] / lengths[lengths != 0]
        figures = {
            "scale_min": grid.min(),
            "scale_max": grid.max(),
            "magnitude_ratio": np.abs(loaded).sum() / np.abs(right).sum(),
            "relative_error": np.sqrt(np.square(loaded - right).sum() / np.square(right).sum()),
            "row_cosine_mean": cosines.mean(),
            "row_cosine_min": cosines.min(),
        }
    if not np.isfinite(list(figures.values())).all():
        raise Unmeasurable("or its scale holds NaN or infinity")
    return LoadError(weight.name, weight.shape, **{name: float(figure) for name, figure in figures.items()})


def decode(data: bytes, dtype: str) -> Values:
    """Little-endian floats, in safetensors' names for them. numpy itself has neither FP8 nor bfloat16."""
    codes = np.frombuffer(data, np.uint8)
    match dtype:
        case "F8_E4M3":
            return _e4m3_values()[codes]
        case "F8_E5M2":  # The upper half of a float16.
            return (codes.astype(np.uint16) << 8).view(np.float16).astype(np.float64)
        case "F8_E8M0":
            return np.where(codes == 0xFF, np.nan, np.exp2(codes - np.float64(127)))
        case "BF16":  # The upper half of a float32.
            return (codes.view("<u2").astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return codes.view(f"<f{_SCALE_BYTES[dtype]}").astype(np.float64)


def _e4m3_values() -> Values:
    codes = np.arange(256)
    exponent, mantissa = (codes >> 3) & 0xF, codes & 0x7
    size = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    return np.where(codes & 0x7F == 0x7F, np.nan, np.where(codes & 0x80, -size, size))


def _grid(weight: Tensor) -> tuple[int, ...]:
    return tuple(-(-length // BLOCK) for length in weight.shape)


def _read(tensor: Tensor) -> Values:
    if tensor.size != math.prod(tensor.shape) * _SCALE_BYTES[tensor.dtype]:
        raise Unmeasurable(f"has a damaged entry in {tensor.file.name}")
    try:
        data = tensor.read() if tensor.present else b""
    except OSError as error:
        raise Unmeasurable(f"cannot be read from {tensor.file.name} ({error.strerror})") from None
    if len(data) != tensor.size:
        raise Unmeasurable(f"is not all there: {tensor.file.name} is cut short")
    return decode(data, tensor.dtype).reshape(tensor.shape)
