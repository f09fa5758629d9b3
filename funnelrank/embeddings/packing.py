"""Lays a batch's ids end to end, feature after feature, as FBGEMM and TorchRec take them."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from funnelrank.embeddings.transfer import to_device
from funnelrank.features.batch import Batch
from funnelrank.features.encoding import Encoding


class Packer:
    def __init__(self, names: list[str], encoding: Encoding, device: torch.device) -> None:
        self.names, self._device = names, device
        singles = encoding.singles
        self._are_single = singles.keys() >= set(names)
        self._places = slice(None) if names == list(singles) else [singles[name] for name in names if name in singles]

    def ids(self, batch: Batch) -> Tensor:
        if self._are_single and batch.singles is not None:
            return to_device(batch.singles[self._places].astype(np.int64).ravel(), self._device)
        return to_device(np.concatenate([batch.bags[name].ids for name in self.names], dtype=np.int64), self._device)

    def lengths(self, batch: Batch) -> Tensor:
        if self._are_single and batch.singles is not None:
            return _one_to_a_bag(len(self.names) * len(batch.weight), self._device)[0]
        lengths = np.concatenate([batch.bags[name].lengths for name in self.names], dtype=np.int64)
        return to_device(lengths, self._device)

    def offsets(self, batch: Batch) -> Tensor:
        if self._are_single and batch.singles is not None:
            return _one_to_a_bag(len(self.names) * len(batch.weight), self._device)[1]
        offsets: Tensor = torch.ops.fbgemm.asynchronous_complete_cumsum(self.lengths(batch))
        return offsets


@lru_cache(maxsize=4)
def _one_to_a_bag(bags: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Lengths and offsets, which are the same in batch after batch."""
    return to_device(np.ones(bags, np.int64), device), to_device(np.arange(bags + 1), device)
