"""Write one checkpoint folder in the Hugging Face layout."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from .tokens import SPECIAL_TOKENS, VOCAB_SIZE

Weights = dict[str, torch.Tensor]

WEIGHTS_FILE = "model.safetensors"

_TOKEN_IDS = {f"{role}_token_id": SPECIAL_TOKENS.index(role) for role in ("pad", "bos", "eos")}
_CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }} {% endfor %}"


def under(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": tensor for name, tensor in weights.items()}


def random_matrix(rows: int, columns: int, generator: torch.Generator) -> torch.Tensor:
    """A projection that keeps the size of its input."""
    return torch.randn(rows, columns, generator=generator).mul_(columns**-0.5).bfloat16()


def filled(value: float, *shape: int) -> torch.Tensor:
    return torch.full(shape, value, dtype=torch.bfloat16)


def write_checkpoint(folder: Path, config: Mapping[str, object], weights: Weights) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write_weights(folder, weights)
    _write_tokenizer(folder)
    _write_json(folder / "generation_config.json", _TOKEN_IDS)
    # Last, so that a folder left by an interrupted run is not taken for a model.
    _write_json(
        folder / "config.json",
        {"vocab_size": VOCAB_SIZE, "dtype": "bfloat16", **_TOKEN_IDS, **config},
    )


def _write_weights(folder: Path, weights: Weights) -> None:
    # Layers share tensors, which safetensors refuses.
    copies = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
    save_file(copies, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())},
        "weight_map": dict.fromkeys(weights, WEIGHTS_FILE),
    }
    _write_json(folder / f"{WEIGHTS_FILE}.index.json", index)


def _write_tokenizer(folder: Path) -> None:
    """Token 17 is the word `t17`, so text and ids convert both ways without loss."""
    special = {f"{role}_token": f"<{role}>" for role in SPECIAL_TOKENS}
    words = [*special.values(), *(f"t{token}" for token in range(len(special), VOCAB_SIZE))]
    vocabulary = {word: token for token, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=special["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE, **special},
    )


def _write_json(path: Path, content: Mapping[str, object]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
