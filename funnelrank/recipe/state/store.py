"""The interface of a store, which maps bytes to bytes and knows nothing of features."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from funnelrank.errors import Error

WAIT_FOR_A_TURN = 6.0  # seconds


class StoreUnavailable(Error):
    """The store is slow, gone or empty, so nothing can be scored or recorded. Its message has no password."""


class Store(Protocol):
    """Any number of threads and processes may share a store. Each method raises `StoreUnavailable` if it fails."""

    name: str
    """What messages call it."""

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Returns the keys' values at one instant, in one round trip."""

    def write(self, changes: Mapping[bytes, bytes | None], expected: Mapping[bytes, bytes | None]) -> bool:
        """Makes all the changes if the `expected` keys have those values, and returns whether it did. None is no key.

        Once it has returned, the changes outlive this process.
        """

    def scan(self, cursor: bytes, count: int) -> tuple[bytes, list[bytes]]:
        """Returns the next cursor and about `count` keys. A scan starts with an empty cursor, and ends with one."""

    def turn(self) -> AbstractContextManager[None]:
        """Waits for the other writers. That only spares them work in vain: `expected` is what keeps writes apart."""

    def keeps_a_log(self) -> bool:
        """Returns whether what is written outlives a restart of the store itself."""


def all_keys(store: Store) -> Iterator[list[bytes]]:
    """Yields every key, some thousands at a time."""
    cursor = b""
    while True:
        cursor, keys = store.scan(cursor, 2000)
        yield keys
        if not cursor:
            return
