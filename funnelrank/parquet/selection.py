"""From the names that a job uses to the columns of a file, or of a table in memory."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from funnelrank.errors import listing, nearest
from funnelrank.parquet.columns import BadColumn, as_lists, is_list, list_array


@dataclass(frozen=True)
class Column:
    """A column, a field of a struct, or one field of each struct in a list."""

    path: tuple[str, ...]
    type: pa.DataType
    stored_as: str
    """What to ask a Parquet reader for."""

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def of(self, rows: pa.RecordBatch) -> pa.Array:
        top = rows.column(self.path[0])
        return _descend(self.name, top, self.path[1:]) if len(self.path) > 1 else top


class Catalogue:
    """The columns of one schema, by name."""

    def __init__(self, schema: pa.Schema) -> None:
        self._alike: dict[str, list[Column]] = {}
        self.leaves: list[Column] = []
        """The columns that have no fields of their own."""
        for field in schema:
            for column, is_leaf in _walk(field):
                self._alike.setdefault(column.name.lower(), []).append(column)
                if is_leaf:
                    self.leaves.append(column)

    def find(self, name: str) -> Column | None:
        """The column of exactly this name, or else the only one that has it in another letter case."""
        alike = self._alike.get(name.lower(), [])
        exact = [column for column in alike if column.name == name]
        if len(exact) > 1:
            raise BadColumn(f'{len(exact)} columns are called "{name}". Rename all but one.')
        if not exact and len(alike) > 1:
            raise BadColumn(
                f'"{name}" could be any of the columns {listing(each.name for each in alike)}, which differ only '
                "in letter case. Write one of these names exactly, or rename the others."
            )
        return next(iter(exact or alike), None)

    def spelling(self, column: Column) -> str:
        """The column's name in lower case, unless only letter case tells it from another column."""
        return column.name if len(self._alike[column.name.lower()]) > 1 else column.name.lower()


class Selection:
    """The columns that are wanted, each with the key of the job that asks for it."""

    def __init__(self, wanted: Mapping[str, str], optional: Collection[str] = (), trained: bool = False) -> None:
        """If the job is already `trained`, an error does not suggest changing the job."""
        self.wanted, self._optional, self._trained = wanted, optional, trained
        self._last: tuple[pa.Schema, dict[str, Column | None]] | None = None

    def find(self, schema: pa.Schema) -> dict[str, Column | None]:
        """None stands for an optional column that is not there."""
        if (last := self._last) is None or not last[0].equals(schema):
            last = self._last = (schema, self._resolve(Catalogue(schema)))
        return last[1]

    def __call__(self, rows: pa.RecordBatch | pa.Table) -> pa.RecordBatch:
        """The wanted columns, under the names that they are wanted by."""
        arrays = self.arrays(rows)
        return pa.record_batch({name: arrays[name] if name in arrays else pa.nulls(len(rows)) for name in self.wanted})

    def arrays(self, rows: pa.RecordBatch | pa.Table) -> dict[str, pa.Array]:
        """The same, without the optional ones that are not there."""
        found = {name: column for name, column in self.find(rows.schema).items() if column}
        if found and isinstance(rows, pa.Table):
            rows = _as_one_batch(rows, found.values())
        return {name: column.of(rows) for name, column in found.items()}

    def _resolve(self, catalogue: Catalogue) -> dict[str, Column | None]:
        found = {name: catalogue.find(name) for name in self.wanted}
        features: dict[str, str] = {}
        for name, column in found.items():
            key = self.wanted[name]
            if column is None and name not in self._optional:
                known = nearest(name, (each.name for each in catalogue.leaves))
                raise BadColumn(f'no column "{name}", which {key} needs. {known}{self._cure(key)}')
            if column and key.startswith("features.") and (other := features.setdefault(column.name, name)) != name:
                raise BadColumn(
                    f'column "{column.name}" would be read as both "{other}" and "{name}", which differ only in '
                    "letter case. Write both columns, or use one name."
                )
        return found

    def _cure(self, key: str) -> str:
        if self._trained:
            return " Add the column, with null for a missing value."
        if key.startswith(("features.", "tasks.")):
            return f" If only some files have it, set {key}.optional: true."
        return ""


def _as_one_batch(table: pa.Table, columns: Collection[Column]) -> pa.RecordBatch:
    if len(batches := table.to_batches()) == 1:
        return batches[0]
    return pa.record_batch({name: table[name].combine_chunks() for name in {each.path[0] for each in columns}})


def _walk(field: pa.Field, above: tuple[str, ...] = (), in_list: str | None = None) -> Iterator[tuple[Column, bool]]:
    """The field and all that are inside it, each with whether it is a leaf. `in_list` names the list above."""
    path, kind = (*above, field.name), field.type
    stored_as = in_list or ".".join(path)
    if is_list(kind) and pa.types.is_struct(kind.value_type) and not in_list:
        inside, below = list(kind.value_type), stored_as
    else:
        inside, below = list(kind) if pa.types.is_struct(kind) else [], in_list or ""
    yield Column(path, pa.large_list(kind) if in_list else kind, stored_as), not inside
    for each in inside:
        yield from _walk(each, path, below)


def _descend(name: str, array: pa.Array, path: tuple[str, ...]) -> pa.Array:
    if not path:
        return array
    if is_list(array.type):
        lists = as_lists(name, array)
        return list_array(lists.lengths, _descend(name, lists.items, path))
    return _descend(name, pc.struct_field(array, array.type.get_field_index(path[0])), path[1:])
