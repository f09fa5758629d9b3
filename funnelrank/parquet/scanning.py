"""Builds a manifest: lists a dataset's files, and reads each footer once."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from funnelrank.errors import Error, UserError
from funnelrank.job.sources import Data, Source
from funnelrank.parquet.files.listing import list_files
from funnelrank.parquet.files.partitions import is_integer, is_padded
from funnelrank.parquet.files.text_files import how_to_convert, text_kind
from funnelrank.parquet.footer import blank_columns, extremes, open_parquet
from funnelrank.parquet.manifest import FROM_PATH, File, Manifest, error_context, partition_values
from funnelrank.parquet.retries import retrying
from funnelrank.parquet.row_fingerprints import row_fingerprint
from funnelrank.parquet.stored_bytes import hash_columns
from funnelrank.parquet.tables.projection import Projection, live_counts
from funnelrank.parquet.tables.snapshot import ListedFile, Snapshot
from funnelrank.storage import Location

CONCURRENT_READS = 32


@dataclass
class _SchemaGroup:
    """The files that have the same schema and partition columns."""

    first: File
    schema: pa.Schema
    blank: list[str]
    """The columns that have no value in any of these files."""


def scan(
    sources: Sequence[Source],
    key: str,
    *,
    allow_empty: bool = False,
    watch: Collection[str] = (),
    pinned: Iterable[Snapshot] = (),
) -> Manifest:
    """Lists the files and reads each footer once. `key` names the data in messages.

    `watch` names the label columns, whose extremes are noted and whose bytes are hashed. The `pinned` snapshots stand
    in for their tables' current ones.
    """
    with ThreadPoolExecutor(CONCURRENT_READS) as pool:
        try:
            manifest = read_footers(list_files(sources, key, pool, pinned), pool, watch)
        finally:
            pool.shutdown(cancel_futures=True)
    if not manifest.rows and not allow_empty:
        files = manifest.files
        raise UserError(f"{key}: no rows in {len(files)} file(s), the first being {files[0].location}. Check the path.")
    return manifest


def read_footers(listed: Sequence[ListedFile], pool: Executor, watch: Collection[str] = ()) -> Manifest:
    """Returns the manifest of the listed files. `watch` is as for `scan`."""
    files: list[File] = []
    groups: dict[tuple[Any, ...], _SchemaGroup] = {}
    for file, schema, footer in pool.map(partial(_read_footer, watch=watch), listed):
        files.append(file)
        snapshot = file.table.snapshot if file.table else None
        group_key = (any(file.groups), schema.serialize().to_pybytes(), snapshot, file.may_lack, *file.partition)
        group = groups.setdefault(group_key, _SchemaGroup(file, schema, schema.names))
        group.blank = blank_columns(footer, group.blank)
    types = {key: _partition_type(values) for key, values in partition_values(files).items()}
    # A file with no rows may have any schema.
    with_rows = [group for group in groups.values() if any(group.first.groups)]
    schemas = {
        str(group.first.location): _effective_schema(group.first, group.schema, group.blank, types)
        for group in with_rows or groups.values()
    }
    return Manifest(tuple(files), types, schemas)


def scan_valid(
    data: Data,
    train: Manifest,
    watch: Collection[str] = (),
    excluded: Iterable[str] = (),
    pinned: Iterable[Snapshot] = (),
) -> tuple[Manifest, Manifest | None]:
    """Returns the rows to train on, which are `train` less any share that is held out, and the rows to validate on.

    A table that `train` was read from is read at the same snapshot.
    """
    if not isinstance(data.valid, float):
        if not data.valid:
            return train, None
        return train, scan(data.valid, "data.valid", watch=watch, pinned=[*pinned, *train.snapshots])
    if train.rows < 2:
        raise UserError("data.valid: data.train has one row, so none can be held out. Remove data.valid.")
    return train.split(data.valid, excluded)


def _effective_schema(file: File, stored: pa.Schema, blank: list[str], types: dict[str, pa.DataType]) -> pa.Schema:
    """Returns the file's schema as a job sees it: with its table's names, and with its partition columns.

    A `blank` column has whichever type its writer guessed, so it gets the null type.
    """
    if file.table:
        with error_context(file.location):
            projection = Projection(file.table, stored)
        stored = projection.schema
        blank = projection.names_of(blank)
    fields = [field.with_type(pa.null()) if field.name in blank else field for field in stored]
    fields += [pa.field(key, types[key], metadata=FROM_PATH) for key in keys_from_path(file, stored)]
    with error_context(file.location):
        fields += [pa.field(name, pa.null()) for name in file.lacked_columns(pa.schema(fields))]
    return pa.schema(fields)


def keys_from_path(file: File, schema: pa.Schema) -> list[str]:
    """Returns the file's partition columns, except those that it also stores. A table's schema has them all."""
    if file.table:
        return []
    stored = {name.lower() for name in schema.names}
    return [key for key in file.partition if key not in stored]


def row_groups(footer: pq.FileMetaData) -> tuple[int, ...]:
    """Returns the number of rows in each row group."""
    return tuple(footer.row_group(group).num_rows for group in range(footer.num_row_groups))


def fingerprint(footer: pq.FileMetaData, size: int) -> str:
    """Returns a hash of the file's footer and size.

    The footer holds each column chunk's size and statistics, so it nearly always changes with the rows. It misses an
    edit that keeps those, such as corrected or flipped 0/1 labels. `File.label_hashes` finds those.
    """
    serialised = pa.BufferOutputStream()
    footer.write_metadata_file(serialised)
    return xxhash.xxh3_64_hexdigest(serialised.getvalue(), seed=size)


@contextmanager
def parquet_errors(location: Location, what: str) -> Iterator[None]:
    """Turns Arrow's errors into messages that name the file, and `what` was being read.

    Arrow raises OSError for a damaged file and for failed storage alike; the latter has a cause.
    """
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        detail = str(error).splitlines()[0].rstrip(".")
        if getattr(error, "errno", None) or "AWS Error" in detail:
            raise Error(f"{location}: cannot be read: {detail}.") from error
        if text_kind(location):
            raise UserError(how_to_convert(location)) from error
        raise UserError(
            f"{location}: {what} cannot be read as Parquet ({detail}). The file is truncated, damaged or "
            "of another format: write it again, or move it out of the data."
        ) from error


def _read_footer(listed: ListedFile, watch: Collection[str]) -> tuple[File, pa.Schema, pq.FileMetaData]:
    location = listed.location
    table = listed.table
    with parquet_errors(location, "the footer"), _open_listed(listed) as source:
        parquet = retrying(partial(open_parquet, source))
        footer = parquet.metadata
        schema = parquet.schema_arrow.remove_metadata()
        paths = _stored_paths(listed, schema, watch)
        size = source.size() if table else listed.size
        file = File(location, row_groups(footer), fingerprint(footer, size), table=table)
        file = replace(
            file,
            row_fingerprint=row_fingerprint(source, footer, file.partition),
            label_hashes=hash_columns(source, footer, paths),
            skip_tasks=listed.skip_tasks,
            may_lack=listed.may_lack,
        )
    if table and table.deleted is not None:  # the footer's extremes may be those of deleted rows, so none are noted
        return replace(file, groups=live_counts(file.groups, table.deleted)), schema, footer
    by_path = extremes(footer, paths.values())
    ranges = {column: by_path[path] for column, path in paths.items() if path in by_path}
    return replace(file, extremes=ranges), schema, footer


def _open_listed(listed: ListedFile) -> pa.NativeFile:
    try:
        return listed.location.filesystem.open_input_file(listed.location.path)
    except FileNotFoundError as error:
        if not listed.table:
            raise
        raise UserError(
            f"{listed.location}: is gone, but {listed.table.snapshot} needs it. A vacuum removes the files of old "
            "snapshots. Restore the file, or read a later snapshot."
        ) from error


def _stored_paths(listed: ListedFile, schema: pa.Schema, columns: Collection[str]) -> dict[str, str]:
    """Returns each column's path in the file, which may store it under another name than its table's."""
    if not (listed.table and columns):
        return {column: column for column in columns}
    with error_context(listed.location):
        projection = Projection(listed.table, schema)
    spellings = {name.lower(): name for name in projection.schema.names}
    paths = {column: projection.stored_path([spellings.get(column.lower(), column)]) for column in columns}
    return {column: path for column, path in paths.items() if path}


def _partition_type(values: set[str]) -> pa.DataType:
    """Returns the type that a partition column's values suggest. No writer pads an integer, so `01` was text."""
    if all(is_integer(value) and not is_padded(value) for value in values):
        return pa.int64()
    return pa.bool_() if values <= {"true", "false"} else pa.string()
