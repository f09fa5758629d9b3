"""How the wanted columns lie in one Parquet file. The footer tells, so nothing is decoded to find out."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from funnelrank.errors import UserError
from funnelrank.parquet.columns import require_short
from funnelrank.parquet.footer import open_parquet
from funnelrank.parquet.manifest import Manifest
from funnelrank.parquet.scanning import fingerprint, keys_from_path
from funnelrank.parquet.selection import Selection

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
    found = selection.find(pa.schema([*schema, *(pa.field(key, types[key]) for key in keys)]))
    stored = {column.stored_as: column for column in found.values() if column}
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
    return Layout(footer, sorted(stored.keys() - constants.keys()), lists, texts, has_text, constants)


def _names(path: str) -> list[str]:
    """The names of a leaf column, and of each struct or list that contains it."""
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
