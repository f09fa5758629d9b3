"""Provides the scratch DuckDB database in which a log is built.

Its tables and columns are called t1, c2 and so on, and values are passed as parameters. So nothing that a recipe or a
file says becomes SQL. The columns get their own names back as they are written.

This module does not import DuckDB, so a server can import the features, whose offline forms use it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from funnelrank.errors import UserError, did_you_mean
from funnelrank.parquet.files.partitions import Partition, partition_of
from funnelrank.parquet.tables.snapshot import Snapshot
from funnelrank.storage import Location

if TYPE_CHECKING:
    import duckdb

_NUMERIC_TYPES = ("INT", "FLOAT", "DOUBLE", "DECIMAL")


def folded(name: str) -> str:
    """Returns the name in the form in which names are compared. They match in any letter case, as in a job."""
    return name.strip().lower()


def folder_values(file: Location, own_columns: Iterable[str]) -> Partition:
    """Returns the `key=value` pairs in the file's path. A column of the file itself wins over its folder's value."""
    own = {folded(name) for name in own_columns}
    return {key: value for key, value in partition_of(file.parent.path).items() if key not in own}


@dataclass(frozen=True)
class InputFile:
    name: str
    columns: frozenset[str]
    """The folded names of the columns that the file or its path holds."""

    @classmethod
    def of(cls, file: Location, columns: Iterable[str]) -> Self:
        return cls(str(file), frozenset(map(folded, columns)))


@dataclass(frozen=True)
class SqlColumn:
    """Describes a column: its `name` for the user, its generated name in `sql`, and its DuckDB `type`."""

    name: str
    sql: str
    type: str

    @property
    def is_nested(self) -> bool:
        return self.type.endswith("]") or self.type.startswith(("STRUCT", "MAP", "UNION"))

    @property
    def is_number(self) -> bool:
        return not self.is_nested and self.type != "INTERVAL" and any(name in self.type for name in _NUMERIC_TYPES)


@dataclass(frozen=True)
class SqlTable:
    """Describes a table of the database. `sql` is its generated name, or a query in parentheses."""

    origin: str
    """Its files, for messages."""
    sql: str
    columns: tuple[SqlColumn, ...]
    files: tuple[InputFile, ...]
    """The hidden column `file` has each row's place among these."""
    source: str | None = None
    """The stored table that `sql` reads, if `sql` is a query."""

    def find(self, name: str) -> SqlColumn | None:
        """Returns the column with this name in any letter case, or None."""
        return next((column for column in self.columns if folded(column.name) == folded(name)), None)

    def column(self, name: str, key: str) -> SqlColumn:
        """Returns the column that the recipe's `key` names. It must exist, and hold one value in each row."""
        column = self.find(name)
        if not column:
            raise self.missing_column(name, key)
        if column.is_nested:
            raise UserError(f'{self.origin}: column "{name}" holds {column.type}, but {key} needs single values.')
        return column

    def missing_column(self, name: str, key: str) -> UserError:
        """Returns the error for a column that the recipe's `key` names and the table lacks."""
        hint = did_you_mean(name, (column.name for column in self.columns))
        return UserError(f'{self.origin}: no column "{name}", which {key} needs. {hint}')

    def derived(self, query: str, added: Sequence[SqlColumn] = ()) -> Self:
        """Returns the table as a query gives it. For a few cheap columns, that saves copying all the others."""
        return replace(self, sql=f"({query})", columns=(*self.columns, *added), source=self.source or self.sql)

    def free_name(self, name: str, prefix: str) -> str:
        """Returns the name, prefixed as often as it takes to differ from every column's."""
        while self.find(name):
            name = f"{prefix}_{name}"
        return name


class Database:
    """Runs queries on a DuckDB connection. `folder` holds the database and any other scratch files."""

    def __init__(self, connection: "duckdb.DuckDBPyConnection", folder: Path) -> None:
        self._connection = connection
        self._numbers = count(1)
        self.folder = folder
        self.snapshots: set[Snapshot] = set()
        """The snapshots of the Delta and Iceberg tables that have been loaded."""
        self.kept: set[str] = set()
        """The tables that `rewrite` does not drop."""

    def unique_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def rows(self, query: str, **values: object) -> list[Any]:
        """Runs the query and returns its rows.

        `$name` in the query stands for a value. Values that the query does not use are ignored.
        """
        return self._execute(query, values).fetchall()

    def first(self, query: str, **values: object) -> Any:
        """Returns the query's first row, or None."""
        rows = self.rows(f"{query} LIMIT 1", **values)
        return rows[0] if rows else None

    def value(self, query: str, **values: object) -> Any:
        """Returns the only value of a query that gives one row."""
        return self.first(query, **values)[0]

    def count(self, table: str) -> int:
        return int(self.value(f"SELECT count(*) FROM {table}"))

    def batches(self, query: str, rows: int = 2**16, /, **values: object) -> pa.RecordBatchReader:
        """Streams the query's rows. No other query may run until they are read."""
        return self._connection.sql(query, params=self._parse(query, values)[1] or None).to_arrow_reader(rows)

    def export(self, query: str, file: Path, names: Sequence[str] = (), /, **values: object) -> None:
        """Writes the query's rows as Parquet, under these `names` or else their own."""
        batches = self.batches(query, **values)
        fields = zip(names or batches.schema.names, batches.schema.types, strict=True)
        schema = pa.schema(list(fields))
        with pq.ParquetWriter(file, schema) as writer:
            for rows in batches:
                writer.write_batch(rows.rename_columns(schema.names))

    def store(self, query: str, **values: object) -> str:
        """Makes a table of the query's rows, and gives its name. Its `rowid` counts them in order, from 0."""
        name = self.unique_name("t")
        self._execute(f"CREATE TABLE {name} AS {query}", values)
        return name

    def rewrite(self, table: SqlTable, query: str, added: Sequence[tuple[str, str]] = (), **values: object) -> SqlTable:
        """Replaces the table's rows with the query's. `added` has the name and the SQL name of each new column."""
        stored = self.store(query, **values)
        if (table.source or table.sql) not in self.kept:
            self.rows(f"DROP TABLE {table.source or table.sql}")
        types = {sql: kind for sql, kind, *_ in self.rows(f"DESCRIBE {stored}")}
        names = [(column.name, column.sql) for column in table.columns]
        names += added
        columns = tuple(SqlColumn(name, sql, types[sql]) for name, sql in names if sql in types)
        return replace(table, sql=stored, columns=columns, source=None)

    def _execute(self, query: str, values: dict[str, object]) -> "duckdb.DuckDBPyConnection":
        return self._connection.execute(*self._parse(query, values))

    def _parse(self, query: str, values: dict[str, object]) -> tuple["duckdb.Statement", dict[str, object]]:
        """Returns the query's one statement, and the values that it uses."""
        (statement,) = self._connection.extract_statements(query)
        return statement, {name: values[name] for name in statement.named_parameters}
