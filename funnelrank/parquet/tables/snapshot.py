"""What a table says of one of its snapshots, in the same terms for every table format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa

from funnelrank.job.sources import Partitions
from funnelrank.parquet.files.partitions import Partition
from funnelrank.storage import Location, locate


@dataclass(frozen=True)
class Snapshot:
    """One state of a table. A run stores these, so that it can read the same rows again."""

    table: str
    """The table's folder or metadata file, or CATALOG.NAME."""
    format: str
    id: int
    """A Delta table's version, or the id of an Iceberg snapshot."""
    schema_id: int | None = None
    """An Iceberg table's columns can change with no new snapshot."""
    named: int | str | None = None
    """The source's `snapshot` key, which is None for the table's current snapshot."""

    def __str__(self) -> str:
        word = "version" if self.format == "Delta" else "snapshot"
        return f"{word} {self.id} of the {self.format} table {self.table}"


@dataclass(frozen=True)
class TableColumn:
    """A column of the table's schema, or a field of a struct, with the ways to find it in a data file."""

    name: str
    type: pa.DataType
    field_id: int | None
    stored_names: tuple[str, ...]
    """These find it if the table or the file has no field ids."""
    children: tuple["TableColumn", ...] = ()
    """The fields of a struct, or of the structs in a list."""
    default: object = None
    """Its value in files that were written before it was added."""


@dataclass(frozen=True)
class TableFile:
    """What only the table knows of one of its data files."""

    snapshot: Snapshot
    table_id: str
    """The table's UUID, which stays the same when the table is moved."""
    columns: tuple[TableColumn, ...]
    partition: Partition
    """The partition as text, which is how `where` sees it."""
    constants: Mapping[str, object]
    """The values of the partition columns, which the file itself need not hold."""
    deleted: np.ndarray | None = field(default=None, compare=False)
    """The sorted positions of the rows that were deleted without rewriting the file."""


@dataclass(frozen=True)
class ListedFile:
    """A data file whose footer has not been read yet. `table` is set if it belongs to a Delta or Iceberg table."""

    location: Location
    size: int
    table: TableFile | None = None
    skip_tasks: tuple[str, ...] = ()
    may_lack: tuple[str, ...] = ()


class OpenTable(Protocol):
    """A table, opened at one snapshot."""

    snapshot: Snapshot

    def files(self, where: Mapping[str, Partitions]) -> list[ListedFile]:
        """Returns the data files of the partitions that `where` selects."""


def locate_uri(uri: str) -> Location:
    """Returns the place that a table's metadata names. Hadoop's writers spell the schemes in their own ways."""
    scheme, _, path = uri.partition(":")
    if scheme in ("s3a", "s3n"):
        return locate(f"s3:{path}")
    if scheme == "file":
        return locate(path.removeprefix("//"))
    return locate(uri)
