"""Arrow retries a request to S3, but not every answer that breaks off or overflows its buffer."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")
_PAUSES = (0.05, 0.2, 0.8, 3)


def retrying(read: Callable[[], T]) -> T:
    pauses = iter(_PAUSES)
    while True:
        try:
            return read()
        except OSError as error:
            _wait_or_raise(error, pauses)


def resuming(rows_after: Callable[[int], Iterator[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
    """After a failure, `rows_after` is called again, with the number of rows that it has given."""
    pauses, given = iter(_PAUSES), 0
    while True:
        try:
            for rows in rows_after(given):
                pauses, given = iter(_PAUSES), given + len(rows)
                yield rows
            return
        except OSError as error:
            _wait_or_raise(error, pauses)


def _wait_or_raise(error: OSError, pauses: Iterator[float]) -> None:
    if "AWS Error" not in str(error) or (pause := next(pauses, None)) is None:
        raise error
    time.sleep(pause)
