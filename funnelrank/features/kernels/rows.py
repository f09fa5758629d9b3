"""Passes over a batch that is already encoded."""

import numpy as np
from numba import int32, int64, uint8, uint32

from funnelrank.features.kernels.compiling import kernel, reads, writes
from funnelrank.features.kernels.keys import MISSING


@kernel(reads(int32, 2), writes(int64))
def count_ids(ids: np.ndarray, counts: np.ndarray) -> None:
    """Counts each feature's ids that are not MISSING. `ids` is [features, rows]."""
    for feature in range(counts.size):
        count = 0
        for row in range(ids.shape[1]):
            count += ids[feature, row] != MISSING
        counts[feature] = count


@kernel(reads(int32), uint32, writes(int64))
def count_ids_by_shard(ids: np.ndarray, rows_in_a_shard: int, counts: np.ndarray) -> None:
    """Adds each id to the count of the row-wise shard that holds it."""
    for index in range(ids.size):
        shard = uint32(ids[index]) // rows_in_a_shard
        if ids[index] != MISSING and shard < counts.size:
            counts[shard] += 1


@kernel(reads(int32), writes(uint8))
def set_bits(ids: np.ndarray, bits: np.ndarray) -> None:
    """Sets the bit of each id that is not MISSING. A byte's lowest bit is its first. The ids are not checked."""
    for index in range(ids.size):
        if ids[index] != MISSING:
            bits[ids[index] >> 3] |= 1 << (ids[index] & 7)


@kernel(reads(int32, 2), reads(uint32), writes(int32, 2))
def take_rows(source: np.ndarray, rows: np.ndarray, taken: np.ndarray) -> None:
    """Does `taken[:] = source[:, rows]`. The rows are not checked."""
    for column in range(taken.shape[0]):
        for index in range(rows.size):
            taken[column, index] = source[column, rows[index]]
