"""An operator's own checkpoint: which tests it fits, and how it is spread over GPUs."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .faults import UsageError
from .options import Options

WK_SUFFIX = ".self_attn.indexer.wk.weight"
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    pp: int = 1
    ep: int | None = None

    @property
    def gpus(self) -> int:
        return self.tp * self.pp

    def with_stages(self, pp: int) -> Layout:
        """The same GPUs in another number of stages, so that a large model still fits."""
        tp = self.gpus // pp if self.gpus % pp == 0 else self.gpus
        ep = tp if self.ep and (self.ep == self.tp or tp % self.ep) else self.ep
        return Layout(tp, pp, ep)

    def settings(self) -> dict[str, Any]:
        experts = {"moe_expert_parallel_size": self.ep} if self.ep else {}
        return {"tensor_parallel_size": self.tp, "pipeline_parallel_size": self.pp, **experts}


@dataclass(frozen=True)
class OwnModel:
    folder: Path
    draft_head: Path | None
    layout: Layout
    settings: Mapping[str, Any]
    tests: tuple[str, ...]

    def settings_for(self, layout: Layout) -> Mapping[str, Any]:
        """The server refuses a `pp_partition` that is meant for another number of stages."""
        partition = self.settings.get("pp_partition")
        if isinstance(partition, list) and len(partition) != layout.pp:
            return {key: value for key, value in self.settings.items() if key != "pp_partition"}
        return self.settings


def read_own_model(options: Options) -> OwnModel | None:
    if options.model is None:
        return None
    try:
        config = json.loads((options.model / "config.json").read_bytes())
        fits = {
            "eagle3-hybrid-kv": options.draft_head,
            "mtp-pipeline": not options.draft_head and config.get("num_nextn_predict_layers"),
            "indexer-wk-scale": config.get("index_topk") and fp8_wk_tensors(options.model),
        }
    except (OSError, ValueError, AttributeError) as error:
        raise UsageError(f"Cannot read the checkpoint in {options.model}: {error}. Check its files.") from error
    return OwnModel(
        folder=options.model.absolute(),
        draft_head=options.draft_head.absolute() if options.draft_head else None,
        layout=Layout(options.tp_size, options.pp_size, options.ep_size),
        settings=_read_settings(options.serve_config) if options.serve_config else {},
        tests=tuple(name for name, fit in fits.items() if fit),
    )


def fp8_wk_tensors(folder: Path) -> list[str]:
    headers = (read_header(file) for file in sorted(folder.glob("*.safetensors")))
    entries = (entry for header in headers for entry in header.items())
    return [name for name, tensor in entries if name.endswith(WK_SUFFIX) and tensor["dtype"] == "F8_E4M3"]


def read_header(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        if size > min(MAX_HEADER_BYTES, file.stat().st_size):
            raise ValueError(f"{file.name} is not a whole safetensors file")
        return dict(json.loads(stream.read(size)))


def _read_settings(file: Path) -> dict[str, Any]:
    import yaml

    try:
        settings = yaml.safe_load(file.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read {file}: {error}. Give --serve-config a file that trtllm-serve takes.") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{file} is not a YAML mapping. Give --serve-config a file that trtllm-serve takes.")
    # The options give the parallel sizes, and each test its own speculation.
    ours = (*Layout(ep=1).settings(), "moe_tensor_parallel_size", "speculative_config")
    return {key: value for key, value in settings.items() if key not in ours}
