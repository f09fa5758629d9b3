"""The manifest: which files a dataset has, and how many rows each of their row groups holds."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from funnelrank.errors import UserError
from funnelrank.parquet.columns import BadColumn, is_time, item_type
from funnelrank.parquet.files.partitions import Partition, days_of, is_integer, partition_of
from funnelrank.parquet.holdout import HoldoutSplit, propose_runs
from funnelrank.parquet.row_fingerprints import KnownRows
from funnelrank.parquet.selection import Catalogue
from funnelrank.parquet.tables.snapshot import Snapshot, TableFile
from funnelrank.storage import Location

# The metadata that marks a schema's field as a partition column, which only the files' paths hold.
FROM_PATH = {b"funnelrank": b"partition"}


class Piece(NamedTuple):
    """Rows `start` to `stop` of one row group of one file, counting only the manifest's side of a split."""

    file: int
    group: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def address(self) -> tuple[int, int]:
        """The file and the row group, which are the same on both sides of a split."""
        return self.file, self.group


@dataclass(frozen=True)
class File:
    """A Parquet file of a dataset, as its footer describes it."""

    location: Location
    groups: tuple[int, ...]
    """The number of rows in each row group, without any that its table has deleted."""
    fingerprint: str
    extremes: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The lowest and highest value of each watched column, where the footer has them."""
    table: TableFile | None = None
    row_fingerprint: str | None = None
    """Identifies the rows, and stays the same when their labels are corrected."""
    label_hashes: dict[str, str] = field(default_factory=dict)
    """A hash of the stored bytes of each watched label column."""
    skip_tasks: tuple[str, ...] = ()
    may_lack: tuple[str, ...] = ()
    """As its source states them."""

    @property
    def partition(self) -> Partition:
        return self.table.partition if self.table else partition_of(self.location.parent.path)

    @cached_property
    def day_fingerprint(self) -> str | None:
        """Identifies a table's partition, if that lies within a day. It stays the same when the files are compacted."""
        if not (self.table and days_of([self.partition])):
            return None
        return xxhash.xxh3_64_hexdigest(str([self.table.table_id, *self.partition.values()]).encode())

    @property
    def lasting_fingerprints(self) -> list[str]:
        """What a model stores to know the file again: its fingerprint, and that of its rows."""
        return [value for value in (self.fingerprint, self.row_fingerprint) if value]

    def lacked_columns(self, schema: pa.Schema) -> list[str]:
        """Returns the columns of `may_lack` that the file's schema does lack."""
        if not self.may_lack:
            return []
        catalogue = Catalogue(schema)
        return [name for name in dict.fromkeys(self.may_lack) if not catalogue.find(name)]

    def describe(self) -> dict[str, Any]:
        """Returns the file's entry in a stored manifest."""
        entry: dict[str, Any] = {
            "path": str(self.location),
            "groups": list(self.groups),
            "fingerprint": self.fingerprint,
        }
        if self.label_hashes:
            entry["labels"] = self.label_hashes
        if self.skip_tasks:
            entry["skip_tasks"] = list(self.skip_tasks)
        if self.table:
            entry["partition"] = self.partition
        if self.day_fingerprint:
            entry["day_fingerprint"] = self.day_fingerprint
        if self.table and self.table.deleted is not None:
            entry["deleted"] = xxhash.xxh3_64_hexdigest(self.table.deleted.astype("<i8").tobytes())
        return entry


