"""The transform that applies a fitted encoding to rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from funnelrank.features.batch import Batch, Columns
from funnelrank.features.encoding import Encoding
from funnelrank.features.hashing import hash_keys
from funnelrank.features.kernels.compiling import compile_kernels
from funnelrank.features.keymaps import Vocabulary
from funnelrank.features.labels import labels_of, read_targets
from funnelrank.features.types.base import FeatureType, Input
from funnelrank.features.writing import FeatureWriter, Matrices
from funnelrank.job.graph import TaskGraph
from funnelrank.job.schema import Job
from funnelrank.parquet.columns import BadColumn, as_keys, as_numbers, is_null, item_type, key_kind
from funnelrank.parquet.manifest import Manifest, error_context
from funnelrank.parquet.reader import Reader
from funnelrank.parquet.sample import read_sample
from funnelrank.parquet.selection import Selection
from funnelrank.parquet.skipped_tasks import skipped_tasks


class SharedFeatures(NamedTuple):
    """What is the same in all the rows that are being encoded, as one row."""

    columns: Mapping[str, pa.Array]
    encoded: Matrices
    remaining: tuple[str, ...]
    """The features that are still to be encoded, except derived ones."""


class _ColumnUse(NamedTuple):
    column: str
    asked_by: str
    """The job's key, or the flag, that names the column."""
    is_optional: bool


