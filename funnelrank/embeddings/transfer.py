"""Moves a batch to the device, and its ids to the workers that hold them, while the last batch is computed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedTensor

from funnelrank.features.batch import Batch


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """From pageable memory, a copy to a GPU would make the host wait for all that the GPU has queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Sent:
    """One collection's ids on their way. `stream` is where the GPU moves them; on a CPU it is None.

    The exchange has two rounds, of counts and of ids. The host needs the counts before it can start the second.
    """

    def __init__(self, collection: Any, ids: Any, stream: torch.cuda.Stream | None) -> None:
        self._collection, self._stream = collection, stream
        self._context = collection.create_context()
        self._counts, self._ids = collection.input_dist(self._context, ids), None

    def advance(self) -> Any:
        if self._ids is None:
            with on(self._stream):
                self._ids = self._counts.wait()
        return self._ids

    def look_up(self) -> Callable[[], Any]:
        """Starts the embeddings on their way back, and gives the call that waits for them."""
        with on(self._stream):
            ids = self.advance().wait()
        if self._stream:
            main = torch.cuda.current_stream()
            main.wait_stream(self._stream)
            for each in (ids, self._context):  # or the allocator would reuse their memory too soon
                each.record_stream(main)
        wait: Callable[[], Any] = self._collection.compute_and_output_dist(self._context, ids).wait
        return wait


class Kept(NamedTuple):
    """A lone worker's bags. Each call gives the vectors of the next few of `keys`, side by side."""

    calls: Sequence[Callable[[], Tensor]]
    keys: list[str]
    widths: list[int]

    def advance(self) -> None:
        pass

    def look_up(self) -> Callable[[], Any]:
        pooled = [call() for call in self.calls]
        return partial(KeyedTensor, self.keys, self.widths, torch.cat(pooled, 1) if len(pooled) > 1 else pooled[0])


def on(stream: torch.cuda.Stream | None) -> AbstractContextManager[Any]:
    return torch.cuda.stream(stream) if stream else nullcontext()


@dataclass(frozen=True)
class Request:
    batch: Batch
    sent: Mapping[str, Sent | Kept]

    def advance(self) -> None:
        """Optional. It is best called once the GPU has work queued, since the host waits in it."""
        for each in self.sent.values():
            each.advance()
