"""Which columns of a model's input belong to which feature."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    """A run of columns that comes from one feature."""

    part: str  # embedding, value, history, or one of `CountReader.parts`
    feature: str
    source: str  # the feature's key in the job
    width: int


def widths(blocks: Sequence[Block]) -> dict[str, int]:
    return {f"{block.part}/{block.feature}": block.width for block in blocks}


class Select:
    """Takes the columns of some of the blocks."""

    def __init__(self, blocks: Sequence[Block], is_wanted: Callable[[Block], bool]) -> None:
        self.blocks = list(filter(is_wanted, blocks))
        self.takes_all = len(self.blocks) == len(blocks)
        runs = [(wanted, sum(each.width for each in run)) for wanted, run in groupby(blocks, is_wanted)]
        self._wanted, self._widths = [wanted for wanted, _ in runs], [width for _, width in runs]

    def __call__(self, flat: Tensor) -> Tensor:
        if self.takes_all:
            return flat
        runs = flat.split(self._widths, 1)
        taken = [run for run, is_wanted in zip(runs, self._wanted, strict=True) if is_wanted]
        return torch.cat(taken, 1) if len(taken) > 1 else taken[0] if taken else runs[0][:, :0]
