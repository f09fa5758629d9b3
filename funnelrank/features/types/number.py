"""`number`: a bin, which has an embedding, and a value that is near linear about the centre and tames outliers."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.features.batch import Columns
from funnelrank.features.keymaps import MISSING, Table
from funnelrank.features.types.base import Encoded, Evidence, FeatureColumn, Input, LookedUp, Stack
from funnelrank.parquet.columns import KeyKind, as_numbers, in_one_unit

_LARGEST_VALUE = 10.0
_MOST_COMPARED_EDGES = 128


class Number(LookedUp):
    job_types = ("number",)
    learnt = ("edges", "centre", "scale", "is_time", "is_float32", "range")
    fixed = ("bins",)

    kind: Literal["number"] = "number"
    edges: list[float]
    centre: float
    scale: float
    is_time: bool = False
    is_float32: bool = False
    """The log's 19.99 is then not quite a request's. Counts go by the exact value, so the request's is rounded too."""
    range: tuple[float, float] | None = None
    """What fitting saw. A value is held within it, since the model has learnt nothing of what lies beyond."""

    @property
    def width(self) -> int:
        return 1

    @property
    def table_rows(self) -> int:
        return len(self.edges) + 1

    @classmethod
    def sample(cls, column: FeatureColumn, values: pa.Array, keys: KeyKind) -> pa.Array:
        return pa.array(as_numbers(column.name, values))

    @classmethod
    def fit(cls, column: FeatureColumn, evidence: Evidence) -> Self:
        feature, numbers = column.feature, evidence.values[column.name].to_numpy()
        numbers = numbers[np.isfinite(numbers)]
        centre, scale = _fit_scale(numbers)
        if isinstance(feature.serve_as, str):
            raise UserError(
                f"features.{column.source}.serve_as: must be a number, because the feature has type: number."
            )
        served = float(centre if feature.serve_as is None else feature.serve_as) if feature.role else None
        edges, is_time = fit_edges(numbers, feature.bins or 0), evidence.manifest.holds_times(column.name)
        seen = (float(numbers.min()), float(numbers.max())) if len(numbers) else None
        fitted: dict[str, Any] = {"edges": edges, "centre": centre, "scale": scale, "range": seen}
        with np.errstate(over="ignore"):
            fitted["is_float32"] = bool((numbers % 1).any() and (numbers.astype(np.float32) == numbers).all())
        return cls(**column.names, **fitted, table=column.table, served=served, is_time=is_time)

    def grown_from(self, old: Self) -> Self:
        """The range widens, or a number that was constant or small on the first day would be held so for ever."""
        grown = super().grown_from(old)
        if not (old.range and self.range):
            return grown
        ends = (*old.range, *self.range)
        return grown.model_copy(update={"range": (min(ends), max(ends))})

    def request_columns(self, tables: Mapping[str, Table]) -> dict[str, Input]:
        return {self.name: number_input(self.centre, self.is_time)}

    @cached_property
    def _alone(self) -> "_Numbers":
        return _Numbers([self])

    def encode(self, rows: Columns, tables: Mapping[str, Table], others: Mapping[str, Encoded]) -> Encoded:
        bins, values = self._alone(rows[self.name])
        return Encoded(bins[0], values)

    def likeness(self, tables: Mapping[str, Table]) -> Hashable:
        return self.kind, self.is_time

    @classmethod
    def stack(cls, features: Sequence[Self], tables: Mapping[str, Table]) -> Stack:
        return _Numbers(features)


class _Numbers:
    """Encodes one feature's column, or those of several, end to end. Each parameter is [features, 1]."""

    def __init__(self, features: Sequence[Number]) -> None:
        self._name, self._is_time = features[0].name, features[0].is_time
        fitted = [(each.centre, each.scale, *(each.range or (-np.inf, np.inf))) for each in features]
        self._centre, self._scale, self._low, self._high = np.array(fitted).T[..., None]
        self._narrow = np.flatnonzero([each.is_float32 for each in features])
        self._edges = np.full((len(features), max(len(each.edges) for each in features)), np.nan)  # none reaches NaN
        for edges, each in zip(self._edges, features, strict=True):
            edges[: len(each.edges)] = each.edges

    def __call__(self, columns: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        numbers = in_one_unit(self._name, columns, self._is_time).reshape(len(self._edges), -1)
        numbers = np.minimum(np.maximum(numbers, self._low), self._high)
        with np.errstate(over="ignore"):
            if len(self._narrow):
                numbers[self._narrow] = numbers[self._narrow].astype(np.float32)
            values = _asinh((numbers - self._centre) / self._scale).astype(np.float32)
        bins, values = _bins(numbers, self._edges), values.clip(-_LARGEST_VALUE, _LARGEST_VALUE)
        if np.count_nonzero(missing := np.isnan(numbers)):
            bins[missing], values[missing] = MISSING, 0.0
        return bins, values


def number_input(example: float, is_time: bool) -> Input:
    if is_time:
        return Input("time", False, f"{np.datetime64(int(example), 's')}Z")
    return Input("number", False, example)


def _asinh(numbers: np.ndarray) -> np.ndarray:
    """Twice as fast as NumPy's without AVX-512. Near zero the logarithm would lose bits that a float32 keeps."""
    sizes = np.abs(numbers)
    values, small = np.copysign(np.log(sizes + np.sqrt(sizes * sizes + 1)), numbers), np.flatnonzero(sizes < 0.01)
    values.put(small, np.arcsinh(numbers.take(small)))
    return np.asarray(values)


def _bins(numbers: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """How many edges each number has reached. Counting them beats a search, whose branches cannot be predicted."""
    if edges.shape[1] > _MOST_COMPARED_EDGES:
        return np.array([own.searchsorted(each, "right") for own, each in zip(edges, numbers, strict=True)], np.int32)
    return np.asarray((numbers >= edges.T[..., None]).view(np.uint8).sum(0, dtype=np.uint8), np.int32)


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


def _fit_scale(numbers: np.ndarray) -> tuple[float, float]:
    """The median, and the typical distance from it of the values that differ from it."""
    if not len(numbers):
        return 0.0, 1.0
    centre = float(np.quantile(numbers, 0.5, method="lower"))
    distances = np.abs(numbers[numbers != centre] - centre)
    return centre, float(np.quantile(distances, 0.75, method="lower")) if len(distances) else 1.0
