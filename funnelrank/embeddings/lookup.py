"""The seam between the tables and the dense model.

FBGEMM updates a table during backward, once for each backward pass. So the graph is cut at the
tables' output. The model can then run backward as often as it likes, and one gradient, checked
and clipped, goes into the tables.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from funnelrank.embeddings.transfer import to_device
from funnelrank.features.batch import Bags
from funnelrank.models.inputs import Inputs, Items


@dataclass(frozen=True)
class Lookup:
    inputs: Inputs
    outputs: list[Tensor]
    """What the tables gave, still attached to them."""
    seam: list[Tensor]
    """The same values, detached. `inputs` is computed from these."""

    def update(self, gradients: list[Tensor]) -> None:
        """Trains the tables, with one gradient for each tensor of the seam."""
        moved = [gradient.to(output.device) for gradient, output in zip(gradients, self.outputs, strict=True)]
        torch.autograd.backward(self.outputs, moved)


def as_items(embeddings: Tensor, bags: Bags, gaps: np.ndarray | None = None) -> Items:
    """Pads `embeddings`, one for each id of the bags. The places are worked out on the host."""
    present = np.arange(max(int(bags.lengths.max()), 1)) < bags.lengths[:, None]
    places = to_device(np.flatnonzero(present), embeddings.device)

    def padded(flat: Tensor) -> Tensor:
        return flat.new_zeros(present.size, *flat.shape[1:]).index_copy(0, places, flat).unflatten(0, present.shape)

    buckets = None if gaps is None else padded(to_device(gaps.copy(), embeddings.device))
    return Items(padded(embeddings), to_device(present, embeddings.device), buckets)


def as_one_item(sums: Tensor, bags: Bags) -> Items:
    """A history that the table has pooled. Its one item has the mean of them all."""
    return Items(as_means(sums, bags).unsqueeze(1), to_device(bags.lengths[:, None] > 0, sums.device), None)


def sum_of(embeddings: Tensor, bags: Bags) -> Tensor:
    """Pools `embeddings`, one for each id of the bags. An empty bag gives zeros."""
    rows = np.repeat(np.arange(len(bags.lengths)), bags.lengths)
    sums = embeddings.new_zeros(len(bags.lengths), embeddings.shape[1])
    return sums.index_add(0, to_device(rows, embeddings.device), embeddings)


def as_means(sums: Tensor, bags: Bags) -> Tensor:
    return sums / to_device(np.maximum(bags.lengths, 1, dtype=np.float32)[:, None], sums.device)
