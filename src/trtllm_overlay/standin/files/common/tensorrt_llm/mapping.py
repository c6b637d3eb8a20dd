"""Stand-in, not TensorRT-LLM: where one rank sits among the tensor and pipeline groups."""


class Mapping:
    def __init__(
        self,
        world_size: int = 1,
        rank: int = 0,
        *,
        tp_size: int = 1,
        pp_size: int = 1,
        enable_attention_dp: bool = False,
    ) -> None:
        if world_size != tp_size * pp_size or rank not in range(world_size):
            raise ValueError(f"no rank {rank} of {world_size} in a {tp_size} x {pp_size} grid")
        self.world_size, self.rank = world_size, rank
        self.tp_size, self.pp_size, self.cp_size = tp_size, pp_size, 1
        self.pp_rank, self.tp_rank = divmod(rank, tp_size)
        self.cp_rank = 0
        self.enable_attention_dp = enable_attention_dp

    def has_pp(self) -> bool:
        return self.pp_size != 1

    def is_first_pp_rank(self) -> bool:
        return not self.pp_rank

    def is_last_pp_rank(self) -> bool:
        return self.pp_rank + 1 == self.pp_size

    def pp_layers(self, num_layers: int) -> list[int]:
        """This stage's run of layers; early stages take the remainder."""
        share, spare = divmod(num_layers, self.pp_size)
        start = self.pp_rank * share + min(self.pp_rank, spare)
        return list(range(start, start + share + (self.pp_rank < spare)))
