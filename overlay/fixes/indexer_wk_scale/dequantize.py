"""FP8 codes times their 128x128 block scales, in plain torch."""

from __future__ import annotations

from collections.abc import Sequence

import torch

BLOCK = 128


def grid_shape(weight_shape: Sequence[int]) -> tuple[int, int]:
    """How many blocks cover a matrix. Those at the lower and right edges may be ragged."""
    rows, columns = weight_shape
    return -(-rows // BLOCK), -(-columns // BLOCK)


def is_block_grid(weight_shape: Sequence[int], scale_shape: Sequence[int]) -> bool:
    """Whether the scale has one value a block: [R, C], or ModelOpt's [R, 1, C, 1]."""
    if len(weight_shape) != 2:
        return False
    rows, columns = grid_shape(weight_shape)
    return tuple(scale_shape) in ((rows, columns), (rows, 1, columns, 1))


def dequantize(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """A new fp32 matrix of codes times scale, on the device of the codes."""
    if not scale.is_floating_point() or not is_block_grid(codes.shape, scale.shape):
        raise ValueError(
            f"a {scale.dtype} scale of shape {list(scale.shape)} is not a block scale "
            f"for a weight of shape {list(codes.shape)}"
        )
    grid = scale.to(codes.device, torch.float32).reshape(grid_shape(codes.shape))
    scale_by_column = grid.repeat_interleave(BLOCK, dim=1)[:, : codes.shape[1]]
    values = codes.to(torch.float32, copy=True)
    # One band of blocks at a time, so that no second matrix of this size is needed.
    for band, band_scale in enumerate(scale_by_column):
        values[band * BLOCK : (band + 1) * BLOCK].mul_(band_scale)
    return values
