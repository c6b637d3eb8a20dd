"""A GLM-5 model with an MTP layer whose every draft is right, if the layer really runs.

The target follows each token with the next one on its cycle. The MTP layer gets the phase from the
embedding, and the cycle only by attending to the cue in its own cache. Acceptance length is 2 when
all is well, and 1 when the layer is skipped, lacks the embedding or has lost its cache.

Serve it with the default `load_format`, greedy sampling and `max_draft_len: 1`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from . import glm, recall, tokens
from .folder import Weights, filled, under, write_checkpoint

# Drafts for this variant are right even when the cache holds no cue at all. If it alone is
# accepted, the MTP layer runs and its cache is at fault.
CACHE_FREE_VARIANT = tokens.FALLBACK_CYCLE


@dataclass(frozen=True)
class Successor:
    """Prompts for the model, and the right answers."""

    seed: int

    def prompt(self, length: int, variant: int = 0) -> list[int]:
        """Prompts of one variant share the first half of the shorter one. Do not mix variants."""
        return tokens.cued_prompt(length, variant % tokens.CYCLES, f"{self.seed}/{variant}")

    def continuation(self, prompt: Sequence[int], count: int) -> list[int]:
        return tokens.walk(*tokens.cycle_and_phase(prompt[-1]), count)


def write(folder: Path, seed: int) -> Successor:
    generator = torch.Generator().manual_seed(seed)
    codes = recall.draw_codes(generator)
    attention = recall.attention(generator)
    silent_attention = attention | {"o_proj.weight": torch.zeros_like(attention["o_proj.weight"])}
    target = glm.model(
        recall.embedding(codes, generator),
        glm.layer(silent_attention, glm.silent_mlp(generator)),
        recall.lm_head(codes),
    )
    mtp = glm.layer(attention, glm.silent_moe(generator)) | _mtp_parts(codes)
    weights = target | under(f"model.layers.{glm.LAYERS}", mtp)
    write_checkpoint(folder, glm.config(mtp_layers=1), weights)
    return Successor(seed)


def _mtp_parts(codes: recall.Codes) -> Weights:
    from_embedding = torch.eye(glm.HIDDEN, dtype=torch.bfloat16)
    one = recall.mean_of(recall.CONSTANT, rows=1)
    from_embedding[recall.CYCLE] = codes.fallback[:, None] * one
    from_target = filled(0, glm.HIDDEN, glm.HIDDEN)
    return {
        "enorm.weight": filled(1, glm.HIDDEN),
        "hnorm.weight": filled(1, glm.HIDDEN),
        "eh_proj.weight": torch.cat([from_embedding, from_target], dim=1),
        "shared_head.norm.weight": filled(1, glm.HIDDEN),
    }
