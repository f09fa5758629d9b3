"""What a type of feature is: a class that fits, encodes, grows and describes itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.features.batch import Bags, Batch, Columns
from funnelrank.features.keymaps import MISSING, Table
from funnelrank.features.stored import Stored
from funnelrank.job.features import Feature
from funnelrank.job.schema import Job
from funnelrank.parquet.columns import KeyKind, parent_indices
from funnelrank.parquet.manifest import Manifest

TYPES: dict[str, type["FeatureType"]] = {}
"""By the `type` that a job names."""
FEWEST_ROWS_TO_REFIT = 100
"""Fewer rows with a value cannot show that an earlier fit is wrong."""


@dataclass(frozen=True)
class FeatureColumn:
    """A column that a feature reads, before it is fitted."""

    name: str
    source: str
    feature: Feature
    cleans_text: bool = False
    """As its table's `cleans_text`."""

    @property
    def table(self) -> str:
        return self.feature.table or self.name

    @property
    def type(self) -> type["FeatureType"]:
        return TYPES[self.feature.type]

    @property
    def names(self) -> dict[str, Any]:
        """The fields that every type has."""
        return {"name": self.name, "source": self.source, "optional": bool(self.feature.optional)}


@dataclass(frozen=True)
class FitContext:
    """What features are fitted to."""

    job: Job
    manifest: Manifest
    values: Mapping[str, pa.ChunkedArray]
    """By column, what `FeatureType.sample` gave."""
    tables: Mapping[str, Table]
    features: Sequence["FeatureType"] = ()
    rows: Batch | None = None
    """With `features`, for a derived type: the other features, and a labelled sample that they have encoded."""


class Encoded(NamedTuple):
    """What one feature gives the model: rows of its table, plain numbers, or both."""

    ids: np.ndarray | Bags | None  # an array is [rows], with MISSING where a row has none
    values: np.ndarray | None = None  # [width, rows]


class Input(NamedTuple):
    """What a column of a request holds."""

    type: Literal["integer", "text", "number", "time"]
    is_list: bool
    example: Any
    """A JSON value that can be encoded. A time is ISO 8601 text."""
    length: int | None = None


class FeatureType(Stored):
    """The base of every type of feature. An instance is one fitted feature, as `encoding.json` holds it."""

    job_types: ClassVar[tuple[str, ...]] = ()
    """The values of a job's `type` that this class serves."""
    is_keyed: ClassVar[bool] = False
    """Its table is hashed or has a vocabulary, and may be shared. Any other table is the feature's own."""
    is_derived: ClassVar[bool] = False
    """It reads other features in place of a column, and is fitted after them, to labels."""
    learnt: ClassVar[tuple[str, ...]] = ()
    """The fitted fields that give its rows and values their meaning. A warm start keeps them while they serve."""
    fixed: ClassVar[tuple[str, ...]] = ()
    """The keys of the job that a warm start therefore cannot change."""

    name: str
    source: str
    """The feature's key in the job. Several share one where the job says `columns`."""
    served: int | float | str | None = None
    """A bias feature's value when serving."""
    optional: bool = False

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        TYPES.update(dict.fromkeys(cls.job_types, cls))

    @property
    def columns(self) -> list[str]:
        """The columns that the feature reads."""
        return [self.name]

    @property
    def reads(self) -> list[str]:
        """The other features whose encoded values it reads, if it `is_derived`."""
        return []

    @property
    def width(self) -> int:
        """How many plain numbers it gives the model."""
        return 0

    @classmethod
    def sample(cls, column: FeatureColumn, values: pa.Array, keys: KeyKind) -> pa.Array:
        """Returns what `fit` needs of some rows, in one Arrow type however they were stored. Keys come in lists."""
        raise NotImplementedError

    @classmethod
    def fit(cls, column: FeatureColumn, context: FitContext) -> Self:
        """Returns the feature, fitted to the sampled values of its column."""
        raise NotImplementedError

    def request_columns(self, tables: Mapping[str, Table]) -> dict[str, Input]:
        """Returns what each of its `columns` holds in a request."""
        raise NotImplementedError

    def encode(self, rows: Columns, tables: Mapping[str, Table], others: Mapping[str, Encoded]) -> Encoded:
        """Returns the feature's ids and values for these rows. A derived type reads the `others`, already encoded."""
        raise NotImplementedError

    def outgrows(self, old: Self, evidence: FitContext) -> bool:
        """Returns whether `old` saw too little, or misses too much of the data that this feature was fitted to."""
        return False

    def has_fit_of(self, old: "FeatureType") -> bool:
        """Returns whether the weights that were learnt for `old` mean the same for this feature."""
        return all(getattr(self, key) == getattr(old, key) for key in self.learnt)

    def require_compatible(self, old: Self) -> None:
        """Raises `UserError` if a warm start cannot put this feature in the place of `old`."""

    def renumbered(self, new_rows: Mapping[str, np.ndarray]) -> Self:
        """Returns this feature for vocabularies whose rows have moved.

        `new_rows` has, for each feature that reads one, the new number of each old row, or MISSING if it is gone.
        """
        return self

    def grown_from(self, old: Self) -> Self:
        """Returns this feature, which was fitted to a warm start's new data, with the `learnt` fields of `old`."""
        return self.model_copy(update={key: getattr(old, key) for key in self.learnt})


class EmbeddedFeature(FeatureType):
    """A feature that has embeddings."""

    table: str

    @property
    def lookup(self) -> Literal["single", "mean", "items"]:
        """A row has one id at most; or a list whose mean the model gets; or a list that it gets item by item."""
        return "single"

    @property
    def table_rows(self) -> int:
        """The number of rows in the feature's own table. It does not apply if the feature `is_keyed`."""
        raise NotImplementedError

    def require_compatible(self, old: Self) -> None:
        require_same(f'feature "{self.name}"', "table", old.table, self.table)


def bags_of(lengths: np.ndarray, ids: np.ndarray) -> Bags:
    """Returns lists of ids as bags, without the ids that are MISSING."""
    kept = ids != MISSING
    if np.count_nonzero(kept) == len(ids):
        return Bags(ids, lengths)
    return Bags(ids[kept], np.bincount(parent_indices(lengths)[kept], minlength=len(lengths)))


def value_columns(features: Sequence[FeatureType]) -> dict[str, slice]:
    """Returns the columns of a batch's `values` that belong to each feature that has any."""
    columns = {}
    start = 0
    for feature in features:
        if feature.width:
            columns[feature.name] = slice(start, start + feature.width)
            start += feature.width
    return columns


def require_same(about: str, key: str, old: Any, new: Any) -> None:
    """Raises `UserError` if a warm start changes a setting that the weights of a feature or a table depend on."""
    if old != new:
        raise UserError(
            f"run.warm_start: {about} had {key} {old}, and now has {new}. Its weights cannot be reused. Undo the "
            "change, or train without run.warm_start. To reset only this feature, leave it out of one run and add it "
            "to the next."
        )
