"""The manifest: which files a dataset has, and how many rows each of their row groups holds."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from funnelrank.errors import Error, UserError
from funnelrank.job.sources import Data, Source
from funnelrank.parquet.columns import BadColumn, is_time, item_type
from funnelrank.parquet.files.listing import ListedFile, list_files
from funnelrank.parquet.files.partitions import Partition, is_integer, is_padded, partition_of
from funnelrank.parquet.files.text_files import how_to_convert, text_kind
from funnelrank.parquet.footer import blank_columns, extremes, open_parquet
from funnelrank.parquet.holdout import Side
from funnelrank.parquet.retries import retrying
from funnelrank.parquet.selection import Catalogue
from funnelrank.storage import Location

CONCURRENT_READS = 32
_FROM_PATH = {b"funnelrank": b"partition"}


class Piece(NamedTuple):
    """Rows `start` to `stop` of one row group of one file, counting only the manifest's side of a split."""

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

    def describe(self) -> dict[str, Any]:
        return {"path": str(self.location), "groups": list(self.groups), "fingerprint": self.fingerprint}


@dataclass(frozen=True)
class Manifest:
    files: tuple[File, ...]
    partition_types: dict[str, pa.DataType]
    schemas: dict[str, pa.Schema]
    """Each distinct schema, partition columns included, under the first file that has it."""
    side: Side | None = None
    """If a share of the files' rows is held out, which side of that split this manifest holds."""

    @cached_property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces())

    def pieces(self) -> list[Piece]:
        """Every row group that holds rows, as written."""
        groups = [(at, group) for at, file in enumerate(self.files) for group in range(len(file.groups))]
        edges = np.cumsum([0, *(rows for file in self.files for rows in file.groups)])
        sizes = np.diff(self.side.count_before(edges) if self.side else edges).tolist()
        return [Piece(at, group, 0, rows) for (at, group), rows in zip(groups, sizes, strict=True) if rows]

    @property
    def fingerprints(self) -> list[str]:
        return [file.fingerprint for file in self.files]

    def files_among(self, fingerprints: Iterable[str]) -> list[File]:
        """The files that have one of these fingerprints, and have rows. A copy of a file has the same fingerprint."""
        known = set(fingerprints)
        return [file for file in self.files if sum(file.groups) and file.fingerprint in known]

    def split(self, share: float, excluded: Iterable[str] = ()) -> tuple["Manifest", "Manifest"]:
        """The rows to train on, and a held-out share of the files whose fingerprints are not `excluded`."""
        unusable, spans = set(excluded), zip(self._file_origins, self.files, strict=False)
        skipped = tuple((origin, sum(file.groups)) for origin, file in spans if file.fingerprint in unusable)
        side = Side(self.rows, share, False, skipped)
        return replace(self, side=side), replace(self, side=replace(side, is_held_out=True))

    @property
    def excluded(self) -> list[str]:
        """The fingerprints of the files that `split` held nothing out of."""
        skipped = set(self.side.excluded if self.side else ())
        spans = zip(self._file_origins, self.files, strict=False)
        return [file.fingerprint for origin, file in spans if (origin, sum(file.groups)) in skipped]

    def as_stored(self, piece: Piece) -> Piece:
        """The rows of the row group that the piece lies within."""
        if not self.side:
            return piece
        origin = self._origin(piece)
        before = int(self.side.count_before(np.array(origin)))
        first, last = (self.side.row_at(before + place) - origin for place in (piece.start, piece.stop - 1))
        return piece._replace(start=first, stop=last + 1)

    def own_rows(self, stored: Piece, chunks: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """The chunks of a piece `as_stored`, without the other side's rows."""
        if not self.side:
            yield from chunks
            return
        row = self._origin(stored) + stored.start
        for chunk in chunks:
            is_own = np.diff(self.side.count_before(np.arange(row, (row := row + len(chunk)) + 1))) > 0
            if is_own.any():
                yield chunk if is_own.all() else chunk.filter(is_own)

    @cached_property
    def _file_origins(self) -> list[int]:
        return list(accumulate((sum(file.groups) for file in self.files), initial=0))

    def _origin(self, piece: Piece) -> int:
        return self._file_origins[piece.file] + sum(self.files[piece.file].groups[: piece.group])

    def partitions(self) -> list[list[Piece]]:
        """The row groups of each partition, in the order of the partitions' values."""

        as_numbers = self.with_partitions(numbers=self.partition_types)

        def order(file: File) -> tuple[Any, ...]:
            values = [file.partition.get(key) for key in self.partition_types]
            return tuple(
                (1,) if value is None else (0, as_numbers.typed(key, value))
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

    def with_partitions(self, text: Collection[str] = (), numbers: Collection[str] = ()) -> "Manifest":
        """Sets the types of partition columns, since a folder's name has none. `shop=7` is text if the training data
        also had `shop=x`, and `month=05` is a number if a feature reads it as one."""
        types = {column.lower(): pa.int64() for column in numbers if column.lower() in self._numerals}
        types |= {column.lower(): pa.string() for column in text if column.lower() in self.partition_types}

        def retyped(each: pa.Field) -> pa.Field:
            return each.with_type(types[each.name]) if each.name in types and each.metadata == _FROM_PATH else each

        schemas = {path: pa.schema(map(retyped, schema)) for path, schema in self.schemas.items()}
        return replace(self, partition_types=self.partition_types | types, schemas=schemas)

    @cached_property
    def _numerals(self) -> set[str]:
        return {key for key, seen in _partition_values(self.files).items() if all(map(is_integer, seen))}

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
        """The files whose rows both manifests hold. The two sides of a split share no rows."""
        if self.side and other.side == replace(self.side, is_held_out=not self.side.is_held_out):
            return []
        return self.files_among(other.fingerprints)

    def describe(self) -> list[dict[str, Any]]:
        """The manifest as it is stored with a run."""
        return [file.describe() for file in self.files]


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
        files: list[File] = []
        layouts: dict[tuple[Any, ...], tuple[File, pa.Schema, list[str]]] = {}
        try:
            for file, schema, footer in pool.map(partial(_read_footer, watch=watch), listed):
                files.append(file)
                shape = (bool(footer.num_rows), schema.serialize().to_pybytes(), *file.partition)
                first, _, blank = layouts.get(shape, (file, schema, schema.names))
                layouts[shape] = (first, schema, blank_columns(footer, blank))
        finally:
            pool.shutdown(cancel_futures=True)
    types = {key: _partition_type(seen) for key, seen in _partition_values(files).items()}
    filled = [each for (has_rows, *_), each in layouts.items() if has_rows]  # a file with no rows may have any schema
    schemas = {str(each[0].location): _schema(*each, types) for each in filled or layouts.values()}
    manifest = Manifest(tuple(files), types, schemas)
    if not manifest.rows and not allow_empty:
        raise UserError(f"{key}: no rows in {len(files)} file(s), the first being {files[0].location}. Check the path.")
    return manifest


def scan_valid(
    data: Data, train: Manifest, watch: Collection[str] = (), excluded: Iterable[str] = ()
) -> tuple[Manifest, Manifest | None]:
    """The rows to train on, which are `train` less any share that is held out, and the rows to validate on."""
    if not isinstance(data.valid, float):
        return train, scan(data.valid, "data.valid", watch=watch) if data.valid else None
    if train.rows < 2:
        raise UserError("data.valid: data.train has one row, so none can be held out. Remove data.valid.")
    return train.split(data.valid, excluded)


def _schema(file: File, stored: pa.Schema, blank: list[str], types: dict[str, pa.DataType]) -> pa.Schema:
    """A column that has no value has whichever type its writer guessed, so that type does not count."""
    fields = [each.with_type(pa.null()) if each.name in blank else each for each in stored]
    return pa.schema(fields + [pa.field(key, types[key], metadata=_FROM_PATH) for key in keys_from_path(file, stored)])


def keys_from_path(file: File, schema: pa.Schema) -> list[str]:
    """The file's partition columns, except those that are also stored in the file."""
    held = {name.lower() for name in schema.names}
    return [key for key in file.partition if key not in held]


def row_groups(footer: pq.FileMetaData) -> tuple[int, ...]:
    return tuple(footer.row_group(group).num_rows for group in range(footer.num_row_groups))


def fingerprint(footer: pq.FileMetaData, size: int) -> str:
    """The footer holds each column chunk's size and statistics, so it nearly always changes with the rows. It misses an
    edit that keeps those, such as a few corrected 0/1 labels. Only reading all the data would find that."""
    footer.write_metadata_file(serialised := pa.BufferOutputStream())
    return xxhash.xxh3_64_hexdigest(serialised.getvalue(), seed=size)


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Adds the name of a file, or of a request's part, to what is wrong with one of its columns."""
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
        if text_kind(location):
            raise UserError(how_to_convert(location)) from error
        raise UserError(
            f"{location}: {what} cannot be read as Parquet ({detail}). The file is truncated, damaged or "
            "of another format: write it again, or move it out of the data."
        ) from error


def _read_footer(listed: ListedFile, watch: Collection[str]) -> tuple[File, pa.Schema, pq.FileMetaData]:
    location = listed.location
    with parquet_errors(location, "the footer"), location.filesystem.open_input_file(location.path) as source:
        parquet = retrying(partial(open_parquet, source))
        footer, schema = parquet.metadata, parquet.schema_arrow.remove_metadata()
    return File(location, row_groups(footer), fingerprint(footer, listed.size), extremes(footer, watch)), schema, footer


def _partition_values(files: Sequence[File]) -> dict[str, set[str]]:
    values: dict[str, set[str]] = {}
    for folder in dict.fromkeys(file.location.parent.path for file in files):
        for key, value in partition_of(folder).items():
            values.setdefault(key, set()).update([] if value is None else [value.lower()])
    return values


def _partition_type(values: set[str]) -> pa.DataType:
    """A writer pads no integer with zeros, so `01` was text."""
    if all(is_integer(value) and not is_padded(value) for value in values):
        return pa.int64()
    return pa.bool_() if values <= {"true", "false"} else pa.string()