@dataclass(frozen=True)
class Manifest:
    """A dataset's files, with their row groups and schemas."""

    files: tuple[File, ...]
    partition_types: dict[str, pa.DataType]
    schemas: dict[str, pa.Schema]
    """Each distinct schema, partition columns included, under the first file that has it."""
    side: HoldoutSplit | None = None
    """If a share of the files' rows is held out, which side of that split this manifest holds."""

    @cached_property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces())

    def pieces(self) -> list[Piece]:
        """Returns a piece for every row group that holds rows, in the order in which they were written."""
        groups: list[tuple[int, int]] = []
        stored_sizes: list[int] = []
        for file_index, file in enumerate(self.files):
            groups += [(file_index, group) for group in range(len(file.groups))]
            stored_sizes += file.groups
        edges = np.cumsum([0, *stored_sizes])
        sizes = np.diff(self.side.count_before(edges) if self.side else edges).tolist()
        return [Piece(index, group, 0, rows) for (index, group), rows in zip(groups, sizes, strict=True) if rows]

    @property
    def fingerprints(self) -> list[str]:
        return [file.fingerprint for file in self.files]

    @property
    def lasting_fingerprints(self) -> list[str]:
        """What a model stores to know these files again, apart from those that skip some tasks."""
        return [value for file in self.files if not file.skip_tasks for value in file.lasting_fingerprints]

    def skips(self, task: str) -> bool:
        """Returns whether every file skips the task."""
        return all(task in file.skip_tasks for file in self.files)

    @property
    def snapshots(self) -> list[Snapshot]:
        """The snapshots of the tables that the files belong to."""
        return list(dict.fromkeys(file.table.snapshot for file in self.files if file.table))

    def files_among(self, fingerprints: Iterable[str]) -> list[File]:
        """Returns the files that have one of these fingerprints, and have rows. A copy has the same fingerprint.

        A file whose labels were corrected still has its row fingerprint.

        If a table's day is among them but none of its files is, the day was rewritten, and all its files count.
        """
        known = set(fingerprints)
        rewritten = known - {file.day_fingerprint for file in self.files if file.fingerprint in known}
        known_rows = KnownRows(known)

        def is_known(file: File) -> bool:
            return file.fingerprint in known or file.day_fingerprint in rewritten or file.row_fingerprint in known_rows

        return [file for file in self.files if is_known(file) and any(file.groups)]

    def split(self, share: float, excluded: Iterable[str] = ()) -> tuple["Manifest", "Manifest"]:
        """Returns the rows to train on, and a held-out share of the files whose fingerprints are not `excluded`."""
        unusable = {file.fingerprint for file in self.files_among(excluded)}
        spans = zip(self._file_origins, self.files, strict=False)
        skipped = tuple((origin, sum(file.groups)) for origin, file in spans if file.fingerprint in unusable)
        runs = propose_runs(self.rows - sum(rows for _, rows in skipped), share)
        return self.sides(HoldoutSplit(self.rows, runs, False, skipped))

    def sides(self, split: HoldoutSplit) -> tuple["Manifest", "Manifest"]:
        """Returns the rows to train on and the held-out rows, by this split of all the files' rows."""
        train, held_out = (replace(split, is_held_out=is_held_out) for is_held_out in (False, True))
        return replace(self, side=train), replace(self, side=held_out)

    @property
    def excluded(self) -> list[str]:
        """The fingerprints of the files that `split` held nothing out of."""
        skipped = set(self.side.excluded if self.side else ())
        spans = zip(self._file_origins, self.files, strict=False)
        return [file.fingerprint for origin, file in spans if (origin, sum(file.groups)) in skipped]

    def as_stored(self, piece: Piece) -> Piece:
        """Returns the range of the row group's stored rows that the piece lies within, counting both sides."""
        if not self.side:
            return piece
        origin = self._origin(piece)
        before = int(self.side.count_before(np.array(origin)))
        first = self.side.row_at(before + piece.start) - origin
        last = self.side.row_at(before + piece.stop - 1) - origin
        return piece._replace(start=first, stop=last + 1)

    def own_rows(self, stored: Piece, chunks: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yields the chunks of a piece `as_stored`, without the other side's rows."""
        if not self.side:
            yield from chunks
            return
        start = stored.start
        for chunk in chunks:
            is_own = self.own_mask(stored._replace(start=start, stop=start + len(chunk)))
            start += len(chunk)
            if is_own.any():
                yield chunk if is_own.all() else chunk.filter(is_own)

    def own_mask(self, stored: Piece) -> np.ndarray:
        """Returns which rows of a piece `as_stored` are on this manifest's side of its split."""
        assert self.side
        first = self._origin(stored) + stored.start
        return np.asarray(np.diff(self.side.count_before(np.arange(first, first + stored.rows + 1))) > 0)

    @cached_property
    def _file_origins(self) -> list[int]:
        """The number of stored rows before each file, and after the last."""
        return list(accumulate((sum(file.groups) for file in self.files), initial=0))

    def _origin(self, piece: Piece) -> int:
        """Returns the number of stored rows before the piece's row group."""
        return self._file_origins[piece.file] + sum(self.files[piece.file].groups[: piece.group])

    def partitions(self) -> list[list[Piece]]:
        """Returns the row groups of each partition, in the order of the partitions' values. Nulls come last."""
        numeric = self.with_partitions(numbers=self.partition_types)

        def sort_key(file: File) -> tuple[Any, ...]:
            values = {key: file.partition.get(key) for key in self.partition_types}
            return tuple(
                (1,) if value is None else (0, numeric.partition_value(key, value)) for key, value in values.items()
            )

        sort_keys = [sort_key(file) for file in self.files]
        by_partition: dict[tuple[Any, ...], list[Piece]] = {}
        for piece in self.pieces():
            by_partition.setdefault(sort_keys[piece.file], []).append(piece)
        return [by_partition[key] for key in sorted(by_partition)]

    @cached_property
    def catalogues(self) -> dict[str, Catalogue]:
        return {path: Catalogue(schema) for path, schema in self.schemas.items()}

    def partition_value(self, key: str, value: str) -> int | str:
        """Converts the text of a partition's value to its column's type."""
        if self.partition_types[key] == pa.bool_():
            return value.lower() == "true"
        return int(value) if self.partition_types[key] == pa.int64() else value

    def with_partitions(self, text: Collection[str] = (), numbers: Collection[str] = ()) -> "Manifest":
        """Returns the manifest with these types for its partition columns, since a folder's name has none.

        `shop=7` is text if the training data also had `shop=x`, and `month=05` is a number if a feature reads it so.
        """
        types = {column.lower(): pa.int64() for column in numbers if column.lower() in self._integer_keys}
        types |= {column.lower(): pa.string() for column in text if column.lower() in self.partition_types}

        def retyped(column: pa.Field) -> pa.Field:
            if column.name in types and column.metadata == FROM_PATH:
                return column.with_type(types[column.name])
            return column

        schemas = {path: pa.schema(map(retyped, schema)) for path, schema in self.schemas.items()}
        return replace(self, partition_types=self.partition_types | types, schemas=schemas)

    @cached_property
    def _integer_keys(self) -> set[str]:
        """The partition columns whose values are all integers, padded or not."""
        return {key for key, values in partition_values(self.files).items() if all(map(is_integer, values))}

    def types(self, column: str) -> dict[str, pa.DataType]:
        """Returns the column's type in each schema that has it, under that schema's first file."""
        types = {}
        for path, catalogue in self.catalogues.items():
            with error_context(path):
                match = catalogue.find(column)
            if match:
                types[path] = match.type
        return types

    def has(self, column: str) -> bool:
        return bool(self.types(column))

    def holds_times(self, column: str) -> bool:
        return any(is_time(item_type(data_type)) for data_type in self.types(column).values())

    def column_names(self) -> list[str]:
        """Returns every column of any file, once however the files spell it."""
        names: list[str] = []
        for catalogue in self.catalogues.values():
            names += [catalogue.spelling(leaf) for leaf in catalogue.leaves]
        return list(dict.fromkeys(names))

    def files_also_in(self, other: "Manifest") -> list[File]:
        """Returns the files whose rows both manifests hold. The two sides of a split share no rows."""
        if self.side and other.side == replace(self.side, is_held_out=not self.side.is_held_out):
            return []
        days = [file.day_fingerprint for file in other.files if file.day_fingerprint]
        return self.files_among([*other.fingerprints, *days])

    def describe(self) -> list[dict[str, Any]]:
        """Returns the manifest as it is stored with a run."""
        return [file.describe() for file in self.files]


def slice_pieces(pieces: Sequence[Piece], start: int, stop: int) -> list[Piece]:
    """Returns rows `start` to `stop` of the pieces, laid end to end."""
    kept = []
    offset = 0
    for piece in pieces:
        first = max(start - offset, 0)
        last = min(stop - offset, piece.rows)
        if first < last:
            kept.append(piece._replace(start=piece.start + first, stop=piece.start + last))
        offset += piece.rows
        if offset >= stop:
            break
    return kept


@contextmanager
def error_context(where: object) -> Iterator[None]:
    """Adds the name of a file, or of a request's part, to what is wrong with one of its columns."""
    try:
        yield
    except BadColumn as error:
        raise UserError(f"{where}: {error}") from None


def partition_values(files: Sequence[File]) -> dict[str, set[str]]:
    """Returns the values that each partition column has among the files, in lower case and without null."""
    folders = dict.fromkeys(file.location.parent.path for file in files if not file.table)
    partitions = [partition_of(folder) for folder in folders]
    partitions += [file.table.partition for file in files if file.table]
    values: dict[str, set[str]] = {}
    for partition in partitions:
        for key, value in partition.items():
            values.setdefault(key, set())
            if value is not None:
                values[key].add(value.lower())
    return values