@dataclass(frozen=True)
class Encoder:
    """Turns logged rows into a `Batch`."""

    encoding: Encoding
    graph: TaskGraph | None = None
    weight: str | None = None
    group: str | None = None
    keep: Sequence[pa.Field] = ()
    serving: bool = False
    """Holds the bias features at their served values, and so does not read them."""
    side: Sequence[str] = ()
    """Columns that the score reads as plain numbers."""
    request: str | None = None
    keys: Sequence[str] = ()
    """Columns whose hashes tell the users and items that training saw from new ones. A file may lack them."""

    @cached_property
    def _column_uses(self) -> list[_ColumnUse]:
        uses = [_ColumnUse(column, "data.item", True) for column in self.keys]
        for column, key in ((self.weight, "data.weight"), (self.group, "data.group"), (self.request, "data.request")):
            if column:
                uses.append(_ColumnUse(column, key, False))
        uses += [_ColumnUse(field.name, "--keep", False) for field in self.keep if field.name]
        uses += [_ColumnUse(column, "score.side", False) for column in self.side if column]
        labels = labels_of(self.graph) if self.graph else {}
        for key, label in labels.items():
            uses += [_ColumnUse(column, key, bool(label.optional)) for column in label.columns]
        for feature in self.encoding.features:
            if not self._has_served_value(feature):
                key = f"features.{feature.source}"
                uses += [_ColumnUse(column, key, feature.optional) for column in feature.columns]
        return uses

    @cached_property
    def columns(self) -> dict[str, str]:
        """Each column that is read, with what asks for it."""
        return {use.column: use.asked_by for use in self._column_uses}

    @cached_property
    def required(self) -> set[str]:
        """The columns that rows may not lack."""
        return {use.column for use in self._column_uses if not use.is_optional}

    @cached_property
    def inputs(self) -> dict[str, Input]:
        """What a request holds in each of its columns."""
        inputs = dict.fromkeys(self.side, Input("number", False, 0.0))
        for feature in self.encoding.features:
            if not self._has_served_value(feature):
                inputs |= feature.request_columns(self.encoding.tables)
        return inputs

    @cached_property
    def selection(self) -> Selection:
        return self.selection_beside(frozenset())

    def selection_beside(self, shared: frozenset[str]) -> Selection:
        """Returns the selection of columns for rows that can do without the `shared` ones."""
        # The error for an absent column should name a key that needs it.
        asked_by = self.columns | {use.column: use.asked_by for use in self._column_uses if not use.is_optional}
        optional = (asked_by.keys() - self.required) | shared
        return Selection(asked_by, optional, trained=self.serving)

    def reader(self, manifest: Manifest) -> Reader[Batch]:
        """Returns a reader of the manifest's rows, which encodes them."""
        return Reader(self._with_partition_types(manifest), self.selection, self._encode_selected)

    def sample(self, manifest: Manifest, cells: int = 0, scale: int = 1) -> Batch:
        """Returns an encoded `read_sample`. A row counts as one cell for each column, unless `cells` says otherwise."""
        self.check(manifest)
        return self.join(list(read_sample(self.reader(manifest), cells or len(self.columns), scale)))

    def join(self, runs: Sequence[Batch]) -> Batch:
        """Returns the batches end to end. If there are none, it returns a batch of no rows."""
        return Batch.join(runs) if runs else self(pa.record_batch({column: pa.nulls(0) for column in self.columns}))

    def warm_up(self) -> None:
        """Does now all that would otherwise be done for the first rows that need it."""
        compile_kernels()
        for table in self.encoding.tables.values():
            if isinstance(table, Vocabulary):
                table.rows_of(table.name, pa.array(["a" if table.keys == "text" else 0]))
        self.join([])

    def check(self, manifest: Manifest) -> None:
        """Refuses a file that lacks a column, or holds it in a type that cannot be read."""
        for path, schema in self._with_partition_types(manifest).schemas.items():
            with error_context(path):
                columns = self.selection.find(schema)
                types = {name: column.type if column else pa.null() for name, column in columns.items()}
                self._encode_selected(pa.record_batch({name: pa.nulls(0, kind) for name, kind in types.items()}))

    def __call__(self, rows: pa.RecordBatch | pa.Table) -> Batch:
        """Encodes rows that are in memory. Their columns are found as a file's are."""
        return self.encode(self.selection.arrays(rows), len(rows), self._served_values, skipped_tasks(rows))

    def share(self, columns: Mapping[str, pa.Array], known_ids: Mapping[str, int]) -> SharedFeatures:
        """Encodes, once, the features that read nothing but these columns of one row.

        `known_ids` has the table's row for any id or category among them that the caller has already encoded.
        """
        served = self._served_values
        if not columns:
            return served
        given = set(columns)
        for column in given.intersection(self.side):
            as_numbers(column, columns[column])  # so that a fault in it is not put down to the other rows
        encoded = Matrices(served.encoded.ids.copy(), served.encoded.values.copy(), {})
        shared_features, remaining = [], []
        for name in served.remaining:
            if name in known_ids:
                encoded.ids[self.encoding.singles[name], 0] = known_ids[name]
            elif given.issuperset(self._columns_by_feature[name]):
                shared_features.append(name)
            else:
                remaining.append(name)
        self._writer.write(shared_features, Columns(columns, 1), encoded)
        return SharedFeatures(columns, encoded, tuple(remaining))

    def require_readable(self, columns: Mapping[str, pa.Array], size: int) -> None:
        """Raises `BadColumn` if a feature that reads nothing but these columns could not encode their `size` rows."""
        rows = Columns(columns, size)
        for column in columns.keys() & self.side:
            as_numbers(column, rows[column])
        for feature in self.encoding.features:
            if not feature.is_derived and columns.keys() >= set(feature.columns):
                feature.encode(rows, self.encoding.tables, {})

    def _with_partition_types(self, manifest: Manifest) -> Manifest:
        """Returns the manifest, with each partition column typed as the features and labels read it."""
        tables = self.encoding.tables
        text_tables = {name for name, table in tables.items() if getattr(table, "keys", None) == "text"}
        text = [feature.name for feature in self.encoding.looked_up if feature.table in text_tables]
        labels = labels_of(self.graph).values() if self.graph else ()
        text += [label.column for label in labels if label.choices and isinstance(label.choices[0], str)]
        taking_any_type = ("--keep", "data.group", "data.request")
        numbers = [use.column for use in self._column_uses if use.asked_by not in taking_any_type]
        return manifest.with_partitions(text=text, numbers=numbers)

    def _encode_selected(self, rows: pa.RecordBatch) -> Batch:
        """Encodes rows whose columns already have the names that they are wanted by."""
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        return self.encode(columns, len(rows), self._served_values, skipped_tasks(rows))

    def encode(
        self, columns: Mapping[str, pa.Array], size: int, shared: SharedFeatures, skipped: Collection[str] = ()
    ) -> Batch:
        """Encodes `size` rows. `columns` go by the names that they are wanted by. One in neither place is missing."""
        encoding = self.encoding
        rows = Columns(columns, size, shared.columns)
        weight = _read_weights(self.weight, rows[self.weight]) if self.weight else 1
        width = len(shared.encoded.values)
        task_count = len(self.graph.names) if self.graph else 0
        ids = np.empty((len(encoding.singles), size), np.int32)
        numbers = np.empty((width + 3 * task_count + 1, size), np.float32)  # laid out as `Batch.numbers` says
        matrices = Matrices(ids, numbers[:width], dict(shared.encoded.lists))
        if len(shared.remaining) < len(self._columns_by_feature):
            matrices.ids[:] = shared.encoded.ids
            matrices.values[:] = shared.encoded.values
        self._writer.write(shared.remaining, rows, matrices)
        if encoding.derived:
            self._writer.write_derived(encoding.derived, rows, matrices)
        if self.graph:
            for index, targets in enumerate(read_targets(self.graph, rows, skipped).values(), width):
                numbers[index] = targets.own
                numbers[index + task_count] = targets.joint
                numbers[index + 2 * task_count] = targets.orphan
        numbers[-1] = weight
        source = rows if self.serving else None
        return Batch(encoding.singles, task_count, ids, numbers, matrices.lists, self._read_extras(rows), source)

    def _read_extras(self, rows: Columns) -> dict[str, pa.Array]:
        """Returns the batch's `extras`: the columns that no model reads."""
        extras = {f"keep/{field.name}": _cast_kept(rows[field.name], field) for field in self.keep}
        for column in self.side:
            extras[f"side/{column}"] = pa.array(as_numbers(column, rows[column]))
        if self.group:
            extras["group"] = _hash_column(self.group, rows[self.group])
        if self.request:
            extras["request"] = _hash_column(self.request, rows[self.request])
        for column in self.keys:
            extras[f"key/{column}"] = _hash_column(column, rows[column])
        return extras

    def _has_served_value(self, feature: FeatureType) -> bool:
        """Returns whether the feature is held at its served value, and so is not read."""
        return self.serving and feature.served is not None

    @cached_property
    def _writer(self) -> FeatureWriter:
        return FeatureWriter(self.encoding)

    @cached_property
    def _served_values(self) -> SharedFeatures:
        """What all rows share: when serving, the bias features."""
        encoding = self.encoding
        held = [feature for feature in encoding.features if self._has_served_value(feature)]
        served = {feature.name: pa.array([feature.served]) for feature in held}
        width = sum(encoding.value_widths.values())
        encoded = Matrices(np.zeros((len(encoding.singles), 1), np.int32), np.zeros((width, 1), np.float32), {})
        self._writer.write(tuple(served), Columns(served, 1), encoded)
        remaining = tuple(name for name in self._columns_by_feature if name not in served)
        return SharedFeatures({}, encoded, remaining)

    @cached_property
    def _columns_by_feature(self) -> dict[str, list[str]]:
        """The columns of each feature that is not derived."""
        return {feature.name: feature.columns for feature in self.encoding.features if not feature.is_derived}


