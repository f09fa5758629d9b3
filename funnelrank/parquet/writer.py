"""Writes a Parquet file as a stream, whole or not at all."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from funnelrank.parquet.retries import retrying
from funnelrank.storage import Location

ROWS_IN_A_GROUP = 2**16
_MARK = b"funnelrank"


@contextmanager
def parquet_file(
    out: Location, schema: pa.Schema, command: str | None = None
) -> Iterator[Callable[[pa.RecordBatch], None]]:
    """Gives a function that takes the next rows. `written_by(command)` will know the file."""
    with out.writing() as draft, pq.ParquetWriter(draft, schema) as writer:
        if command:
            writer.add_key_value_metadata({_MARK: _mark(command, schema)})
        held: list[pa.RecordBatch] = []

        def flush() -> None:
            with out.reporting("be written"):
                writer.write_table(pa.Table.from_batches(held, schema))
            held.clear()

        def write(rows: pa.RecordBatch) -> None:
            held.append(rows)
            if sum(map(len, held)) >= ROWS_IN_A_GROUP:
                flush()

        yield write
        if held:
            flush()


def written_by(command: str) -> Callable[[Location], bool]:
    """An `is_own` for `require_own_file`."""

    def is_own(file: Location) -> bool:
        footer = footer_of(file)
        return bool(footer) and (footer.metadata or {}).get(_MARK) == _mark(command, footer.schema.to_arrow_schema())

    return is_own


def footer_of(file: Location) -> pq.FileMetaData | None:
    """None if the file is not Parquet."""
    with file.reporting("be read"), file.filesystem.open_input_file(file.path) as source:
        try:
            return retrying(partial(pq.read_metadata, source))
        except pa.ArrowInvalid:
            return None


def _mark(command: str, schema: pa.Schema) -> bytes:
    """It names the columns, since a tool that adds some and saves the table may copy the mark along."""
    return json.dumps({"command": command, "columns": schema.names}).encode()


def read_files(parts: Sequence[Location], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """The rows of files that were written here, in order."""
    for part in parts:
        opening = partial(pq.ParquetFile, part.path, filesystem=part.filesystem, pre_buffer=False)
        with part.reporting("be read"), retrying(opening) as file:
            for group in range(file.num_row_groups):
                yield from retrying(partial(file.read_row_group, group)).cast(schema).to_batches()
