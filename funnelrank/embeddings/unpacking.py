"""Reads a packed batch on the device. Every size is known on the host, so nothing here waits for the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funnelrank.features.keymaps import MISSING
from funnelrank.models.inputs import Labelling
from funnelrank.stream.packing import Packed, Packer, Shape


class Unpacked(NamedTuple):
    """Views of the dense model's part."""

    totals: Tensor  # [tasks]
    values: Tensor  # [batch, values]
    labels: Labelling
    lengths: dict[str, Tensor]  # [batch, 1] for each list
    gaps: dict[str, Tensor]  # [batch, length]
    requests: Tensor  # [batch], or empty


class Jagged(NamedTuple):
    """Ids as FBGEMM takes them: column after column, and within a column, row after row."""

    ids: Tensor
    lengths: Tensor  # [columns, batch]
    counts: np.ndarray  # [columns]: the sums of `lengths`, on the host


def unpack_dense(packer: Packer, words: Tensor, shape: Shape, tasks: int) -> Unpacked:
    totals, numbers, lengths, requests, *gaps = words.split(packer.dense_sizes(shape, tasks))
    rows, gap_shapes = shape[0], packer.gap_shapes(shape)
    numbers = numbers.view(torch.float32).view(-1, rows)
    values, own, joint, _, weight = numbers.split([len(numbers) - 3 * tasks - 1, tasks, tasks, tasks, 1])
    return Unpacked(
        totals.view(torch.float32),
        values.T,
        Labelling(own, joint, weight[0]),
        dict(zip(packer.lists, lengths.view(-1, rows, 1), strict=True)),
        {name: part.view(size) for (name, size), part in zip(gap_shapes.items(), gaps, strict=True)},
        requests,
    )


def unpack_ids(packer: Packer, packed: Packed, words: Tensor, single_ids: Tensor, list_ids: Tensor) -> Jagged:
    """Returns all the columns of ids. The lengths of single ids, which are 0 or 1, are made here and not sent."""
    rows, present = packed.shape[0], single_ids != MISSING
    ids, lengths = single_ids, present.int()
    count = int(packed.column_counts[: packer.single_columns].sum())
    if count < len(single_ids):
        ids = single_ids.index_select(0, present.nonzero_static(size=count).view(-1))
    if packer.lists:
        _, _, list_lengths, *_ = words.split(packer.dense_sizes(packed.shape, packed.batch.tasks))
        ids, lengths = torch.cat([ids, list_ids]), torch.cat([lengths, list_lengths])
    return Jagged(ids, lengths.view(-1, rows), packed.column_counts)


class ColumnSelection:
    """Takes some columns of a `Jagged`, in a fixed order and perhaps more than once, with one kernel."""

    def __init__(self, columns: list[int], device: torch.device) -> None:
        self._on_host = np.array(columns, np.intp)
        self.on_device = torch.tensor(columns, dtype=torch.int32, device=device)
        self._is_in_order = columns == list(range(len(columns)))

    def __call__(self, jagged: Jagged) -> Jagged:
        if self._is_in_order and len(self._on_host) == len(jagged.counts):
            return jagged
        counts = jagged.counts[self._on_host]
        lengths, ids, _ = torch.ops.fbgemm.permute_2D_sparse_data(
            self.on_device, jagged.lengths, jagged.ids, None, int(counts.sum())
        )
        return Jagged(ids, lengths, counts)
