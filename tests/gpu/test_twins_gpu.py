"""The twins at the lengths that the smoke suite sends. `pytest -s` shows the figures."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from overlay.smoke.checkpoints import glm, twins
from support.glm_reference import agreement, greedy, load_twin

pytestmark = pytest.mark.gpu

COUNT = 16


@pytest.fixture(scope="module")
def written(cuda, tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    return folder, twins.write(folder / "fp8", folder / "bf16", seed=0)


@pytest.fixture(scope="module")
def pair(cuda, written):
    folder, oracle = written
    return oracle, {
        "bf16": load_twin(folder / "bf16", cuda, fixed=False),
        "fixed": load_twin(folder / "fp8", cuda, fixed=True),
        "stock": load_twin(folder / "fp8", cuda, fixed=False),
    }


@pytest.mark.parametrize(("name", "wk_dtype"), [("fp8", torch.float8_e4m3fn), ("bf16", torch.bfloat16)])
def test_a_twin_loads_completely_into_the_fp8_modules_of_transformers(cuda, written, name, wk_dtype):
    pytest.importorskip("accelerate")
    folder, _ = written
    model, found = AutoModelForCausalLM.from_pretrained(folder / name, device_map=cuda, output_loading_info=True)
    assert not any(found.values()), found
    assert model.model.layers[0].self_attn.indexer.wk.weight.dtype == wk_dtype


@pytest.mark.parametrize("variant", [0, 1])
@pytest.mark.parametrize("length", [1000, glm.INDEX_TOPK - COUNT, glm.INDEX_TOPK + COUNT, 7000, 52000])
def test_twins_agree_with_the_fix_and_part_beyond_index_topk_without_it(pair, length, variant):
    oracle, models = pair
    prompt = oracle.prompt(length, variant)
    tokens = {name: greedy(model, prompt, COUNT)[0] for name, model in models.items()}
    fixed, stock = (agreement(tokens[name], tokens["bf16"]) for name in ("fixed", "stock"))
    print(f"\ntwins, {length} tokens, variant {variant}: agreement {fixed:.2f} with the fix, {stock:.2f} without")

    assert tokens["bf16"] == oracle.continuation(prompt, COUNT)
    assert fixed == 1
    assert stock == (1 if length < glm.INDEX_TOPK else 0)
