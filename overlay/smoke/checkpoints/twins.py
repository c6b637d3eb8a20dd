"""Two FP8 GLM-5 checkpoints that differ only in how the indexer's `wk` is stored.

One holds FP8 codes with block scales, the other the same values in bf16. Both continue the cycle
that the prompt cues. If the scales are dropped, the FP8 twin's indexer ranks the cues last: once
the context passes `index_topk` it loses them, and every token comes from another cycle.

Serve them with the default `load_format` and greedy sampling.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from . import glm, recall, tokens
from .folder import Weights, write_checkpoint
from .recall import BLOCK

_WK = "self_attn.indexer.wk.weight"
_STAY_WIDE = (_WK, "self_attn.indexer.weights_proj.weight")
_SMALLEST_MAXIMUM = 2.0**-10  # Keeps the scale of a block of zeros positive.


@dataclass(frozen=True)
class Twins:
    """Prompts for both twins, and the right answers."""

    seed: int

    def prompt(self, length: int, variant: int = 0) -> list[int]:
        """Never cues the fallback cycle, on which a lost cue would go unnoticed."""
        return tokens.cued_prompt(length, variant % tokens.FALLBACK_CYCLE, f"{self.seed}/{variant}")

    def continuation(self, prompt: Sequence[int], count: int) -> list[int]:
        _, phase = tokens.cycle_and_phase(prompt[-1])
        return tokens.walk(tokens.cued_cycle(prompt), phase, count)


def write(fp8_folder: Path, bf16_folder: Path, seed: int) -> Twins:
    generator = torch.Generator().manual_seed(seed)
    codes = recall.draw_codes(generator)
    embedding = recall.embedding(codes, generator)
    embedding[:, recall.CYCLE] = codes.fallback
    head = recall.lm_head(codes)
    bf16_layer = _quantize_layer(glm.layer(recall.attention(generator), glm.silent_mlp(generator)))
    fp8_layer = bf16_layer | _quantize(_WK, bf16_layer[_WK], recall.wk_scales())

    wk_modules = [f"model.layers.{index}.{_WK}".removesuffix(".weight") for index in range(glm.LAYERS)]
    write_checkpoint(fp8_folder, _config(not_fp8=[]), glm.model(embedding, fp8_layer, head))
    write_checkpoint(bf16_folder, _config(not_fp8=wk_modules), glm.model(embedding, bf16_layer, head))
    return Twins(seed)


def _config(not_fp8: list[str]) -> dict[str, object]:
    quantization = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": ["lm_head", *not_fp8],
    }
    return glm.config(mtp_layers=0) | {"quantization_config": quantization}


def _quantize_layer(layer: Weights) -> Weights:
    quantized = dict(layer)
    for name, weight in layer.items():
        if weight.dim() == 2 and name not in _STAY_WIDE:
            quantized |= _quantize(name, weight, _block_scales(weight))
    return quantized


def _block_scales(weight: torch.Tensor) -> torch.Tensor:
    """Powers of two, which Blackwell's kernels take unchanged. The last row may be ragged."""
    maxima = torch.stack([rows.abs().amax(dim=0).view(-1, BLOCK).amax(dim=1) for rows in torch.split(weight, BLOCK)])
    needed = maxima.float().clamp(min=_SMALLEST_MAXIMUM) / torch.finfo(torch.float8_e4m3fn).max
    return needed.log2().ceil().exp2()


def _quantize(name: str, weight: torch.Tensor, scales: torch.Tensor) -> Weights:
    codes = [
        (rows / row_scales.repeat_interleave(BLOCK)).to(torch.float8_e4m3fn)
        for rows, row_scales in zip(torch.split(weight, BLOCK), scales, strict=True)
    ]
    return {name: torch.cat(codes), f"{name}_scale_inv": scales}
