"""Write a checkpoint with GLM-5's tensor names and sizes to time the doctor: python large_checkpoint.py DIR.

The shards are sparse files. Only the headers and the `wk` tensors take room on the disk.
"""

import json
import math
import random
import struct
import sys
from pathlib import Path

LAYERS, DENSE_LAYERS, HIDDEN = 79, 3, 6144
ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
ATTENTION = {
    "q_a_proj": (2048, HIDDEN),
    "q_b_proj": (16384, 2048),
    "kv_a_proj_with_mqa": (576, HIDDEN),
    "kv_b_proj": (28672, 512),
    "o_proj": (HIDDEN, 16384),
    "indexer.wq_b": (4096, 2048),
    "indexer.wk": (128, HIDDEN),
}
EXPERT = {"gate_proj": (2048, HIDDEN), "up_proj": (2048, HIDDEN), "down_proj": (HIDDEN, 2048)}


def write_large_checkpoint(folder, shards=282, experts=256):
    """Returns the number of tensors."""
    folder.mkdir(parents=True)
    config = {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "index_topk": 2048}
    (folder / "config.json").write_text(json.dumps(config))
    tensors, places = list(_tensors(experts)), {}
    for number in range(shards):
        name = f"model-{number + 1:05}-of-{shards:05}.safetensors"
        part = tensors[number * len(tensors) // shards : (number + 1) * len(tensors) // shards]
        _write_shard(folder / name, part)
        places |= {tensor: name for tensor, _, _ in part}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}, indent=2))
    return len(tensors)


def _tensors(experts):
    for layer in range(LAYERS):
        linears = {f"self_attn.{name}": shape for name, shape in ATTENTION.items()}
        for block in ["mlp"] if layer < DENSE_LAYERS else [f"mlp.experts.{expert}" for expert in range(experts)]:
            linears |= {f"{block}.{name}": shape for name, shape in EXPERT.items()}
        yield f"model.layers.{layer}.input_layernorm.weight", "BF16", (HIDDEN,)
        for name, shape in linears.items():
            yield f"model.layers.{layer}.{name}.weight", "F8_E4M3", shape
            yield f"model.layers.{layer}.{name}.weight_scale_inv", "F32", [math.ceil(side / 128) for side in shape]


def _write_shard(path, tensors):
    header, end = {}, 0
    for name, dtype, shape in tensors:
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    chance = random.Random(0)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, dtype, shape in tensors:
            if ".wk." in name:
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                file.write(_values(chance, dtype, math.prod(shape)))
        file.truncate(8 + len(text) + end)


def _values(chance, dtype, count):
    if dtype == "F32":
        return struct.pack(f"<{count}f", *(chance.uniform(0.000556, 0.0034) for _ in range(count)))
    return chance.randbytes(count).replace(b"\x7f", b"\0").replace(b"\xff", b"\0")  # The two codes for NaN.


if __name__ == "__main__":
    print(write_large_checkpoint(Path(sys.argv[1])), "tensors")
