"""Feed made-up verification results to the source's one-model sampler, and read what is logged."""

import contextlib
import enum
import io
import zlib
from collections.abc import Iterator, Sequence
from types import GenericAlias, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from ...probing import Observation, Upstream, symptom, unchanged

SAMPLER = "tensorrt_llm._torch.speculative.spec_sampler_base"
BATCH = 50
STEPS = 70  # 3500 drafts, as in the report
DRAFT_LEN = 3

# For each step, the number of draft tokens that every request has accepted.
DEAD = (0,) * STEPS
HEALTHY = (2, 0, 1, 3, 0) * (STEPS // 5)


class _State(enum.Enum):
    GENERATION_IN_PROGRESS = enum.auto()
    GENERATION_COMPLETE = enum.auto()


def observe(upstream: Upstream) -> Iterator[Observation]:
    for label, steps in {
        "every draft rejected": DEAD * 2,
        "a collapse after a healthy start": HEALTHY * 3 + DEAD * 2,
    }.items():
        log, _ = _serve(upstream, steps)
        right = len(log) == 1 and "had a token accepted" in log[0]
        yield symptom(label, f"{len(log)} line: {_gist(log[0])}" if log else "nothing is logged", right)
    quiet = {
        "healthy drafts": _serve(upstream, HEALTHY),
        "dummy requests": _serve(upstream, DEAD, dummy=True),
        "speculation switched off at run time": _serve(upstream, DEAD, draft_len=0),
    }
    for label, (log, _) in quiet.items():
        yield unchanged(label, " ".join(log) or "nothing is logged")
    _, requests = _serve(upstream, DEAD + HEALTHY)
    checksum = zlib.crc32(repr(requests).encode())
    yield unchanged("requests across the alarm", f"{len(requests[0].tokens)} tokens each, checksum {checksum:08x}")


def _gist(line: str) -> str:
    return line.partition("WARNING: ")[2].partition(",")[0] or line


def _serve(
    upstream: Upstream, steps: Sequence[int], *, dummy: bool = False, draft_len: int = DRAFT_LEN
) -> tuple[list[str], list[SimpleNamespace]]:
    """The lines that a fresh sampler logs, and the requests afterwards."""
    module = _load(upstream)
    sampler = _made(
        getattr(module, "SpecSampler", None) or module.SpecSamplerBase,
        draft_len=DRAFT_LEN,
        max_accepted_path_len=DRAFT_LEN + 1,
        max_seq_len=4096,
    )
    requests = [_request(slot, dummy) for slot in range(BATCH)]
    with contextlib.redirect_stderr(io.StringIO()) as log:
        for step, accepted in enumerate(steps):
            host = _made(
                module.SampleStateTensorsSpec,
                new_tokens=torch.full((DRAFT_LEN + 1, BATCH, 1), step),
                new_tokens_lens=torch.full((BATCH,), accepted + 1),
                next_draft_tokens=torch.full((BATCH, DRAFT_LEN), step + 1),
            )
            # No more than an earlier pipeline stage has: it gets `host` from the last one, and no draft lengths.
            state = _made(
                module.SampleStateSpec,
                requests=requests,
                host=host,
                sampler_event=SimpleNamespace(synchronize=lambda: None),
                runtime_draft_len=draft_len,
            )
            sampler.update_requests(state)
    return log.getvalue().splitlines(), requests


def _load(upstream: Upstream) -> Any:
    def never_stops(*args: object, **options: object) -> bool:
        return False

    def add_token(request: Any, new_tokens: Any, *, beam_idx: int, step: int = 0) -> Any:
        request.tokens.append(new_tokens[step][request.py_seq_slot][beam_idx])
        return request.tokens[-1]

    bases = ("Sampler", "AsyncWorkerMixin", "SampleState", "SampleStateTensors")
    upstream.load(
        real=[SAMPLER],
        stand_ins={
            **{name: type(name, (), {"__class_getitem__": classmethod(GenericAlias)}) for name in bases},
            "logger": mock.Mock(),
            "LlmRequestState": _State,
            "DEFAULT_BEAM_IDX": 0,
            "CONTEXT_NO_DRAFT_TOKEN": None,
            "add_token": add_token,
            "handle_stop_criteria": never_stops,
            "TorchSampler": SimpleNamespace(_handle_stop_criteria=never_stops),
        },
    )
    return upstream.module(SAMPLER)


def _made(cls: type, **fields: object) -> Any:
    """An instance without its constructor, which needs a GPU."""
    instance: object = object.__new__(cls)
    vars(instance).update(fields)
    return instance


def _request(slot: int, dummy: bool) -> SimpleNamespace:
    return SimpleNamespace(
        py_request_id=slot,
        py_seq_slot=slot,
        state=_State.GENERATION_IN_PROGRESS,
        is_dummy=dummy,
        py_decoding_iter=0,
        py_return_context_logits=False,
        py_return_generation_logits=False,
        py_return_log_probs=False,
        tokens=[],
    )
