"""The manifest: which files a dataset has, and how many rows each of their row groups holds."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from funnelrank.errors import Error, UserError
from funnelrank.job.sources import Source
from funnelrank.parquet.columns import BadColumn, is_time, item_type
from funnelrank.parquet.listing import ListedFile, Partition, is_integer, list_files, partition_of
from funnelrank.parquet.selection import Catalogue
from funnelrank.storage import Location

CONCURRENT_READS = 32
_FROM_PATH = {b"funnelrank": b"partition"}
_TEXT_FILES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")


class Piece(NamedTuple):
    """Rows `start` to `stop` of one row group of one file."""

    file: int
    group: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class File:
    location: Location
    groups: tuple[int, ...]
    fingerprint: str
    extremes: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The lowest and highest value of each watched column, where the footer has them."""

    @property
    def partition(self) -> Partition:
        return partition_of(self.location.parent.path)


@dataclass(frozen=True)
class Manifest:
    files: tuple[File, ...]
    partition_types: dict[str, pa.DataType]
    schemas: dict[str, pa.Schema]
    """Each distinct schema, partition columns included, under the first file that has it."""

    @cached_property
    def rows(self) -> int:
        return sum(sum(file.groups) for file in self.files)

    def pieces(self) -> list[Piece]:
        """Every row group that holds rows, as written."""
        return [
            Piece(at, group, 0, rows)
            for at, file in enumerate(self.files)
            for group, rows in enumerate(file.groups)
            if rows
        ]

    def partitions(self) -> list[list[Piece]]:
        """The row groups of each partition, in the order of the partitions' values."""

        def order(file: File) -> tuple[Any, ...]:
            values = [file.partition.get(key) for key in self.partition_types]
            return tuple(
                (1,) if value is None else (0, self.typed(key, value))
                for key, value in zip(self.partition_types, values, strict=True)
            )

        keys = [order(file) for file in self.files]
        found: dict[tuple[Any, ...], list[Piece]] = {}
        for piece in self.pieces():
            found.setdefault(keys[piece.file], []).append(piece)
        return [found[key] for key in sorted(found)]

    @cached_property
    def catalogues(self) -> dict[str, Catalogue]:
        return {path: Catalogue(schema) for path, schema in self.schemas.items()}

    def typed(self, key: str, value: str) -> int | str:
        if self.partition_types[key] == pa.bool_():
            return value.lower() == "true"
        return int(value) if self.partition_types[key] == pa.int64() else value

    def with_text_partitions(self, columns: Collection[str]) -> "Manifest":
        """A folder's name has no type: `shop=7` is text where the training data also had `shop=x`."""
        keys = {column.lower() for column in columns} & self.partition_types.keys()

        def retyped(each: pa.Field) -> pa.Field:
            return each.with_type(pa.string()) if each.name in keys and each.metadata == _FROM_PATH else each

        schemas = {path: pa.schema(map(retyped, schema)) for path, schema in self.schemas.items()}
        return replace(self, partition_types=self.partition_types | dict.fromkeys(keys, pa.string()), schemas=schemas)

    def types(self, column: str) -> dict[str, pa.DataType]:
        """The column's type in each schema that has it, under that schema's first file."""
        types = {}
        for path, catalogue in self.catalogues.items():
            with blaming(path):
                if found := catalogue.find(column):
                    types[path] = found.type
        return types

    def has(self, column: str) -> bool:
        return bool(self.types(column))

    def holds_times(self, column: str) -> bool:
        return any(is_time(item_type(kind)) for kind in self.types(column).values())

    def column_names(self) -> list[str]:
        """Every column of any file, once however the files spell it."""
        return list(dict.fromkeys(each.spelling(leaf) for each in self.catalogues.values() for leaf in each.leaves))

    def files_also_in(self, other: "Manifest") -> list[File]:
        """By content, so that a copy of a file, or another path to it, counts too."""
        theirs = {file.fingerprint for file in other.files}
        return [file for file in self.files if sum(file.groups) and file.fingerprint in theirs]

    def describe(self) -> list[dict[str, Any]]:
        """The manifest as it is stored with a run."""
        return [
            {"path": str(file.location), "groups": list(file.groups), "fingerprint": file.fingerprint}
            for file in self.files
        ]


def cut(pieces: Sequence[Piece], start: int, stop: int) -> list[Piece]:
    """Rows `start` to `stop` of the pieces, laid end to end."""
    kept, offset = [], 0
    for piece in pieces:
        first, last = max(start - offset, 0), min(stop - offset, piece.rows)
        if first < last:
            kept.append(piece._replace(start=piece.start + first, stop=piece.start + last))
        offset += piece.rows
        if offset >= stop:
            break
    return kept


