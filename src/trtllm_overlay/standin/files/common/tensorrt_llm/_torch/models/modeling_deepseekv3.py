"""A stand-in for TensorRT-LLM's DeepSeek weight loader, which GLM-5 uses too."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn


def weight_dequant(x: torch.Tensor, s: torch.Tensor, block_size: int = 128) -> torch.Tensor:
    rows, columns = (torch.arange(size) // block_size for size in x.shape)
    return x.float() * s[rows][:, columns]


class DeepseekV3WeightLoader:
    def __init__(self, model: nn.Module, is_draft_model: bool = False) -> None:
        self.model = model

    def load_weights(self, weights: dict[str, Any]) -> None:
        for name, module in self.model.named_modules():
            own = dict(module.named_parameters(recurse=False))
            if not own:
                continue
            module_weights = {
                key.removeprefix(f"{name}."): weights[key] for key in weights if key.startswith(f"{name}.")
            }
            # As upstream, only this one projection has its scale applied by the loader.
            if name.split(".")[-1] == "kv_b_proj":
                scale = module_weights["weight_scale_inv"]
                module.weight.data.copy_(weight_dequant(module_weights["weight"], scale))
            elif hasattr(module, "load_weights"):
                module.load_weights(weights=[module_weights])
            else:
                for key, parameter in own.items():
                    parameter.data.copy_(module_weights[key][...])
