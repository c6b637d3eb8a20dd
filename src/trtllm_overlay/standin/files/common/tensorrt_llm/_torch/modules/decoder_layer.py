"""Stand-in, not TensorRT-LLM: the base of every layer, with the stub that other stages get."""

from typing import Any

import torch


class DecoderLayer(torch.nn.Module):
    def skip_forward(self, *, hidden_states: torch.Tensor, **kwargs: Any) -> Any:
        return (hidden_states, kwargs["residual"]) if "residual" in kwargs else hidden_states
