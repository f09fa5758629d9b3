"""The fitted encoding, and the transform that applies it to rows."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
import pyarrow as pa
from pydantic import Field

from funnelrank.features.hashing import hash_keys
from funnelrank.features.keymaps import Stored, Table
from funnelrank.features.labels import labels_of, read_targets
from funnelrank.features.leaves import Leaves
from funnelrank.features.types import Encoded, History, Keys, Number, Vector
from funnelrank.job.graph import TaskGraph
from funnelrank.job.schema import Job
from funnelrank.parquet.columns import BadColumn, Logged, as_keys, as_numbers, is_null, item_type, key_kind
from funnelrank.parquet.manifest import Manifest, blaming
from funnelrank.parquet.reader import Reader
from funnelrank.parquet.selection import Selection

AnyFeature = Annotated[Keys | Number | Vector | History | Leaves, Field(discriminator="kind")]


class Encoding(Stored):
    """All that was fitted to the training data before the first step. Everything is sorted by name.

    What is cached follows from `features` alone, so it still holds in a copy that has other tables.
    """

    tables: dict[str, Table]
    features: list[AnyFeature]
    label_means: dict[str, float]
    """Where each task's output starts, and an amount's unit."""
    negative_shares: dict[str, float]
    """The share of all rows on which each task is known not to have happened."""

    @cached_property
    def looked_up(self) -> list[Keys | Number | History | Leaves]:
        return [feature for feature in self.features if not isinstance(feature, Vector)]

    @property
    def pooled(self) -> list[Keys | Number | Leaves]:
        return [feature for feature in self.looked_up if not isinstance(feature, History)]

    @cached_property
    def singles(self) -> dict[str, int]:
        """The features that look up one id in a row at most, each with its place among them."""
        names = [
            each.name
            for each in self.features
            if isinstance(each, Number) or (isinstance(each, Keys) and not each.is_list)
        ]
        return {name: at for at, name in enumerate(names)}

    @cached_property
    def lists(self) -> list[str]:
        """The other features that look ids up."""
        return [each.name for each in self.looked_up if each.name not in self.singles]

    @cached_property
    def histories(self) -> list[History]:
        return [feature for feature in self.features if isinstance(feature, History)]

    @cached_property
    def from_columns(self) -> list[Keys | Number | Vector | History]:
        return [feature for feature in self.features if not isinstance(feature, Leaves)]

    @cached_property
    def from_features(self) -> list[Leaves]:
        return [feature for feature in self.features if isinstance(feature, Leaves)]

    @property
    def table_bytes(self) -> dict[str, int]:
        """Of each table's weights, the largest first."""
        sizes = {name: 4 * table.rows * table.dim for name, table in self.tables.items()}
        return dict(sorted(sizes.items(), key=lambda each: -each[1]))

    def describe_size(self) -> str:
        largest, size = next(iter((sizes := self.table_bytes).items()))
        return f'the tables take {sum(sizes.values()) / 2**30:,.1f} GiB ("{largest}" {size / 2**30:,.1f})'

    @cached_property
    def valued(self) -> dict[str, int]:
        """The features that also enter as plain numbers, with their widths."""
        return {
            feature.name: feature.length if isinstance(feature, Vector) else 1
            for feature in self.features
            if isinstance(feature, Number | Vector)
        }


