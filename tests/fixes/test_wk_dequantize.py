import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from overlay.fixes.indexer_wk_scale.dequantize import dequantize, grid_shape, is_block_grid

sizes = st.one_of(st.integers(1, 400), st.sampled_from([127, 128, 129, 256]))


@settings(max_examples=40)
@given(sizes, sizes, st.booleans(), st.sampled_from([torch.float32, torch.bfloat16, torch.float8_e8m0fnu]))
def test_each_block_is_multiplied_by_its_own_scale(rows, columns, four_dimensions, scale_dtype):
    torch.manual_seed(rows * columns)
    codes = (torch.randn(rows, columns) * 50).to(torch.float8_e4m3fn)
    grid = (2 ** torch.empty(grid_shape(codes.shape)).uniform_(-12, -4)).to(scale_dtype)

    values = dequantize(codes, grid[:, None, :, None] if four_dimensions else grid)

    assert values.dtype == torch.float32
    assert values.shape == codes.shape
    for row, column in itertools.product(range(0, rows, 128), range(0, columns, 128)):
        block = (slice(row, row + 128), slice(column, column + 128))
        assert torch.equal(values[block], codes[block].float() * grid.float()[row // 128, column // 128])


@pytest.mark.parametrize("scale_shape", [(), (1,), (48,), (48, 1), (1, 47), (128, 1), (128, 48), (1, 1, 1, 48)])
def test_other_scales_are_not_a_grid(scale_shape):
    assert not is_block_grid((128, 6144), scale_shape)
    with pytest.raises(ValueError, match="not a block scale"):
        dequantize(torch.zeros(128, 6144).to(torch.float8_e4m3fn), torch.ones(scale_shape))


def test_only_a_matrix_has_a_grid():
    assert not is_block_grid((2, 128, 128), (1, 1))


def test_an_integer_scale_is_refused():
    with pytest.raises(ValueError, match="uint8"):
        dequantize(torch.zeros(128, 128).to(torch.float8_e4m3fn), torch.ones(1, 1, dtype=torch.uint8))
