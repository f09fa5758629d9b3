"""Reads ahead on a background thread."""

import queue
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def read_ahead(items: Generator[T, None, None], depth: int) -> Iterator[Iterator[T]]:
    """The same items and the same error, made up to `depth` ahead. The thread runs from entering to leaving."""
    ready: queue.Queue[tuple[T] | BaseException | None] = queue.Queue(depth)
    abandoned, ended = threading.Event(), threading.Event()

    def produce() -> None:
        try:
            with closing(items):
                for item in items:
                    ready.put((item,))
                    if abandoned.is_set():
                        break
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    def consume() -> Iterator[T]:
        while isinstance(entry := ready.get(), tuple):
            yield entry[0]
        ended.set()
        if entry is not None:
            raise entry

    threading.Thread(target=produce, name="read-ahead", daemon=True).start()
    try:
        yield consume()
    finally:
        abandoned.set()
        while not ended.is_set() and isinstance(ready.get(), tuple):
            pass
