"""Constructed weights with which one sparse attention layer recalls the cycle that was cued.

Random weights put the best two logits close together, so kernel noise changes tokens. Here each
decision has a wide margin: the indexer ranks cues first, attention looks only at them, and their
value is written where `lm_head` reads the cycle.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from . import glm, tokens
from .folder import Weights, filled, random_matrix

BLOCK = 128

# The parts of the hidden state, each a whole number of FP8 blocks.
CYCLE = slice(0, 128)
PHASE = slice(128, 512)
CUE = slice(512, 640)  # In a cue token, the code of its cycle.
FLAG = slice(640, 896)  # In a cue token, ones.
CONSTANT = slice(896, 1024)  # Ones.

_LATENT_START = glm.HIDDEN - glm.LATENT_RANK
_QUERY = 1.25  # A cue's attention score is then 15, and that of any other token about 0.
_RECALLED = 2.0
_FALLBACK = 0.5
_FAINT = 1 / 64  # Stands for zero: FP8 kernels divide by the largest value of a block.

# `wk` reads the two blocks of FLAG with opposite signs. With its scales the sum is positive and
# cues rank first. In the bare codes it is negative and they rank last. The spread of four is that
# of the real checkpoint in upstream's #18658.
_WK_SCALE_EXPONENTS = (-10, -9, -11, -10, -9, -9, -11, -10)
_WK_FLAG_CODES = (192.0, -384.0)
_WK_NOISE = 32.0


@dataclass(frozen=True)
class Codes:
    """Rows of ±1 that stand for the cycles and the phases."""

    cycles: torch.Tensor
    phases: torch.Tensor

    @property
    def fallback(self) -> torch.Tensor:
        """A guess at the cycle, weak enough for a recalled one to override it."""
        return _FALLBACK * self.cycles[tokens.FALLBACK_CYCLE]


def draw_codes(generator: torch.Generator) -> Codes:
    return Codes(
        cycles=_signs(tokens.CYCLES, _width(CYCLE), generator),
        phases=_signs(tokens.PHASES, _width(PHASE), generator),
    )


def embedding(codes: Codes, generator: torch.Generator) -> torch.Tensor:
    table = _FAINT * _signs(tokens.VOCAB_SIZE, glm.HIDDEN, generator)
    table[:, CONSTANT] = 1
    table[tokens.ORDINARY.start :, CYCLE] = codes.cycles.repeat_interleave(tokens.PHASES, dim=0)
    table[tokens.ORDINARY.start :, PHASE] = codes.phases.repeat(tokens.CYCLES, 1)
    cues = slice(tokens.CUES.start, tokens.CUES.stop)
    table[cues, CUE] = codes.cycles
    table[cues, FLAG] = 1
    return table


def lm_head(codes: Codes) -> torch.Tensor:
    """Picks the next phase of the cycle in the hidden state, and so never a cue or EOS."""
    head = filled(0, tokens.VOCAB_SIZE, glm.HIDDEN)
    previous_phases = codes.phases.roll(1, dims=0)
    head[tokens.ORDINARY.start :, CYCLE] = codes.cycles.repeat_interleave(tokens.PHASES, dim=0)
    head[tokens.ORDINARY.start :, PHASE] = previous_phases.repeat(tokens.CYCLES, 1)
    return head / 16


def wk_scales() -> torch.Tensor:
    """The block scales that turn the indexer's `wk` into FP8 codes without loss."""
    return torch.tensor([[2.0**exponent for exponent in _WK_SCALE_EXPONENTS]], dtype=torch.float32)


def attention(generator: torch.Generator) -> Weights:
    """All heads do the same. None uses position, so RoPE conventions do not matter."""
    cue = torch.eye(_width(CUE), dtype=torch.bfloat16)

    query = filled(0, glm.NOPE_DIM + glm.ROPE_DIM, glm.QUERY_RANK)
    query[: glm.NOPE_DIM] = _QUERY / glm.QUERY_RANK

    latent = filled(0, glm.LATENT_RANK + glm.ROPE_DIM, glm.HIDDEN)
    latent[: glm.LATENT_RANK, _LATENT_START:] = torch.eye(glm.LATENT_RANK)

    key = mean_of(FLAG, rows=glm.NOPE_DIM)[:, _LATENT_START:]
    copies = glm.VALUE_DIM // _width(CUE)
    value = filled(0, glm.VALUE_DIM, glm.HIDDEN)
    value[:, CUE] = cue.repeat(copies, 1)

    output = filled(0, glm.HIDDEN, glm.HEADS * glm.VALUE_DIM)
    output[CYCLE] = cue.repeat(1, glm.HEADS * copies) * _RECALLED / (glm.HEADS * copies)

    return {
        "q_a_proj.weight": mean_of(CONSTANT, rows=glm.QUERY_RANK),
        "q_a_layernorm.weight": filled(1, glm.QUERY_RANK),
        "q_b_proj.weight": query.repeat(glm.HEADS, 1),
        "kv_a_proj_with_mqa.weight": latent,
        "kv_a_layernorm.weight": filled(1, glm.LATENT_RANK),
        "kv_b_proj.weight": torch.cat([key, value[:, _LATENT_START:]]).repeat(glm.HEADS, 1),
        "o_proj.weight": output,
        **_indexer(generator),
    }


def mean_of(part: slice, rows: int) -> torch.Tensor:
    """A projection of which each row averages `part` of the hidden state."""
    matrix = filled(0, rows, glm.HIDDEN)
    matrix[:, part] = 1 / _width(part)
    return matrix


def _indexer(generator: torch.Generator) -> Weights:
    # The direction in key space that queries look for. It avoids the rotated dimensions, and its
    # mean is zero so that k_norm keeps it.
    wanted = filled(0, glm.INDEX_DIM)
    wanted[glm.ROPE_DIM :: 2] = 1
    wanted[glm.ROPE_DIM + 1 :: 2] = -1

    # Noise in keys and queries spares the top-k kernel thousands of equal scores.
    codes = _WK_NOISE * torch.randn(glm.INDEX_DIM, glm.HIDDEN, generator=generator)
    codes[:, FLAG] = torch.outer(wanted.float(), torch.tensor(_WK_FLAG_CODES).repeat_interleave(BLOCK))
    wk = codes.to(torch.float8_e4m3fn).float() * wk_scales().repeat_interleave(BLOCK, dim=1)
    noise = random_matrix(glm.INDEX_HEADS * glm.INDEX_DIM, glm.QUERY_RANK, generator) / 4

    return {
        "indexer.wq_b.weight": wanted.repeat(glm.INDEX_HEADS)[:, None] / glm.QUERY_RANK + noise,
        "indexer.wk.weight": wk.bfloat16(),
        "indexer.k_norm.weight": filled(1, glm.INDEX_DIM),
        # Lifts ordinary tokens clear of the ReLU, so that a cue can rank below all of them.
        "indexer.k_norm.bias": wanted,
        "indexer.weights_proj.weight": mean_of(CONSTANT, rows=glm.INDEX_HEADS),
    }


def _width(part: slice) -> int:
    return int(part.stop - part.start)


def _signs(rows: int, columns: int, generator: torch.Generator) -> torch.Tensor:
    return (2 * torch.randint(2, (rows, columns), generator=generator) - 1).bfloat16()
