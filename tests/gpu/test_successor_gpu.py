"""The successor model under a reference MTP step. `pytest -s` shows the figures."""

import pytest

from overlay.smoke.checkpoints import successor, tokens
from support.mtp_reference import CACHE_LOST, LAYER_SKIPPED, NO_EMBEDDING, Speculator

pytestmark = pytest.mark.gpu

COUNT = 65
DEFECTS = (None, LAYER_SKIPPED, NO_EMBEDDING, CACHE_LOST)


@pytest.fixture(scope="module")
def model(cuda, tmp_path_factory):
    folder = tmp_path_factory.mktemp("successor")
    return successor.write(folder, seed=0), Speculator(folder, cuda)


@pytest.mark.parametrize("length", [64, 3000, 7000])
def test_acceptance_is_two_when_sound_and_one_with_any_defect(model, length):
    oracle, speculator = model
    by_variant = []
    for variant in range(tokens.CYCLES):
        prompt = oracle.prompt(length, variant)
        generated, lengths = speculator.acceptance_lengths(prompt, COUNT, DEFECTS)
        assert generated == oracle.continuation(prompt, COUNT)
        by_variant.append(lengths)
    mean = {defect: sum(lengths[defect] for lengths in by_variant) / tokens.CYCLES for defect in DEFECTS}
    print(f"\nsuccessor, {length} tokens:", ", ".join(f"{defect or 'sound'} {mean[defect]:.3f}" for defect in mean))

    assert mean[None] == 2
    assert mean[LAYER_SKIPPED] == 1
    assert mean[NO_EMBEDDING] < 1.1
    assert [lengths[CACHE_LOST] for lengths in by_variant] == [
        2 if variant == successor.CACHE_FREE_VARIANT else 1 for variant in range(tokens.CYCLES)
    ]
