"""Stand-in, not TensorRT-LLM: the link between stages, which here run in turn in one process."""

from collections import deque

import torch

_in_flight: deque[list[torch.Tensor]] = deque()


def pp_send_tensors(tensors: list[torch.Tensor]) -> None:
    _in_flight.append([tensor.clone() for tensor in tensors])


def pp_recv_tensors(tensors: list[torch.Tensor]) -> None:
    for buffer, sent in zip(tensors, _in_flight.popleft(), strict=True):
        buffer.copy_(sent)
