"""Opens the scratch DuckDB database, and explains its failures."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb

from funnelrank.cores import usable_cores
from funnelrank.errors import Error, UserError
from funnelrank.recipe.database import Database
from funnelrank.storage.scratch import scratch_folder

# DuckDB gets only as many threads as can each have this much memory.
_BYTES_FOR_A_THREAD = 250 * 10**6
# What Python and Arrow need.
_BYTES_BESIDE_DUCKDB = 500 * 10**6
# What DuckDB raises for input that it cannot read.
BadFile = (duckdb.InvalidInputException, duckdb.BinderException, duckdb.ConversionException)


def is_full_disk(error: Exception) -> bool:
    return bool(re.search("No space left|Disk quota exceeded|File too large|Could not write", str(error)))


@contextmanager
def scratch_database(memory: int | None) -> Iterator[Database]:
    """Gives a database in TMPDIR, and explains a full disk or full memory. `memory` is for the whole process."""
    try:
        with scratch_folder("funnelrank-prepare-", "database") as folder, _connect(folder, memory) as connection:
            yield Database(connection, folder)
    except UserError:
        raise
    except (duckdb.Error, OSError, Error) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        folder_name = tempfile.gettempdir()
        cure = f"If the disk that holds {folder_name} is full, free some space or set TMPDIR to a larger disk."
        if is_full_disk(error):
            raise Error(f"{cause}. {cure}") from error
        if isinstance(error, duckdb.OutOfMemoryException | duckdb.IOException | duckdb.FatalException | OSError):
            raise Error(f"{cause}. If memory ran out, raise `memory` in the recipe. {cure}") from error
        raise


def _connect(folder: Path, memory: int | None) -> duckdb.DuckDBPyConnection:
    """Opens the database with a limit on its memory and threads.

    DuckDB gets half of the memory that Python and Arrow leave, since it overshoots.
    """
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "enable_external_file_cache": False,
    }
    connection = duckdb.connect(folder / "database" / "scratch.duckdb", config=settings)
    # DuckDB's own default is 80% of the machine's memory, or of the container's.
    default_limit, threads = connection.execute(
        "SELECT parse_formatted_bytes(current_setting('memory_limit')), current_setting('threads')"
    ).fetchall()[0]
    process_bytes = int(memory or default_limit / 0.8)
    limit = max(process_bytes - _BYTES_BESIDE_DUCKDB, 2 * _BYTES_FOR_A_THREAD) // 2
    connection.execute("SET memory_limit = ?", [f"{limit}B"])
    connection.execute("SET threads = ?", [min(threads, usable_cores(), limit // _BYTES_FOR_A_THREAD)])
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false; PRAGMA disable_checkpoint_on_shutdown")
    # Text from CSV files is read only a few times, so searching it for common substrings does not pay.
    connection.execute("SET disabled_compression_methods = 'fsst'")
    return connection
