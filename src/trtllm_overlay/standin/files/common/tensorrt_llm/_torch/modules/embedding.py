"""Stand-in, not TensorRT-LLM: the token table."""

import torch


class Embedding(torch.nn.Module):
    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        super().__init__()
        self.embedding_dim = embedding_dim
        table = torch.zeros(num_embeddings, embedding_dim)
        self.weight = torch.nn.Parameter(table, requires_grad=False)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.weight[input]

    def skip_forward(self, input: torch.Tensor) -> torch.Tensor:
        # The real stub returns uninitialised memory; zeros are as useless, and repeatable.
        return torch.zeros(*input.shape, self.embedding_dim)
