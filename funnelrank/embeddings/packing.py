"""Lays a batch out in one buffer of 32-bit words, so that it reaches a GPU in one copy.

The buffer's first part is the dense model's. Its size follows from the `Shape` alone:

    each task's weight of rows; the batch's `numbers`; each list's lengths; each history's gaps;
    for a listwise loss, the first row of each row's request; hints

The rest is the tables'. Each collection has its ids, their lengths, and for one of items, each id's slot.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, groupby
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funnelrank.embeddings.collections import BAGS, COUNTS, POOLED, Collections
from funnelrank.features.batch import Bags, Batch
from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import MISSING
from funnelrank.models.inputs import Labelling
from funnelrank.stream.requests import first_rows

Shape = tuple[int, ...]
"""What a batch is padded to: its rows, and then the length of each of `Packer.histories`."""
Hints = Callable[[Batch, int], np.ndarray]
"""Further integers that the host works out for the dense model, from a batch and its padded rows."""
_Jagged = tuple[list[np.ndarray], list[np.ndarray], list[int]]
"""Ids, lengths and counts, feature after feature."""


@dataclass(frozen=True)
class Packed:
    batch: Batch
    shape: Shape
    buffer: Tensor
    sizes: list[int]
    """The size of the dense model's part, and then three sizes for each collection."""
    counts: dict[str, int]
    """How many ids each feature has, in the order of the collections."""

    def set_totals(self, totals: np.ndarray) -> None:
        """Writes each task's global row weight, which is known only once the workers have compared their batches."""
        self.buffer.numpy()[: len(totals)].view(np.float32)[:] = totals


class Unpacked(NamedTuple):
    totals: Tensor  # [tasks]
    values: Tensor  # [batch, values]
    labels: Labelling
    lengths: dict[str, Tensor]  # [batch, 1] for each list
    gaps: dict[str, Tensor]  # [batch, length]
    requests: Tensor  # [batch], or empty
    hints: Tensor


class Packer:
    def __init__(self, encoding: Encoding, collections: Collections, is_pinned: bool, has_requests: bool) -> None:
        self._has_requests, self._counts = has_requests, encoding.counts
        self._singles, self._features, self._is_pinned = encoding.singles, collections.features, is_pinned
        self._lists = [each.name for each in encoding.looked_up if each.name not in encoding.singles]
        self._values = sum(encoding.valued.values())
        self.histories = [each for each in encoding.histories if each.name not in self._features.get(BAGS, ())]
        """The histories that the model gets item by item."""

    def least_shape(self, batch: Batch) -> Shape:
        longest = (int(batch.lists[each.name].lengths.max(initial=1)) for each in self.histories)
        return max(len(batch), 1), *longest

    def slots(self, collection: str, shape: Shape) -> dict[str, int]:
        """How many vectors each feature of a collection of items gives for a row. Where it is one, they are summed."""
        lengths = {each.name: length for each, length in zip(self.histories, shape[1:], strict=True)}
        return {name: lengths.get(name, 1) for name in self._features[collection]}

    def pack(self, batch: Batch, shape: Shape, hints: Hints | None = None) -> Packed:
        """Padding looks nothing up, and weighs nothing."""
        rows = shape[0]
        gaps = [_padded_gaps(batch.lists[name], *size) for name, size in self._gap_sizes(shape).items()]
        lengths = [batch.lists[name].lengths[None] for name in self._lists]
        parts = [[np.zeros(batch.tasks, np.int32), batch.numbers.view(np.int32), *lengths, *gaps]]
        parts[0] += [first_rows(batch)[None]] if self._has_requests else []
        parts[0] += [hints(batch, rows)] if hints else []
        counts: dict[str, int] = {}
        for collection, names in self._features.items():
            ids, lengths, its_counts = (
                _single(self._counts.ids(batch)) if collection == COUNTS else self._jagged(batch, names)
            )
            parts += [ids, lengths, [] if collection in POOLED else self._places(batch, collection, shape)]
            counts |= zip(names, its_counts, strict=True)

        def size(array: np.ndarray) -> int:
            return len(array) * (rows if array.ndim == 2 else 1)

        sizes = [sum(map(size, arrays)) for arrays in parts]
        # PyTorch hands a pinned buffer out again only when the copy from it has ended.
        buffer = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=self._is_pinned)
        words, at = buffer.numpy(), 0
        for array in (each for arrays in parts for each in arrays):
            target, at = words[at : at + size(array)], at + size(array)
            if array.ndim == 2:
                target = target.reshape(-1, rows)
                target[:, len(batch) :] = 0
            target[..., : array.shape[-1]] = array
        return Packed(batch, shape, buffer, sizes, counts)

    def _gap_sizes(self, shape: Shape) -> dict[str, tuple[int, int]]:
        lengths = zip(self.histories, shape[1:], strict=True)
        return {each.name: (shape[0], length) for each, length in lengths if each.timestamps}

    def _jagged(self, batch: Batch, names: list[str]) -> _Jagged:
        """A run of single ids is handled at once."""
        runs: list[_Jagged] = []
        for are_single, run in groupby(names, self._singles.__contains__):
            if are_single:
                runs.append(_single(batch.ids[[self._singles[name] for name in run]]))
            else:
                runs += [
                    ([each.ids], [each.lengths[None]], [len(each.ids)]) for each in map(batch.lists.__getitem__, run)
                ]
        ids, lengths, counts = ([each for run in parts for each in run] for parts in zip(*runs, strict=True))
        return ids, lengths, counts

    def _places(self, batch: Batch, collection: str, shape: Shape) -> list[np.ndarray]:
        slots = self.slots(collection, shape)
        starts = accumulate((shape[0] * each for each in slots.values()), initial=0)
        return [
            start + _slots(batch.bags[name], length)
            for (name, length), start in zip(slots.items(), starts, strict=False)
        ]

    def unpack(self, words: Tensor, shape: Shape, tasks: int) -> Unpacked:
        """Views of the dense model's part."""
        rows, timed = shape[0], self._gap_sizes(shape)
        sizes = [tasks + (self._values + 3 * tasks + 1) * rows, len(self._lists) * rows, *map(prod, timed.values())]
        sizes.append(rows * self._has_requests)
        floats, lengths, *gaps, requests, hints = words.split([*sizes, len(words) - sum(sizes)])
        floats = floats.view(torch.float32)
        values, own, joint, _, weight = floats[tasks:].view(-1, rows).split([self._values, tasks, tasks, tasks, 1])
        return Unpacked(
            floats[:tasks],
            values.T,
            Labelling(own, joint, weight[0]),
            dict(zip(self._lists, lengths.view(-1, rows, 1), strict=True)),
            {name: each.view(size) for (name, size), each in zip(timed.items(), gaps, strict=True)},
            requests,
            hints,
        )


def _single(ids: np.ndarray) -> _Jagged:  # [features, rows]
    if (present := ids != MISSING).all():
        return [ids.ravel()], [present], [ids.shape[1]] * len(ids)
    return [ids[present]], [present], present.sum(axis=1).tolist()


def _slots(bags: Bags, length: int) -> np.ndarray:
    """Each id's place in [rows, length]. With a length of one, a row's ids share theirs."""
    rows = bags.rows
    return rows if length == 1 else np.asarray(rows * length + np.arange(len(rows)) - bags.offsets[rows])


def _padded_gaps(bags: Bags, rows: int, length: int) -> np.ndarray:
    assert bags.gaps is not None
    padded = np.zeros(rows * length, np.int32)
    padded[_slots(bags, length)] = bags.gaps
    return padded
