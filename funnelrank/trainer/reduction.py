"""The step's sums over the workers, as an operator that the compiler leaves alone and that a capture stops at."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

Reduce = Callable[[Tensor], object]
REDUCE: ContextVar[Reduce] = ContextVar("reduce")


@torch.library.custom_op("funnelrank::sum_over_workers", mutates_args=["tensor"])
def sum_over_workers(tensor: Tensor) -> None:
    REDUCE.get()(tensor)


@contextmanager
def reducing_by(reduce: Reduce) -> Iterator[None]:
    token = REDUCE.set(reduce)
    try:
        yield
    finally:
        REDUCE.reset(token)