def scan(sources: Sequence[Source], key: str, *, allow_empty: bool = False, watch: Collection[str] = ()) -> Manifest:
    """Lists the files and reads each footer once. `key` names the data in messages.

    `watch` names the columns whose extremes are noted.
    """
    with ThreadPoolExecutor(CONCURRENT_READS) as pool:
        listed = list_files(sources, key, pool)
        types = _partition_types(listed)
        files: list[File] = []
        schemas: dict[tuple[Any, ...], tuple[str, pa.Schema]] = {}
        empty: dict[tuple[Any, ...], tuple[str, pa.Schema]] = {}  # a file with no rows may have any schema
        try:
            for file, schema in pool.map(partial(_read_footer, watch=watch), listed):
                files.append(file)
                known = schemas if sum(file.groups) else empty
                if (shape := (schema.serialize().to_pybytes(), *file.partition)) not in known:
                    extra = [pa.field(key, types[key], metadata=_FROM_PATH) for key in keys_from_path(file, schema)]
                    known[shape] = (str(file.location), pa.schema([*schema, *extra]))
        finally:
            pool.shutdown(cancel_futures=True)
    manifest = Manifest(tuple(files), types, dict((schemas or empty).values()))
    if not manifest.rows and not allow_empty:
        raise UserError(f"{key}: no rows in {len(files)} file(s), the first being {files[0].location}. Check the path.")
    return manifest


def keys_from_path(file: File, schema: pa.Schema) -> list[str]:
    """The file's partition columns, but for those that it also holds itself."""
    held = {name.lower() for name in schema.names}
    return [key for key in file.partition if key not in held]


def row_groups(footer: pq.FileMetaData) -> tuple[int, ...]:
    return tuple(footer.row_group(group).num_rows for group in range(footer.num_row_groups))


def fingerprint(footer: pq.FileMetaData, size: int) -> str:
    """The footer holds each column chunk's size and statistics, so it changes when the rows do."""
    footer.write_metadata_file(serialised := pa.BufferOutputStream())
    return xxhash.xxh3_64_hexdigest(serialised.getvalue(), seed=size)


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Adds the name of the file to what is wrong with one of its columns."""
    try:
        yield
    except BadColumn as error:
        raise UserError(f"{where}: {error}") from None


@contextmanager
def parquet_errors(location: Location, what: str) -> Iterator[None]:
    """Arrow raises OSError for a damaged file and for failed storage alike; the latter has a cause."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        detail = str(error).splitlines()[0].rstrip(".")
        if getattr(error, "errno", None) or "AWS Error" in detail:
            raise Error(f"{location}: cannot be read: {detail}.") from error
        if location.name.lower().endswith(_TEXT_FILES):
            raise UserError(
                f"{location}: is CSV, and only Parquet is read. Convert it: "
                f"duckdb -c \"COPY (FROM '{location}') TO 'logs.parquet'\""
            ) from error
        raise UserError(
            f"{location}: {what} cannot be read as Parquet ({detail}). The file is truncated, damaged or "
            "of another format: write it again, or move it out of the data."
        ) from error


def _read_footer(listed: ListedFile, watch: Collection[str]) -> tuple[File, pa.Schema]:
    location = listed.location
    with parquet_errors(location, "the footer"), location.filesystem.open_input_file(location.path) as source:
        parquet = pq.ParquetFile(source)
        footer, schema = parquet.metadata, parquet.schema_arrow.remove_metadata()
    extremes = _extremes(parquet, watch) if watch else {}
    return File(location, row_groups(footer), fingerprint(footer, listed.size), extremes), schema


def _extremes(parquet: pq.ParquetFile, columns: Collection[str]) -> dict[str, tuple[float, float]]:
    footer, paths = parquet.metadata, [".".join(path) for path in parquet.reader.column_paths]
    lowered, found = [path.lower() for path in paths], {}
    for column in columns:
        if lowered.count(column.lower()) == 1:
            at = lowered.index(column.lower())
            statistics = (footer.row_group(group).column(at).statistics for group in range(footer.num_row_groups))
            ends = [end for each in statistics if each and each.has_min_max for end in (each.min, each.max)]
            if ends and all(isinstance(end, int | float) for end in ends):
                found[column] = (float(min(ends)), float(max(ends)))
    return found


def _partition_types(files: Sequence[ListedFile]) -> dict[str, pa.DataType]:
    values: dict[str, set[str]] = {}
    for folder in dict.fromkeys(file.location.parent.path for file in files):
        for key, value in partition_of(folder).items():
            values.setdefault(key, set()).update([] if value is None else [value.lower()])
    return {
        key: pa.int64() if all(map(is_integer, seen)) else pa.bool_() if seen <= {"true", "false"} else pa.string()
        for key, seen in values.items()
    }
