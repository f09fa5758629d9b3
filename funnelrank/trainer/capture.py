"""Records a function's kernels as CUDA graphs, and replays them. Each all-reduce ends one graph and begins the next."""

import gc
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funnelrank.trainer.reduction import REDUCE, reducing_by


class Captured:
    """Capturing runs the function, so the caller must restore its state. Each call overwrites the previous outputs."""

    def __init__(
        self, function: Callable[..., list[Tensor]], example: Sequence[Tensor], like: "Captured | None"
    ) -> None:
        """It shares its memory with `like`, which takes the same pool and the same stream."""
        self._inputs = [each.clone() for each in example]
        self._place: Any = like._place if like else (torch.cuda.graph_pool_handle(), torch.cuda.Stream())
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._summed: list[Tensor] = []
        torch.cuda.synchronize()
        with torch.cuda.stream(self._place[1]):
            try:
                function(*self._inputs)  # libraries make their handles and workspaces on first use
                with warnings.catch_warnings(action="ignore"):
                    torch.cuda.set_sync_debug_mode("error")  # a capture that fails midway is hard to clean up after
                function(*self._inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
                torch.cuda.synchronize()
            gc.collect()  # freeing an old graph would break the capture
            torch.cuda.empty_cache()  # the graphs' pool cannot borrow from it
            self._begin()
            try:
                with reducing_by(self._pause):
                    self._outputs = function(*self._inputs)
            finally:
                self._graphs[-1].capture_end()

    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        # The default mode would fail when the stream's threads pin a buffer.
        self._graphs[-1].capture_begin(self._place[0], capture_error_mode="thread_local")

    def _pause(self, summed: Tensor) -> None:
        self._graphs[-1].capture_end()
        self._summed.append(summed)
        self._begin()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        for fixed, each in zip(self._inputs, inputs, strict=True):
            fixed.copy_(each)
        self._graphs[0].replay()
        for tensor, graph in zip(self._summed, self._graphs[1:], strict=True):
            REDUCE.get()(tensor)
            graph.replay()
        return self._outputs
