"""Writes a Parquet file as a stream, whole or not at all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from funnelrank.storage import Location

ROWS_IN_A_GROUP = 2**16


@contextmanager
def parquet_file(out: Location, schema: pa.Schema) -> Iterator[Callable[[pa.RecordBatch], None]]:
    """Gives a function that takes the next rows."""
    with out.writing() as draft, pq.ParquetWriter(draft, schema) as writer:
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


def join_files(parts: Sequence[Location], out: Location, schema: pa.Schema) -> None:
    with parquet_file(out, schema) as write:
        for part in parts:
            with (
                part.reporting("be read"),
                pq.ParquetFile(part.path, filesystem=part.filesystem, pre_buffer=False) as file,
            ):
                for rows in file.iter_batches():
                    write(rows.cast(schema))
