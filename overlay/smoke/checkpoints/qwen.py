"""A small Qwen3.5 hybrid and an EAGLE3 head for it, with random weights.

Serve the target with `load_format: dummy`, which covers the head too, and name the head's folder
in `speculative_config.speculative_model`. The weights are written all the same, for loaders that
read them. Any token can come out, so send `ignore_eos` and expect drafts, not acceptance.
"""

from __future__ import annotations

from pathlib import Path

import torch

from . import tokens
from .folder import Weights, filled, random_matrix, under, write_checkpoint

VOCAB_SIZE = tokens.VOCAB_SIZE

# EAGLE3 captures three layers, and its default choice needs at least six.
_LAYER_TYPES = (["linear_attention"] * 3 + ["full_attention"]) * 2
_CAPTURED_LAYERS = 3
_HIDDEN = 1024
_INTERMEDIATE = 3584
_HEADS = 8
_KV_HEADS = 2
_HEAD_DIM = 256
_DRAFT_HEAD_DIM = _HIDDEN // _HEADS
_LINEAR_HEADS = 16
_LINEAR_HEAD_DIM = 128
_CONV_KERNEL = 4
_ROPE = {"rope_type": "default", "rope_theta": 10_000_000}

_SHARED_CONFIG: dict[str, object] = {
    "hidden_size": _HIDDEN,
    "intermediate_size": _INTERMEDIATE,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _KV_HEADS,
    "attention_bias": False,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
}
_TARGET_CONFIG = _SHARED_CONFIG | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_hidden_layers": len(_LAYER_TYPES),
    "layer_types": _LAYER_TYPES,
    "full_attention_interval": 4,
    "head_dim": _HEAD_DIM,
    "attn_output_gate": True,
    "rope_parameters": {**_ROPE, "partial_rotary_factor": 0.25},
    "linear_num_key_heads": _LINEAR_HEADS,
    "linear_num_value_heads": _LINEAR_HEADS,
    "linear_key_head_dim": _LINEAR_HEAD_DIM,
    "linear_value_head_dim": _LINEAR_HEAD_DIM,
    "linear_conv_kernel_dim": _CONV_KERNEL,
    "mlp_only_layers": [],
}
_HEAD_CONFIG = _SHARED_CONFIG | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "head_dim": _DRAFT_HEAD_DIM,
    "rope_parameters": _ROPE,
    "draft_vocab_size": VOCAB_SIZE,
}


def write_target(folder: Path, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    # Qwen3.5's norms multiply by one plus their weight.
    common = {
        "input_layernorm.weight": filled(0, _HIDDEN),
        "post_attention_layernorm.weight": filled(0, _HIDDEN),
        **under("mlp", _mlp(generator)),
    }
    layers = {
        "linear_attention": common | under("linear_attn", _linear_attention(generator)),
        "full_attention": common | under("self_attn", _gated_attention(generator)),
    }
    weights = {
        "model.embed_tokens.weight": random_matrix(VOCAB_SIZE, _HIDDEN, generator),
        "model.norm.weight": filled(0, _HIDDEN),
        "lm_head.weight": random_matrix(VOCAB_SIZE, _HIDDEN, generator),
    }
    for index, layer_type in enumerate(_LAYER_TYPES):
        weights |= under(f"model.layers.{index}", layers[layer_type])
    write_checkpoint(folder, _TARGET_CONFIG, weights)


def write_eagle3_head(folder: Path, seed: int) -> None:
    """The head borrows the target's embedding, and attends over it joined to the hidden state."""
    generator = torch.Generator().manual_seed(seed)
    keys = _KV_HEADS * _DRAFT_HEAD_DIM
    layer = {
        "input_layernorm.weight": filled(1, _HIDDEN),
        "hidden_norm.weight": filled(1, _HIDDEN),
        "post_attention_layernorm.weight": filled(1, _HIDDEN),
        "self_attn.q_proj.weight": random_matrix(_HIDDEN, 2 * _HIDDEN, generator),
        "self_attn.k_proj.weight": random_matrix(keys, 2 * _HIDDEN, generator),
        "self_attn.v_proj.weight": random_matrix(keys, 2 * _HIDDEN, generator),
        "self_attn.o_proj.weight": random_matrix(_HIDDEN, _HIDDEN, generator),
        **under("mlp", _mlp(generator)),
    }
    weights = {
        "fc.weight": random_matrix(_HIDDEN, _CAPTURED_LAYERS * _HIDDEN, generator),
        "norm.weight": filled(1, _HIDDEN),
        "lm_head.weight": random_matrix(VOCAB_SIZE, _HIDDEN, generator),
        **under("midlayer", layer),
    }
    write_checkpoint(folder, _HEAD_CONFIG, weights)


def _mlp(generator: torch.Generator) -> Weights:
    return {
        "gate_proj.weight": random_matrix(_INTERMEDIATE, _HIDDEN, generator),
        "up_proj.weight": random_matrix(_INTERMEDIATE, _HIDDEN, generator),
        "down_proj.weight": random_matrix(_HIDDEN, _INTERMEDIATE, generator),
    }


def _gated_attention(generator: torch.Generator) -> Weights:
    queries, keys = _HEADS * _HEAD_DIM, _KV_HEADS * _HEAD_DIM
    return {
        "q_proj.weight": random_matrix(2 * queries, _HIDDEN, generator),  # Queries and their gate.
        "k_proj.weight": random_matrix(keys, _HIDDEN, generator),
        "v_proj.weight": random_matrix(keys, _HIDDEN, generator),
        "o_proj.weight": random_matrix(_HIDDEN, queries, generator),
        "q_norm.weight": filled(0, _HEAD_DIM),
        "k_norm.weight": filled(0, _HEAD_DIM),
    }


def _linear_attention(generator: torch.Generator) -> Weights:
    width = _LINEAR_HEADS * _LINEAR_HEAD_DIM
    return {
        "in_proj_qkv.weight": random_matrix(3 * width, _HIDDEN, generator),
        "in_proj_z.weight": random_matrix(width, _HIDDEN, generator),
        "in_proj_b.weight": random_matrix(_LINEAR_HEADS, _HIDDEN, generator),
        "in_proj_a.weight": random_matrix(_LINEAR_HEADS, _HIDDEN, generator),
        "conv1d.weight": random_matrix(3 * width, _CONV_KERNEL, generator).unsqueeze(1),
        "dt_bias": filled(1, _LINEAR_HEADS),
        "A_log": torch.zeros(_LINEAR_HEADS, dtype=torch.float32),
        "norm.weight": filled(1, _LINEAR_HEAD_DIM),
        "out_proj.weight": random_matrix(_HIDDEN, width, generator),
    }
