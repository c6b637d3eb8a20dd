import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlay.smoke.checkpoints import tokens
from support.components import REPOSITORY

cycles = st.integers(0, tokens.CYCLES - 1)


@given(length=st.integers(4, 3000), cycle=cycles, seed=st.text(max_size=3))
def test_a_prompt_has_its_length_cues_its_cycle_and_ends_on_it(length, cycle, seed):
    prompt = tokens.cued_prompt(length, cycle, seed)
    assert len(prompt) == length
    assert all(token in tokens.ORDINARY or token in tokens.CUES for token in prompt)
    assert tokens.cued_cycle(prompt) == tokens.cycle_and_phase(prompt[-1])[0] == cycle


def test_the_cues_of_a_long_prompt_are_in_neither_its_first_nor_its_last_2048_tokens():
    prompt = tokens.cued_prompt(7000, 0, "seed")
    assert set(tokens.CUES).isdisjoint(prompt[:2048] + prompt[-2048:])


def test_prompts_share_a_prefix_only_when_they_share_a_seed():
    prefix = tokens.cued_prompt(200, 0, "a")[:100]
    assert tokens.cued_prompt(3000, 0, "a")[:100] == prefix
    assert tokens.cued_prompt(200, 0, "b")[:4] != prefix[:4]


@given(cycle=cycles, phase=st.integers(0, tokens.PHASES - 1))
def test_a_walk_visits_its_whole_cycle_before_it_repeats(cycle, phase):
    lap = tokens.walk(cycle, phase, tokens.PHASES)
    assert {tokens.cycle_and_phase(token) for token in lap} == {(cycle, step) for step in range(tokens.PHASES)}
    assert lap[-1] == tokens.token_at(cycle, phase)


def test_prompts_without_a_known_answer_are_refused():
    with pytest.raises(ValueError, match="at least 4 tokens"):
        tokens.cued_prompt(3, 0, "seed")
    with pytest.raises(ValueError, match="on no cycle"):
        tokens.cycle_and_phase(tokens.CUES[0])
    with pytest.raises(ValueError, match="cues 2"):
        tokens.cued_cycle(tokens.cued_prompt(8, 0, "seed") + tokens.cued_prompt(8, 1, "seed"))


def test_prompts_need_no_torch():
    code = "import sys, overlay.smoke.checkpoints.tokens; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY).returncode == 0