def measuring_encoder(job: Job, encoding: Encoding, manifest: Manifest, serving: bool = False) -> Encoder:
    """Returns the encoder for held-out data.

    That may lack the weight, the group and the request. Its rows then count once, and are not grouped.
    """
    named = (job.data.weight, job.data.group, job.data.request)
    weight, group, request = (column if column and manifest.has(column) else None for column in named)
    return Encoder(encoding, job.graph, weight, group, serving=serving, request=request)


def require_columns(manifest: Manifest, columns: dict[str, str], optional: Collection[str] = ()) -> None:
    """Raises `UserError` if a file lacks one of the `columns`, which each have the key that asks for them.

    An optional column must be in some file, or it is a misspelling.
    """
    selection = Selection(columns, {column for column in optional if manifest.has(column)})
    for path, schema in manifest.schemas.items():
        with error_context(path):
            selection.find(schema)


def _read_weights(name: str, column: pa.Array) -> np.ndarray:
    weights = as_numbers(name, column)
    is_valid = (weights >= 0) & (weights <= np.finfo(np.float32).max)
    if not is_valid.all():
        bad_weight = weights[~is_valid][0]
        shown = "a null" if np.isnan(bad_weight) else f"{bad_weight:g}"
        raise BadColumn(f'weight "{name}" holds {shown}. Write a finite weight of 0 or more on every row.')
    return weights.astype(np.float32)


def _hash_column(name: str, column: pa.Array) -> pa.Array:
    """Returns a uint64 that stands for each group, request, user or item. A null stays null."""
    keys = as_keys(name, column, key_kind(name, item_type(column.type)) or "integers")
    return pa.array(hash_keys(keys, "group"), mask=is_null(keys))


def _cast_kept(column: pa.Array, field: pa.Field) -> pa.Array:
    try:
        return column.cast(field.type)
    except pa.ArrowException as error:
        raise BadColumn(
            f'column "{field.name}" holds {column.type} here and {field.type} in other files, so --keep cannot write '
            "it as one column. Use one type in all files."
        ) from error
