"""How the wanted columns lie in one Parquet file. The footer tells, so nothing is decoded to find out."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from funnelrank.errors import UserError
from funnelrank.parquet.columns import require_short
from funnelrank.parquet.footer import open_parquet
from funnelrank.parquet.manifest import Manifest
from funnelrank.parquet.scanning import fingerprint, keys_from_path, row_groups
from funnelrank.parquet.selection import Selection
from funnelrank.parquet.tables.projection import Projection, live_rows

_BYTES = ("BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")
_LONGEST_KEY, _BYTES_IN_AN_ITEM = 128, 4


@dataclass(frozen=True)
class Layout:
    footer: pq.FileMetaData
    stored: list[str]
    lists: dict[int, str]
    """The wanted columns that hold lists, by their place in the footer."""
    texts: list[int]
    """The other wanted columns that hold bytes."""
    has_text: bool
    """Whether any holds bytes, which can be of any size."""
    constants: dict[str, pa.Scalar]
    projection: Projection | None
    """It is set for a file of a Delta or Iceberg table."""
    top_level: set[str]
    """The top-level columns that hold the wanted ones."""
    deleted: np.ndarray | None

    def without_deleted(self, group: int, chunks: Iterable[pa.RecordBatch]) -> Iterable[pa.RecordBatch]:
        """Returns the chunks of a whole row group, without the rows that the file's table has deleted."""
        if self.deleted is None:
            return chunks
        return live_rows(chunks, sum(row_groups(self.footer)[:group]), self.deleted)

    def completed(self, chunk: pa.RecordBatch) -> pa.RecordBatch:
        """Returns a chunk of the `stored` columns with its partition columns, and with its table's column names."""
        if self.projection:
            return self.projection.apply(chunk, self.top_level)
        for key, value in self.constants.items():
            chunk = chunk.append_column(key, pa.repeat(value, len(chunk)))
        return chunk

    def items_in_a_row(self, group: int) -> int:
        """The mean number of list items in a row. Long text counts too, since it becomes a list of words."""
        described, items = self.footer.row_group(group), 0
        for at, name in self.lists.items():
            require_short(name, mean_length := described.column(at).num_values // described.num_rows)
            items += mean_length
        sizes = (described.column(at).total_uncompressed_size // described.num_rows for at in self.texts)
        return items + sum(size // _BYTES_IN_AN_ITEM for size in sizes if size > _LONGEST_KEY)


def read_layout(manifest: Manifest, selection: Selection, at: int) -> Layout:
    file, types = manifest.files[at], manifest.partition_types
    with file.location.filesystem.open_input_file(file.location.path) as source:
        parquet, size = open_parquet(source), source.size()
        footer, schema = parquet.metadata, parquet.schema_arrow
    if fingerprint(footer, size) != file.fingerprint:
        raise UserError(
            f"{file.location}: changed while it was being read. Wait until its writer has finished, and run the "
            "command again."
        )
    keys = keys_from_path(file, schema)
    projection = Projection(file.table, schema) if file.table else None
    whole = projection.schema if projection else pa.schema([*schema, *(pa.field(key, types[key]) for key in keys)])
    found = [column for column in selection.find(whole).values() if column]
    paths = [projection.stored_path(column.path) if projection else column.stored_as for column in found]
    stored = {path for path in paths if path is not None}
    leaves = [
        (place, leaf, name) for place, leaf in enumerate(footer.schema) for name in _names(leaf.path) if name in stored
    ]
    lists = {place: name for place, leaf, name in leaves if leaf.max_repetition_level}
    texts = [place for place, leaf, _ in leaves if leaf.physical_type in _BYTES and place not in lists]
    has_text = any(leaf.physical_type in _BYTES for _, leaf, _ in leaves)
    constants = {
        key: pa.scalar(None if value is None else manifest.typed(key, value), types[key])
        for key, value in file.partition.items()
        if key in keys and key in stored
    }
    top_level = {column.path[0] for column in found}
    deleted = file.table.deleted if file.table else None
    stored -= constants.keys()
    return Layout(footer, sorted(stored), lists, texts, has_text, constants, projection, top_level, deleted)


def _names(path: str) -> list[str]:
    """The names of a leaf column, and of each struct or list that contains it."""
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
