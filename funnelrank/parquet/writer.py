"""Writes a Parquet file as a stream, whole or not at all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from funnelrank.parquet.retries import retrying
from funnelrank.storage import Location

ROWS_IN_A_GROUP = 2**16


@contextmanager
def parquet_file(
    out: Location, schema: pa.Schema, metadata: dict[bytes, bytes] | None = None
) -> Iterator[Callable[[pa.RecordBatch], None]]:
    """Gives a function that takes the next rows."""
    with out.writing() as draft, pq.ParquetWriter(draft, schema) as writer:
        if metadata:
            writer.add_key_value_metadata(metadata)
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


def read_files(parts: Sequence[Location], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """The rows of files that were written here, in order."""
    for part in parts:
        opening = partial(pq.ParquetFile, part.path, filesystem=part.filesystem, pre_buffer=False)
        with part.reporting("be read"), retrying(opening) as file:
            for group in range(file.num_row_groups):
                yield from retrying(partial(file.read_row_group, group)).cast(schema).to_batches()
