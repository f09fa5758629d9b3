"""A scratch DuckDB database.

Its tables and columns are called t1, c2 and so on, and values are passed as parameters. So nothing that a recipe or
a file says becomes SQL. The columns get their own names back as they are written.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from funnelrank.errors import Error, UserError, nearest

_BYTES_FOR_A_THREAD, _BYTES_BESIDE_DUCKDB = 250 * 10**6, 500 * 10**6
_NUMBERS = ("INT", "FLOAT", "DOUBLE", "DECIMAL")
BadFile = (duckdb.InvalidInputException, duckdb.BinderException, duckdb.ConversionException, duckdb.IOException)


def folded(name: str) -> str:
    """Names match in any letter case, as they do in a job."""
    return name.strip().lower()


@dataclass(frozen=True)
class Column:
    name: str
    sql: str
    type: str

    @property
    def is_nested(self) -> bool:
        return self.type.endswith("]") or self.type.startswith(("STRUCT", "MAP", "UNION"))

    @property
    def is_number(self) -> bool:
        return not self.is_nested and self.type != "INTERVAL" and any(each in self.type for each in _NUMBERS)


@dataclass(frozen=True)
class Table:
    origin: str
    """Its files, for messages."""
    sql: str
    columns: tuple[Column, ...]

    def find(self, name: str) -> Column | None:
        return next((each for each in self.columns if folded(each.name) == folded(name)), None)

    def column(self, name: str, key: str) -> Column:
        """The column that the recipe's `key` names. It must exist, and hold a single value in each row."""
        if not (found := self.find(name)):
            known = nearest(name, (each.name for each in self.columns))
            raise UserError(f'{self.origin}: no column "{name}", which {key} needs. {known}')
        if found.is_nested:
            raise UserError(f'{self.origin}: column "{name}" holds {found.type}, but {key} needs single values.')
        return found

    def free_name(self, name: str, prefix: str) -> str:
        while self.find(name):
            name = f"{prefix}_{name}"
        return name


class Database:
    def __init__(self, connection: duckdb.DuckDBPyConnection, folder: Path) -> None:
        self._connection, self.folder, self._numbers = connection, folder, count(1)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def rows(self, query: str, **values: object) -> list[Any]:
        """`$name` in the query stands for a value. Values that the query does not use are ignored."""
        return self._execute(query, values).fetchall()

    def first(self, query: str, **values: object) -> Any:
        """The first row, or None."""
        return next(iter(self.rows(f"{query} LIMIT 1", **values)), None)

    def batches(self, query: str, rows: int = 2**16) -> pa.RecordBatchReader:
        return self._connection.sql(query).to_arrow_reader(rows)

    def store(self, query: str, **values: object) -> str:
        """Makes a table of the query's rows, and gives its name. Its `rowid` counts them in order, from 0."""
        self._execute(f"CREATE TABLE {(name := self.fresh('t'))} AS {query}", values)
        return name

    def rewrite(self, table: Table, query: str, added: Sequence[tuple[str, str]] = (), **values: object) -> Table:
        """Replaces the table's rows with the query's. `added` has the name and the SQL name of each new column."""
        stored = self.store(query, **values)
        self.rows(f"DROP TABLE {table.sql}")
        types = {sql: kind for sql, kind, *_ in self.rows(f"DESCRIBE {stored}")}
        names = [*((each.name, each.sql) for each in table.columns), *added]
        columns = tuple(Column(name, sql, types[sql]) for name, sql in names if sql in types)
        return replace(table, sql=stored, columns=columns)

    def _execute(self, query: str, values: dict[str, object]) -> duckdb.DuckDBPyConnection:
        (statement,) = self._connection.extract_statements(query)
        return self._connection.execute(statement, {name: values[name] for name in statement.named_parameters})


@contextmanager
def scratch_database(memory: int | None) -> Iterator[Database]:
    """`memory` is for the whole process. DuckDB gets half of what Python and Arrow leave, since it overshoots."""
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "enable_external_file_cache": False,
    }
    with (
        tempfile.TemporaryDirectory(prefix="funnelrank-") as folder,
        duckdb.connect(f"{folder}/scratch.duckdb", config=settings) as connection,
    ):
        database = Database(connection, Path(folder))
        # DuckDB's own default is 80% of the machine's memory, or of the container's.
        usual, threads = database.first(
            "SELECT parse_formatted_bytes(current_setting('memory_limit')), current_setting('threads')"
        )
        limit = max(int(memory or usual / 0.8) - _BYTES_BESIDE_DUCKDB, 2 * _BYTES_FOR_A_THREAD) // 2
        connection.execute("SET memory_limit = ?", [f"{limit}B"])
        connection.execute("SET threads = ?", [min(threads, limit // _BYTES_FOR_A_THREAD)])
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        try:
            yield database
        except (duckdb.OutOfMemoryException, duckdb.IOException, duckdb.FatalException, OSError) as error:
            raise Error(
                f"{str(error).splitlines()[0].rstrip('.')}. If memory ran out, raise `memory` in the recipe. If the "
                f"disk that holds {tempfile.gettempdir()} is full, set TMPDIR to a folder on a larger disk."
            ) from error
