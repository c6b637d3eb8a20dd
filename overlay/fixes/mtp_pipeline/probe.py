"""Builds, splits and loads a small GLM-5 with the source's own code, then decodes and drafts one step."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from ...probing import Observation, Upstream, check, note, symptom, unchanged
from . import probe_parts as parts
from .hook import keep_embedding, keeping_draft_layers


@dataclass(frozen=True)
class Draft:
    states: torch.Tensor
    layer_ran: bool
    embedding_ran: bool


@dataclass(frozen=True)
class Rank:
    """One rank's model after a step, and the hidden states that it computed."""

    model: Any
    states: torch.Tensor


def observe(upstream: Upstream) -> Iterator[Observation]:
    upstream.load(real=parts.REAL, stand_ins=parts.stand_ins())
    (alone,) = _step(upstream, stages=1)
    reference = _draft(alone)
    first, last = _step(upstream, stages=2)
    draft = _draft(last)

    yield symptom("the draft on the last of two ranks", *_compare(draft, reference))
    same = torch.equal(last.states, alone.states)
    yield check("the model's own output on that rank", "what one rank gives" if same else "other values", same)
    if upstream.stage == "before":
        yield from _halves(upstream, draft, reference)
    yield unchanged("one rank", f"{_describe(alone)}, draft {_digest(reference.states)}")
    yield unchanged("the first of two ranks", _describe(first))
    yield unchanged("the middle of three ranks", _describe(_step(upstream, stages=3)[1]))
    yield unchanged("the last of two ranks without MTP", _describe(_step(upstream, stages=2, mtp=False)[1]))


def _halves(upstream: Upstream, stock: Draft, reference: Draft) -> Iterator[Observation]:
    def layers_only(model: Any, split: Callable[[Any], None]) -> None:
        with keeping_draft_layers(model):
            split(model)

    def embedding_only(model: Any, split: Callable[[Any], None]) -> None:
        keep_embedding(model)
        split(model)

    for part, half in (("the MTP layer", layers_only), ("the embedding", embedding_only)):
        with _on_the_last_rank(upstream, half):
            seen, right = _compare(_draft(_step(upstream, stages=2)[1]), reference)
        label = f"the draft with only {part} restored"
        # Where upstream has mended one defect, the other half is rightly enough.
        yield note(label, seen) if stock.layer_ran or stock.embedding_ran else check(label, seen, not right)


def _on_the_last_rank(upstream: Upstream, half: Callable[[Any, Any], None]) -> AbstractContextManager[object]:
    decoder_model = upstream.module(parts.UTILS).DecoderModel
    split = decoder_model.__pp_init__

    def pipeline_init(model: Any) -> None:
        if model.model_config.mapping.is_last_pp_rank():
            half(model, split)
        else:
            split(model)

    return mock.patch.object(decoder_model, "__pp_init__", pipeline_init)


def _step(upstream: Upstream, stages: int, mtp: bool = True) -> list[Rank]:
    """Run the same tokens through every rank in turn."""
    models = [_loaded_model(upstream, rank, stages, mtp) for rank in range(stages)]
    tokens = torch.tensor([3, 14, 15, 9])
    inputs = {"attn_metadata": None, "input_ids": tokens, "position_ids": torch.arange(len(tokens))}
    return [Rank(model, model.model(**inputs)) for model in models]


def _loaded_model(upstream: Upstream, rank: int, stages: int, mtp: bool) -> Any:
    config = parts.Options(
        mapping=upstream.module(parts.MAPPING).Mapping(world_size=stages, rank=rank, pp_size=stages),
        spec_config=parts.Options(spec_dec_mode=parts.OneModelMtp(), max_draft_len=1) if mtp else None,
        pretrained_config=parts.Options(
            model_type="glm_moe_dsa",
            vocab_size=parts.VOCABULARY,
            hidden_size=parts.HIDDEN,
            num_hidden_layers=parts.DEPTH,
            num_nextn_predict_layers=1,
            torch_dtype=torch.float32,
        ),
    )
    deepseek = upstream.module(parts.DEEPSEEK)
    with mock.patch.object(torch.cuda, "Stream", object):
        model = deepseek.DeepseekV3ForCausalLM(config)
    deepseek.DeepseekV3WeightLoader(model).load_weights(_checkpoint())
    return model


def _checkpoint() -> dict[str, torch.Tensor]:
    seeded = torch.Generator().manual_seed(0)
    rows = {"embed_tokens": parts.VOCABULARY} | {f"layers.{index}": parts.HIDDEN for index in range(parts.DEPTH + 1)}
    return {f"model.{name}.weight": torch.randn(rows[name], parts.HIDDEN, generator=seeded) / 4 for name in rows}


def _draft(rank: Rank) -> Draft:
    """Call the MTP layer as the draft worker does."""
    layer, embedding = rank.model.draft_model.mtp_layers[0], rank.model.draft_model.embed_tokens
    tokens = torch.tensor([14, 15, 9, 26])
    states = layer(
        input_ids=tokens,
        position_ids=torch.arange(len(tokens)),
        hidden_states=rank.states,
        embed_tokens=embedding,
        attn_metadata=None,
        spec_metadata=None,
        all_rank_num_tokens=None,
    )
    embedding(tokens)  # a stubbed layer never asks, and both defects should show
    return Draft(states, layer.runs > 0, embedding.runs > 0)


def _compare(draft: Draft, reference: Draft) -> tuple[str, bool]:
    ran = {"the MTP layer": draft.layer_ran, "the embedding": draft.embedding_ran}
    idle = " and ".join(name for name in ran if not ran[name])
    same = torch.equal(draft.states, reference.states)
    outcome = "what one rank gives" if same else "not what one rank gives"
    return f"{outcome}: {idle} did not run" if idle else outcome, same


def _describe(rank: Rank) -> str:
    modules = dict(rank.model.named_modules())
    stubbed = [name for name, module in modules.items() if module.forward == getattr(module, "skip_forward", None)]
    weights = dict(rank.model.named_parameters())
    state = _digest(rank.states, *weights.values(), names=(stubbed, list(weights)))
    return f"{len(weights)} weights, {len(stubbed)} stubs, sha256 {state}"


def _digest(*tensors: torch.Tensor, names: object = None) -> str:
    return hashlib.sha256(repr((names, [tensor.tolist() for tensor in tensors])).encode()).hexdigest()[:8]
