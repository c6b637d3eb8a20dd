"""The synthetic checkpoints, judged on the CPU by transformers in the image's version."""

import filecmp
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from overlay.smoke.checkpoints import glm, qwen, recall, successor, tokens, twins
from support.glm_reference import BLOCK, FP8, agreement, greedy, load_twin, read_checkpoint, times_scales
from support.mtp_reference import CACHE_LOST, LAYER_SKIPPED, NO_EMBEDDING, Speculator

SEED = 0
# A small index_topk puts short prompts where the GPU tests put long ones.
TOPK = 32
WK = [f"model.layers.{index}.self_attn.indexer.wk.weight" for index in range(glm.LAYERS)]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    qwen.write_target(root / "qwen", SEED)
    qwen.write_eagle3_head(root / "head", SEED)
    yield SimpleNamespace(
        root=root,
        successor=successor.write(root / "successor", SEED),
        twins=twins.write(root / "fp8", root / "bf16", SEED),
    )
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def speculator(written):
    return Speculator(written.root / "successor", "cpu", index_topk=TOPK)


def load(folder, **options):
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    return model, {problem: names for problem, names in found.items() if names}


@pytest.mark.parametrize("name", ["qwen", "head", "successor", "fp8", "bf16"])
def test_tokenizer_and_configs_agree(written, name):
    folder = written.root / name
    tokenizer, config = AutoTokenizer.from_pretrained(folder), AutoConfig.from_pretrained(folder)
    prompt = written.twins.prompt(40)
    assert tokenizer.encode(tokenizer.decode(prompt)) == prompt
    assert tokenizer.apply_chat_template([{"role": "user", "content": "t17 what"}])["input_ids"] == [
        17,
        tokenizer.unk_token_id,
    ]
    assert len(tokenizer) == config.vocab_size == qwen.VOCAB_SIZE
    assert tokenizer.eos_token_id == config.eos_token_id == GenerationConfig.from_pretrained(folder).eos_token_id
    assert config.dtype == torch.bfloat16


def test_the_qwen_target_loads_completely_and_runs(written):
    model, problems = load(written.root / "qwen")
    assert problems == {}
    assert model.config.layer_types.count("linear_attention") == 6
    assert model(torch.tensor([[17, 18, 19]])).logits.isfinite().all()


def test_the_eagle3_head_is_a_llama_layer_that_attends_over_twice_the_width(written):
    # transformers has no EAGLE3, so its Llama layer judges all but EAGLE3's additions.
    config, target = (AutoConfig.from_pretrained(written.root / name) for name in ("head", "qwen"))
    hidden = target.hidden_size
    with torch.device("meta"):
        layer = LlamaDecoderLayer(config, 0)
    expected = {f"midlayer.{name}": tuple(tensor.shape) for name, tensor in layer.state_dict().items()}
    for projection in "qkv":
        name = f"midlayer.self_attn.{projection}_proj.weight"
        expected[name] = (expected[name][0], 2 * hidden)
    expected |= {
        "midlayer.hidden_norm.weight": (hidden,),
        "fc.weight": (hidden, 3 * hidden),
        "norm.weight": (hidden,),
        "lm_head.weight": (config.draft_vocab_size, hidden),
    }
    _, weights = read_checkpoint(written.root / "head")
    assert {name: tuple(tensor.shape) for name, tensor in weights.items()} == expected
    assert config.draft_vocab_size == target.vocab_size


def test_the_successor_model_loads_but_for_its_mtp_layer_and_yields_every_successor(written):
    model, problems = load(written.root / "successor", attn_implementation="eager")
    assert set(problems) == {"unexpected_keys"}
    assert all(name.startswith(f"model.layers.{glm.LAYERS}.") for name in problems["unexpected_keys"])
    assert model.lm_head.weight is not model.model.embed_tokens.weight

    with torch.no_grad():
        best = model(torch.tensor(tokens.ORDINARY).view(-1, 8)).logits.flatten(0, 1).topk(2)
    assert best.indices[:, 0].tolist() == [written.successor.continuation([token], 1)[0] for token in tokens.ORDINARY]
    assert (best.values[:, 1] < 0.9 * best.values[:, 0]).all()


