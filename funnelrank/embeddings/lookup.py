"""From the tables' output to the dense model's input.

FBGEMM updates a table during backward, once for each backward pass. So the graph is cut at the tables' output. The
model can then run backward as often as it likes, and one gradient, checked and clipped, goes into the tables.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funnelrank.embeddings.unpacking import Unpacked, unpack_dense
from funnelrank.features.collections import COUNTS, gives_items
from funnelrank.features.encoding import Encoding
from funnelrank.models.inputs import Inputs, Items
from funnelrank.stream.packing import Packer, Shape


class Lookup(NamedTuple):
    """What the tables gave for a batch. The tensors' sizes follow from `shape` alone."""

    shape: Shape
    tasks: int
    order: dict[str, list[str]]
    """The features of the bags and of the counts, in the order of their columns, which depends on the plan."""
    words: Tensor
    """The dense model's part of the packed batch."""
    vectors: dict[str, Tensor]
    """By collection: [batch, columns] for the bags and the counts, and [slots, width] for items."""

    def update(self, gradients: Sequence[Tensor]) -> None:
        """Trains the tables, with a gradient for each of `vectors`."""
        torch.autograd.backward(list(self.vectors.values()), list(gradients))


def as_inputs(lookup: Lookup, encoding: Encoding, packer: Packer) -> tuple[Inputs, Unpacked]:
    batch, rows = unpack_dense(packer, lookup.words, lookup.shape, lookup.tasks), lookup.shape[0]
    blocks: dict[str, Tensor] = {}  # [batch, width], or a history's [batch, length, width]
    by_item = {each.name for each in packer.histories}
    counts = _counts(lookup)
    for collection, vectors in lookup.vectors.items():
        if collection == COUNTS:
            continue
        order = lookup.order.get(collection, [])
        if gives_items(collection):
            slots = packer.slots(collection, lookup.shape)
            for name, block in zip(slots, vectors.split([rows * each for each in slots.values()]), strict=True):
                blocks[name] = block.unflatten(0, (rows, -1)) if name in by_item else block
        elif order == list(encoding.singles) and not batch.lengths:  # as the model takes them
            return Inputs(vectors, batch.values, {}, counts), batch
        else:
            widths = {each.name: encoding.tables[each.table].dim for each in encoding.looked_up}
            blocks |= zip(order, vectors.split([widths[name] for name in order], 1), strict=True)
    for name, lengths in batch.lengths.items():
        if name not in by_item:
            blocks[name] = blocks[name] / lengths.clamp(min=1)
    histories = {}
    for name in (each.name for each in encoding.histories):
        items = blocks[name] if name in by_item else blocks[name].unsqueeze(1)  # one item, which is their mean
        present = torch.arange(items.shape[1], device=items.device) < batch.lengths[name]
        histories[name] = Items(items, present, batch.gaps.get(name))
    pooled = torch.cat([batch.values[:, :0], *(blocks[each.name] for each in encoding.pooled)], 1)
    return Inputs(pooled, batch.values, histories, counts), batch


def _counts(lookup: Lookup) -> Tensor | None:
    """The counts, with their columns sorted by feature name."""
    if (counts := lookup.vectors.get(COUNTS)) is None or (order := lookup.order[COUNTS]) == sorted(order):
        return counts
    blocks = dict(zip(order, counts.chunk(len(order), 1), strict=True))
    return torch.cat([blocks[name] for name in sorted(order)], 1)
