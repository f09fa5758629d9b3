"""How the wanted columns lie in one Parquet file. The footer tells, so nothing is decoded to find out."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from funnelrank.errors import UserError
from funnelrank.parquet.columns import require_short
from funnelrank.parquet.footer import open_parquet
from funnelrank.parquet.manifest import File, Manifest
from funnelrank.parquet.scanning import fingerprint, keys_from_path, row_groups
from funnelrank.parquet.selection import Selection
from funnelrank.parquet.tables.projection import Projection, live_rows

_BYTE_TYPES = ("BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")
_LONGEST_KEY = 128  # in bytes; anything longer is taken for prose
_BYTES_IN_AN_ITEM = 4


@dataclass(frozen=True)
class Layout:
    """What a reader needs to know of one file."""

    footer: pq.FileMetaData
    stored: list[str]
    """What to ask the Parquet reader for."""
    lists: dict[int, str]
    """The wanted columns that hold lists, by their index in the footer."""
    texts: list[int]
    """The other wanted columns that hold bytes."""
    has_text: bool
    """Whether any holds bytes, which can be of any size."""
    constants: dict[str, pa.Scalar]
    """The wanted partition columns that only the file's path holds, and a null for each that it may lack and does."""
    projection: Projection | None
    """It is set for a file of a Delta or Iceberg table."""
    top_level: set[str]
    """The top-level columns that hold the wanted ones."""
    deleted: np.ndarray | None
    """The sorted positions of the rows that the file's table has deleted."""

    def without_deleted(self, group: int, chunks: Iterable[pa.RecordBatch]) -> Iterable[pa.RecordBatch]:
        """Returns the chunks of a whole row group, without the rows that the file's table has deleted."""
        if self.deleted is None:
            return chunks
        return live_rows(chunks, sum(row_groups(self.footer)[:group]), self.deleted)

    def with_table_and_partition_columns(self, chunk: pa.RecordBatch) -> pa.RecordBatch:
        """Returns a chunk of the `stored` columns with its partition columns, and with its table's column names."""
        if self.projection:
            chunk = self.projection.apply(chunk, self.top_level)
        for key, value in self.constants.items():
            chunk = chunk.append_column(key, pa.repeat(value, len(chunk)))
        return chunk

    def items_in_a_row(self, group: int) -> int:
        """Returns the mean number of list items in a row. Long text counts too, since it becomes a list of words."""
        row_group = self.footer.row_group(group)
        items = 0
        for leaf_index, name in self.lists.items():
            mean_length = row_group.column(leaf_index).num_values // row_group.num_rows
            require_short(name, mean_length)
            items += mean_length
        for leaf_index in self.texts:
            mean_bytes = row_group.column(leaf_index).total_uncompressed_size // row_group.num_rows
            if mean_bytes > _LONGEST_KEY:
                items += mean_bytes // _BYTES_IN_AN_ITEM
        return items


def read_layout(manifest: Manifest, selection: Selection, file_index: int) -> Layout:
    """Reads a file's footer, and finds the selected columns in it. Raises UserError if the file has changed."""
    file = manifest.files[file_index]
    footer, schema = _read_unchanged_footer(file)
    path_types = {key: manifest.partition_types[key] for key in keys_from_path(file, schema)}
    projection = Projection(file.table, schema) if file.table else None
    full_schema = projection.schema if projection else pa.schema([*schema, *path_types.items()])
    lacked = file.lacked_columns(full_schema)
    found = selection.find(pa.schema([*full_schema, *((name, pa.null()) for name in lacked)]))
    columns = [column for column in found.values() if column and column.name not in lacked]
    paths = [projection.stored_path(column.path) if projection else column.stored_as for column in columns]
    wanted = {path for path in paths if path is not None}
    lists, texts, has_text = _variable_size_leaves(footer, wanted)
    constants = {
        key: pa.scalar(None if value is None else manifest.partition_value(key, value), path_types[key])
        for key, value in file.partition.items()
        if key in path_types and key in wanted
    }
    return Layout(
        footer=footer,
        stored=sorted(wanted - constants.keys()),
        lists=lists,
        texts=texts,
        has_text=has_text,
        constants=constants | dict.fromkeys(lacked, pa.scalar(None)),
        projection=projection,
        top_level={column.path[0] for column in columns},
        deleted=file.table.deleted if file.table else None,
    )


def _read_unchanged_footer(file: File) -> tuple[pq.FileMetaData, pa.Schema]:
    with file.location.filesystem.open_input_file(file.location.path) as source:
        parquet = open_parquet(source)
        size = source.size()
        footer = parquet.metadata
        schema = parquet.schema_arrow
    if fingerprint(footer, size) != file.fingerprint:
        raise UserError(
            f"{file.location}: changed while it was being read. Wait until its writer has finished, and run the "
            "command again."
        )
    return footer, schema


def _variable_size_leaves(footer: pq.FileMetaData, wanted: set[str]) -> tuple[dict[int, str], list[int], bool]:
    """Returns a layout's `lists`, `texts` and `has_text`."""
    lists = {}
    texts = []
    has_text = False
    for leaf_index, leaf in enumerate(footer.schema):
        for name in _enclosing_names(leaf.path):
            if name not in wanted:
                continue
            holds_bytes = leaf.physical_type in _BYTE_TYPES
            has_text = has_text or holds_bytes
            if leaf.max_repetition_level:
                lists[leaf_index] = name
            elif holds_bytes:
                texts.append(leaf_index)
    return lists, texts, has_text


def _enclosing_names(path: str) -> list[str]:
    """Returns the names of a leaf column, and of each struct or list that contains it."""
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
