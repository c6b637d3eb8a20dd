"""Our dequantization against upstream's Triton kernel, taken from the source that the environment names."""

import ast
import importlib.util

import pytest
import torch

from overlay.fixes.indexer_wk_scale.dequantize import dequantize, grid_shape

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.upstream,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]


@pytest.fixture
def weight_dequant(upstream_source, tmp_path):
    """The kernel and its wrapper, in a file of their own: Triton reads a kernel's text from disk."""
    pytest.importorskip("triton")
    tree = ast.parse((upstream_source / "tensorrt_llm/_torch/models/modeling_deepseekv3.py").read_bytes())
    wanted = [node for node in tree.body if getattr(node, "name", "") in ("weight_dequant", "weight_dequant_kernel")]
    file = tmp_path / "upstream_kernel.py"
    file.write_text("\n".join(["import torch, triton, triton.language as tl", *map(ast.unparse, wanted)]))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.weight_dequant


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("shape", [(128, 6144), (128, 7168), (576, 7168), (130, 257), (127, 129), (1, 300), (300, 5)])
def test_bit_equal_to_upstreams_kernel(weight_dequant, shape, device):
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(0, 256, shape, dtype=torch.uint8, generator=generator)
    # Every code but the two that are not a number.
    codes = bits.masked_fill(bits & 0x7F == 0x7F, 0).view(torch.float8_e4m3fn)
    scale = torch.empty(grid_shape(shape)).uniform_(0.000556, 0.0034, generator=generator)

    theirs = weight_dequant(codes.cuda(), scale.cuda()).cpu()
    ours = dequantize(codes.to(device), scale).cpu()

    assert torch.equal(ours.view(torch.int32), theirs.view(torch.int32))
    assert not torch.equal(theirs, codes.float())