@dataclass(frozen=True)
class Encoder:
    """Turns logged rows into encoded ones, which are Arrow columns too:

    `ids/<feature>`, `values/<feature>` and `gaps/<feature>`; `own/<task>`, and for a task with a parent
    `joint/<task>` and `orphan/<task>`; and `weight`, `group`, `keep/<column>` and `side/<column>` where asked for.
    """

    encoding: Encoding
    graph: TaskGraph | None = None
    weight: str | None = None
    group: str | None = None
    keep: Sequence[pa.Field] = ()
    serving: bool = False
    """Holds the bias features at their served values, and so does not read them."""
    side: Sequence[str] = ()
    """Columns that the score reads as plain numbers."""
    always_weighs: bool = False
    """Where the log has no weight, gives each row one of 1. A batch needs none, but negative sampling changes them."""

    @cached_property
    def _needs(self) -> list[tuple[str, str, bool]]:
        """Each use of a column: its name, what asks for it, and whether it can do without."""
        named = [
            (self.weight, "data.weight"),
            (self.group, "data.group"),
            *((each.name, "--keep") for each in self.keep),
            *((column, "score.side") for column in self.side),
        ]
        labels = labels_of(self.graph) if self.graph else {}
        return [
            *((column, key, False) for column, key in named if column),
            *((column, key, bool(label.optional)) for key, label in labels.items() for column in label.columns),
            *(
                (column, f"features.{feature.source}", feature.optional)
                for feature in self.encoding.features
                if not (self.serving and feature.served is not None)
                for column in feature.columns
            ),
        ]

    @cached_property
    def columns(self) -> dict[str, str]:
        """Each column that is read, with what asks for it."""
        return {column: key for column, key, _ in self._needs}

    @cached_property
    def selection(self) -> Selection:
        required = {column: key for column, key, optional in self._needs if not optional}
        return Selection(self.columns | required, self.columns.keys() - required.keys(), trained=self.serving)

    @cached_property
    def single_columns(self) -> list[str]:
        return [f"ids/{name}" for name in self.encoding.singles]

    @cached_property
    def own_columns(self) -> list[str]:
        return [f"own/{name}" for name in self.graph.names] if self.graph else []

    @cached_property
    def children(self) -> dict[int, str]:
        """The tasks that have a parent, by their place among all the tasks."""
        tasks = self.graph.tasks if self.graph else {}
        return {at: name for at, (name, task) in enumerate(tasks.items()) if task.given}

    def reader(self, manifest: Manifest) -> Reader:
        reused = {column for column, uses in Counter(column for column, _, _ in self._needs).items() if uses > 1}
        return Reader(self._typed(manifest), self.selection, self._encode, reused)

    def check(self, manifest: Manifest) -> None:
        """Refuses a file that lacks a column, or holds it in a type that cannot be read."""
        for path, schema in self._typed(manifest).schemas.items():
            with blaming(path):
                found = self.selection.find(schema)
                types = {name: column.type if column else pa.null() for name, column in found.items()}
                self._encode(pa.record_batch({name: pa.nulls(0, kind) for name, kind in types.items()}))

    def __call__(self, rows: pa.RecordBatch | pa.Table) -> pa.RecordBatch:
        """Encodes rows that are in memory. Their columns are found as a file's are."""
        return self._encode(self.selection(rows))

    def unpacked(self, rows: pa.RecordBatch | pa.Table) -> Encoded:
        """The same columns, before they are packed for the stream. A request is too small to repay that."""
        return self._columns(self.selection(rows))

    def _typed(self, manifest: Manifest) -> Manifest:
        labels = labels_of(self.graph).values() if self.graph else ()
        text = {name for name, table in self.encoding.tables.items() if getattr(table, "keys", None) == "text"}
        return manifest.with_text_partitions(
            [each.name for each in self.encoding.looked_up if each.table in text]
            + [label.column for label in labels if label.choices and isinstance(label.choices[0], str)]
        )

    def _encode(self, rows: Logged) -> pa.RecordBatch:
        return pa.record_batch(self._columns(rows))

    def _columns(self, rows: Logged) -> Encoded:
        columns: Encoded = {}
        if self.weight:
            columns["weight"] = _weights(self.weight, rows[self.weight])
        elif self.always_weighs:
            columns["weight"] = np.ones(len(rows), np.float32)
        for name, parts in self._features(rows).items():
            columns |= {f"{part}/{name}": array for part, array in parts.items()}
        targets = read_targets(self.graph, rows) if self.graph else {}
        columns |= {f"own/{name}": each.own for name, each in targets.items()}
        for name in self.children.values():
            columns |= {f"joint/{name}": targets[name].joint, f"orphan/{name}": targets[name].orphan}
        if self.group:
            columns["group"] = _groups(self.group, rows[self.group])
        for field in self.keep:
            columns[f"keep/{field.name}"] = _kept(rows[field.name], field)
        for column in self.side:
            columns[f"side/{column}"] = as_numbers(column, rows[column])
        return columns

    def _features(self, rows: Logged) -> dict[str, Encoded]:
        encoded: dict[str, Encoded] = {}
        for feature in self.encoding.from_columns:
            held = self.serving and feature.served is not None
            source = pa.record_batch({feature.name: pa.repeat(feature.served, len(rows))}) if held else rows
            encoded[feature.name] = feature.encode(source, self.encoding.tables)
        return encoded | {each.name: each.encode_from(encoded) for each in self.encoding.from_features}


def measuring_encoder(job: Job, encoding: Encoding, manifest: Manifest, serving: bool = False) -> Encoder:
    """Held-out data may lack the weight and the group: its rows then count once, and it has no GAUC."""
    weight, group = (
        column if column and manifest.has(column) else None for column in (job.data.weight, job.data.group)
    )
    return Encoder(encoding, job.graph, weight, group, serving=serving)


def require_columns(manifest: Manifest, columns: dict[str, str], optional: Collection[str] = ()) -> None:
    """`columns` has the key that asks for each. An optional one must be in some file, or it is a misspelling."""
    selection = Selection(columns, {column for column in optional if manifest.has(column)})
    for path, schema in manifest.schemas.items():
        with blaming(path):
            selection.find(schema)


def _weights(name: str, column: pa.Array) -> np.ndarray:
    weights = as_numbers(name, column)
    if (bad := ~((weights >= 0) & (weights <= np.finfo(np.float32).max))).any():
        found = "a null" if np.isnan(weights[bad][0]) else f"{weights[bad][0]:g}"
        raise BadColumn(f'weight "{name}" holds {found}. Write a finite weight of 0 or more on every row.')
    return weights.astype(np.float32)


def _groups(name: str, column: pa.Array) -> pa.Array:
    keys = as_keys(name, column, key_kind(name, item_type(column.type)) or "integers")
    return pa.array(hash_keys(keys, "group"), mask=is_null(keys))


def _kept(column: pa.Array, field: pa.Field) -> pa.Array:
    try:
        return column.cast(field.type)
    except pa.ArrowException as error:
        raise BadColumn(
            f'column "{field.name}" holds {column.type} here and {field.type} in other files, so it cannot be '
            "kept as one column. Write it in one type."
        ) from error
