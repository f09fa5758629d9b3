"""The parts of the tables that one worker holds, and their initial weights."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funnelrank.seeds import derive_seed

INITIAL_RANGE = 0.01
_ROWS_IN_A_DRAW = 4096


class Shard(NamedTuple):
    """A box of a larger tensor. `tensor` is the live memory, not a copy."""

    name: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    tensor: Tensor


def whole(name: str, tensor: Tensor) -> Shard:
    """A tensor of which every worker holds the same copy."""
    return Shard(name, tuple(tensor.shape), (0,) * tensor.dim(), tensor)


def fill(shard: Shard, table: str, seed: int) -> None:
    """Each weight is a function of the seed, the table and its place, however the table is sharded."""
    (top, left), (rows, columns) = shard.offsets, shard.tensor.shape
    for draw in range(top // _ROWS_IN_A_DRAW, -(-(top + rows) // _ROWS_IN_A_DRAW)):
        origin = draw * _ROWS_IN_A_DRAW
        first, last = max(top, origin), min(top + rows, origin + _ROWS_IN_A_DRAW)
        random = np.random.default_rng(derive_seed(seed, "table", table, draw))
        uniform = random.random((last - origin, shard.shape[1]), np.float32)[first - origin :, left : left + columns]
        shard.tensor[first - top : last - top] = torch.from_numpy((2 * uniform - 1) * INITIAL_RANGE)