@pytest.mark.parametrize("length", [4, 3 * TOPK])
@pytest.mark.parametrize(("variant", "without_cache"), [(0, 1), (successor.CACHE_FREE_VARIANT, 2)])
def test_drafts_are_right_only_with_the_layer_its_embedding_and_its_cache(
    written, speculator, length, variant, without_cache
):
    prompt = written.successor.prompt(length, variant)
    # Noise in place of the embedding hits the right phase now and then.
    expected = {None: 2, LAYER_SKIPPED: 1, NO_EMBEDDING: pytest.approx(1, abs=0.2), CACHE_LOST: without_cache}
    assert speculator.acceptance_lengths(prompt, 13, expected) == (written.successor.continuation(prompt, 13), expected)


@pytest.mark.parametrize("name", ["fp8", "bf16"])
def test_a_twin_has_the_tensors_of_the_model_and_a_scale_for_each_fp8_block(written, name):
    # transformers needs Triton to load FP8 as it is, so tests/gpu does that.
    config = AutoConfig.from_pretrained(written.root / name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    wide = ("weights_proj", *config.quantization_config["modules_to_not_convert"])
    expected = {key: (tensor.shape, torch.bfloat16) for key, tensor in model.state_dict().items()}
    for key, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and not key.endswith(wide):
            shape = module.weight.shape
            expected[f"{key}.weight"] = (shape, FP8)
            expected[f"{key}.weight_scale_inv"] = (tuple(math.ceil(size / BLOCK) for size in shape), torch.float32)
    _, stored = read_checkpoint(written.root / name)
    assert {key: (tensor.shape, tensor.dtype) for key, tensor in stored.items()} == expected
    assert all((tensor > 0).all() for key, tensor in stored.items() if key.endswith("_scale_inv"))


def test_the_twins_differ_only_in_how_wk_is_stored(written):
    fp8, bf16 = (read_checkpoint(written.root / name)[1] for name in ("fp8", "bf16"))
    for name in WK:
        codes, scales = fp8.pop(name), fp8.pop(f"{name}_scale_inv")
        assert scales.max() == 4 * scales.min()
        assert torch.equal(times_scales(codes, scales), bf16.pop(name).float())
    assert fp8.keys() == bf16.keys()
    assert all(torch.equal(fp8[name].view(torch.uint8), bf16[name].view(torch.uint8)) for name in fp8)


@pytest.mark.parametrize(("name", "fixed", "beyond_topk"), [("bf16", False, 1), ("fp8", True, 1), ("fp8", False, 0)])
def test_only_the_unfixed_fp8_twin_goes_wrong_and_only_beyond_index_topk(written, name, fixed, beyond_topk):
    model = load_twin(written.root / name, "cpu", fixed=fixed, index_topk=TOPK)

    def share_right(length, variant):
        prompt = written.twins.prompt(length, variant)
        return agreement(greedy(model, prompt, 3)[0], written.twins.continuation(prompt, 3))

    assert share_right(TOPK - 3, variant=0) == 1
    assert share_right(TOPK + 16, variant=1) == beyond_topk
    assert share_right(300, variant=tokens.FALLBACK_CYCLE) == beyond_topk


@pytest.mark.parametrize("seed", [SEED, SEED + 1])
def test_the_seed_decides_the_bytes(written, tmp_path, seed):
    twins.write(tmp_path / "fp8", tmp_path / "bf16", seed)
    successor.write(tmp_path / "successor", seed)
    qwen.write_eagle3_head(tmp_path / "head", seed)
    for folder in list(tmp_path.iterdir()):
        names = [path.name for path in folder.iterdir()]
        _, different, missing = filecmp.cmpfiles(folder, written.root / folder.name, names, shallow=False)
        assert (different, missing) == ([] if seed == SEED else ["model.safetensors"], [])
        shutil.rmtree(folder)


@given(seed=st.integers(0, 2**32))
def test_any_seed_gives_codes_far_enough_apart_for_a_wide_margin(seed):
    codes = recall.draw_codes(torch.Generator().manual_seed(seed))
    for rows in (codes.cycles.float(), codes.phases.float()):
        assert (rows @ rows.T).fill_diagonal_(0).max() < 0.5 * rows.shape[1]
