"""The step's all-reduce, as a custom operator that the compiler leaves alone and that splits a CUDA graph capture."""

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
