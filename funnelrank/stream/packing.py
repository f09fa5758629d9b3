"""Lays a batch out in one buffer of 32-bit words, so that it reaches a GPU in one copy.

The buffer's first part is the dense model's. Its size follows from the `Shape` alone:

    each task's weight of rows; the batch's `numbers`; each list's lengths;
    for a listwise loss, the first row of each row's request; each history's gaps

The rest is the tables':

    a matrix of single ids, with MISSING where a row has none; the lists' ids;
    for each collection of items, each id's slot

The ids come in *columns*: first the matrix's, and then the lists. A key's counts read the same column as its embedding.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from funnelrank.features.batch import Bags, Batch
from funnelrank.features.collections import COUNTS, Collections, gives_items
from funnelrank.features.encoding import Encoding
from funnelrank.features.kernels.rows import count_ids, count_ids_by_shard
from funnelrank.features.keymaps import MISSING
from funnelrank.stream.requests import first_rows

Shape = tuple[int, ...]
"""What a batch is padded to: its rows, and then the length of each of `Packer.histories`."""
_SHORTEST_HISTORY = 16


@dataclass(frozen=True)
class Destination:
    """Where packed batches go. The default is a lone worker's CPU."""

    allocate: Callable[[int], Any] = partial(np.empty, dtype=np.int32)  # noqa: RUF009
    """Returns a buffer of this many words, of which NumPy can take a view."""
    workers: int = 1
    rows_in_a_shard: Mapping[str, int] = field(default_factory=dict)
    """By feature, for those whose table is split by rows."""


@dataclass(frozen=True)
class Packed:
    batch: Batch
    """Its matrices are views of the buffer."""
    shape: Shape
    buffer: Any
    sizes: list[int]
    """The sizes of the dense model's part, of the single ids, of the lists' ids, and of each collection's slots."""
    columns: Mapping[str, int]
    """The column that each feature reads."""
    column_counts: np.ndarray  # [columns]: how many ids each has
    shard_counts: np.ndarray  # [features, workers]: the ids of a feature that a worker's shard would look up

    def set_totals(self, totals: np.ndarray) -> None:
        """Writes each task's global row weight, which is known only once the workers have compared their batches."""
        np.asarray(self.buffer)[: len(totals)].view(np.float32)[:] = totals


