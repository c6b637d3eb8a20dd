"""The vocabulary of the synthetic models, and prompts in it.

An ordinary token is a phase of one of eight cycles. A cue token names a cycle. A prompt is random
ordinary tokens with one short run of cues in the middle: a needle that only attention can find.
"""

from __future__ import annotations

import random
from collections.abc import Sequence

SPECIAL_TOKENS = ("pad", "bos", "eos", "unk")
CYCLES = 8
PHASES = 126
CUES = range(8, 8 + CYCLES)
ORDINARY = range(CUES.stop, CUES.stop + CYCLES * PHASES)
VOCAB_SIZE = ORDINARY.stop

# What a model guesses when its attention finds no cue.
FALLBACK_CYCLE = CYCLES - 1

_LONGEST_CUE_RUN = 8
_SHORTEST_PROMPT = 4


def token_at(cycle: int, phase: int) -> int:
    return ORDINARY[cycle * PHASES + phase % PHASES]


def cycle_and_phase(token: int) -> tuple[int, int]:
    if token not in ORDINARY:
        raise ValueError(f"token {token} is on no cycle; end the prompt with an ordinary token")
    return divmod(token - ORDINARY.start, PHASES)


def cued_cycle(prompt: Sequence[int]) -> int:
    cues = {token for token in prompt if token in CUES}
    if len(cues) != 1:
        raise ValueError(f"a prompt must cue exactly one cycle, and this one cues {len(cues)}")
    return CUES.index(cues.pop())


def walk(cycle: int, phase: int, count: int) -> list[int]:
    """The `count` tokens that follow `phase` on `cycle`."""
    return [token_at(cycle, phase + step) for step in range(1, count + 1)]


def cued_prompt(length: int, cycle: int, seed: str) -> list[int]:
    """A prompt that cues `cycle` and ends on it. Equal seeds give equal tokens before the cues."""
    if length < _SHORTEST_PROMPT:
        raise ValueError(f"a prompt needs at least {_SHORTEST_PROMPT} tokens, not {length}")
    chance = random.Random(seed)
    prompt = chance.choices(ORDINARY, k=length)
    run = min(_LONGEST_CUE_RUN, length // _SHORTEST_PROMPT)
    prompt[length // 2 : length // 2 + run] = [CUES[cycle]] * run
    prompt[-1] = token_at(cycle, chance.randrange(PHASES))
    return prompt
