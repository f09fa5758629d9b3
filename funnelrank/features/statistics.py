"""Fits one vocabulary, one set of bins or one scale to sampled values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MOST_VALUES = 100_000
_FEWEST_ROWS = 64


def by_frequency(keys: pa.ChunkedArray) -> pa.Array:
    """The distinct keys, commonest first. Ties go by value, so the order of rows does not matter."""
    counts = pa.Table.from_struct_array(pc.value_counts(keys.drop_null()))
    return counts.sort_by([("counts", "descending"), ("values", "ascending")])["values"].combine_chunks()


def fit_vocabulary(keys: pa.ChunkedArray, max_size: int | None) -> tuple[pa.Array, int]:
    """The values, and the table's rows: by default, room for as many values again."""
    values = by_frequency(keys)[: max_size - 1 if max_size else _MOST_VALUES]
    return values, max_size or max(2 * len(values) + 1, _FEWEST_ROWS)


def fit_edges(numbers: np.ndarray, bins: int) -> list[float]:
    """Quantile edges, midway between values. A very common value takes one bin, not most of them."""
    values, counts = np.unique(numbers, return_counts=True)
    cuts = np.arange(len(values) - 1)
    if len(values) > bins:
        largest = np.sort(counts)[::-1]
        rest = counts.sum() - np.concatenate([[0], np.cumsum(largest[: bins - 1])])
        fair = rest / (bins - np.arange(bins))  # a bin's share, once the k commonest have a bin each
        weights = np.minimum(counts, fair[np.argmax(largest[:bins] <= fair)])
        middles = (np.cumsum(weights) - weights / 2) / weights.sum()
        cuts = np.flatnonzero(np.diff((middles * bins).astype(int)))
    return [float(edge) for edge in values[cuts] / 2 + values[cuts + 1] / 2]


def fit_scale(numbers: np.ndarray) -> tuple[float, float]:
    """The median, and the typical distance from it of the values that differ from it."""
    if not len(numbers):
        return 0.0, 1.0
    centre = float(np.quantile(numbers, 0.5, method="lower"))
    distances = np.abs(numbers[numbers != centre] - centre)
    return centre, float(np.quantile(distances, 0.75, method="lower")) if len(distances) else 1.0