class Packer:
    def __init__(
        self, encoding: Encoding, collections: Collections, has_requests: bool, destination: Destination
    ) -> None:
        self.has_requests, self.destination = has_requests, destination
        self._counts, self._features = encoding.counts, collections.features
        self._values = sum(encoding.valued.values())
        self.histories = collections.item_histories
        self.item_collections = list(filter(gives_items, collections.features))
        self.lists = [feature.name for feature in encoding.looked_up if feature.name not in encoding.singles]
        singles = [*encoding.singles, *(f"{COUNTS}/{name}" for name in encoding.counts.numbers)]
        self.single_columns = len(singles)
        self.columns = {name: at for at, name in enumerate([*singles, *self.lists])}
        """The column that each feature of the collections reads."""
        for name in encoding.counts.features:
            self.columns.setdefault(f"{COUNTS}/{name}", self.columns[name])
        self._feature_columns = np.array(list(self.columns.values()), np.intp)
        self._split_features = [
            (at, column, destination.rows_in_a_shard[name])
            for at, (name, column) in enumerate(self.columns.items())
            if name in destination.rows_in_a_shard
        ]

    def least_shape(self, runs: Sequence[Batch]) -> Shape:
        """Returns the smallest shape that holds these runs of rows, end to end."""
        longest = (max(run.lists[history.name].lengths.max(initial=1) for run in runs) for history in self.histories)
        return max(sum(map(len, runs)), 1), *map(int, longest)

    def padded_shape(self, runs: Sequence[Batch], usual_rows: int, most_rows: int) -> Shape:
        """Returns one of a few shapes, so that workers mostly agree on it, and few graphs are captured.

        The rows double until the batch fits, and so do the lengths of all the histories together.
        """
        rows, *lengths = self.least_shape(runs)
        length = _doubled(_SHORTEST_HISTORY, max(lengths, default=1))
        histories = (min(length, history.max_length) for history in self.histories)
        return min(_doubled(usual_rows, rows), most_rows), *histories

    def slots(self, collection: str, shape: Shape) -> dict[str, int]:
        """How many vectors each feature of a collection of items gives for a row. Where it is one, they are summed."""
        lengths = {history.name: length for history, length in zip(self.histories, shape[1:], strict=True)}
        return {name: lengths.get(name, 1) for name in self._features[collection]}

    def gap_shapes(self, shape: Shape) -> dict[str, tuple[int, int]]:
        """Returns the rows and the length of each history that has timestamps."""
        lengths = zip(self.histories, shape[1:], strict=True)
        return {history.name: (shape[0], length) for history, length in lengths if history.timestamps}

    def dense_sizes(self, shape: Shape, tasks: int) -> list[int]:
        """Returns the words in each piece of the dense model's part. Each history with gaps has a piece."""
        rows, gaps = shape[0], map(prod, self.gap_shapes(shape).values())
        numbers = self._values + 3 * tasks + 1
        return [tasks, numbers * rows, len(self.lists) * rows, rows * self.has_requests, *gaps]

    def pack(self, runs: Sequence[Batch], shape: Shape) -> Packed:
        """Joins one or more runs of rows straight into a new buffer. Padding looks nothing up, and weighs nothing."""
        rows, filled = shape[0], sum(map(len, runs))
        sizes = [sum(self.dense_sizes(shape, runs[0].tasks)), self.single_columns * rows, _ids_in(runs, self.lists)]
        sizes += [_ids_in(runs, self._features[collection]) for collection in self.item_collections]
        buffer = self.destination.allocate(sum(sizes))
        dense, single_ids, list_ids, *slots = _split(np.asarray(buffer), sizes)
        totals, numbers, lengths, requests, *gaps = _split(dense, self.dense_sizes(shape, runs[0].tasks))
        single_ids, numbers = single_ids.reshape(-1, rows), numbers.view(np.float32).reshape(-1, rows)

        totals[:], numbers[:, filled:], single_ids[:, filled:] = 0, 0, MISSING
        dense[len(totals) + numbers.size :] = 0
        features = len(runs[0].singles)
        batch = Batch.join_into(runs, single_ids[:features, :filled], numbers[:, :filled])
        for name, column in zip(self._counts.numbers, single_ids[features:, :filled], strict=True):
            self._counts.write_number_ids(batch, name, column)
        if self.has_requests:
            requests[:filled] = first_rows(batch)

        lists = [batch.lists[name] for name in self.lists]
        for bags, words in zip(lists, lengths.reshape(-1, rows), strict=True):
            words[:filled] = bags.lengths
        if lists:
            np.concatenate([bags.ids for bags in lists], out=list_ids)
        for (name, (_, length)), words in zip(self.gap_shapes(shape).items(), gaps, strict=True):
            words[_slots(batch.lists[name], length)] = batch.lists[name].gaps
        for collection, words in zip(self.item_collections, slots, strict=True):
            np.concatenate(self._places(batch, collection, shape), out=words)
        return Packed(batch, shape, buffer, sizes, self.columns, *self._count(single_ids, [bags.ids for bags in lists]))

    def repacked(self, packed: Packed, shape: Shape) -> Packed:
        """Returns the batch in the shape that the workers have agreed on, which it mostly has already."""
        return packed if packed.shape == shape else self.pack([packed.batch], shape)

    def _count(self, single_ids: np.ndarray, list_ids: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Returns `column_counts` and `shard_counts`. With them, the host never has to ask the device for a size."""
        column_counts = np.array([0] * len(single_ids) + [len(ids) for ids in list_ids], np.int64)
        count_ids(single_ids, column_counts[: len(single_ids)])
        shard_counts = column_counts[self._feature_columns, None].repeat(self.destination.workers, 1)
        for feature, column, rows_in_a_shard in self._split_features:
            ids = single_ids[column] if column < len(single_ids) else list_ids[column - len(single_ids)]
            shard_counts[feature] = 0
            count_ids_by_shard(ids, rows_in_a_shard, shard_counts[feature])
        return column_counts, shard_counts

    def _places(self, batch: Batch, collection: str, shape: Shape) -> list[np.ndarray]:
        slots = self.slots(collection, shape)
        starts = accumulate((shape[0] * length for length in slots.values()), initial=0)
        return [
            start + _slots(batch.bags_of(name), length)
            for (name, length), start in zip(slots.items(), starts, strict=False)
        ]


def _ids_in(runs: Sequence[Batch], features: list[str]) -> int:
    return sum(len(run.bags_of(name).ids) for run in runs for name in features)


def _split(words: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    return [words[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def _doubled(size: int, needed: int) -> int:
    return size << (-(-needed // size) - 1).bit_length()


def _slots(bags: Bags, length: int) -> np.ndarray:
    """Each id's place in [rows, length]. With a length of one, a row's ids share theirs."""
    rows = bags.rows
    return rows if length == 1 else np.asarray(rows * length + np.arange(len(rows)) - bags.offsets[rows])
