"""The embedded store: one SQLite file, which the processes of one machine share."""

import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from funnelrank.recipe.state.store import WAIT_FOR_A_TURN, StoreUnavailable

_KEYS_IN_A_QUERY = 30_000  # SQLite takes 32,766 parameters
_SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA journal_size_limit = 67108864;
PRAGMA mmap_size = 1099511627776;
PRAGMA cache_size = -65536;
CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB NOT NULL);
"""


class SqliteStore:
    def __init__(self, file: Path) -> None:
        self.name = str(file)
        self._file = file
        self._thread = threading.local()

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._transaction("BEGIN") as connection:
            return _select(connection, keys)

    def write(self, changes: Mapping[bytes, bytes | None], expected: Mapping[bytes, bytes | None]) -> bool:
        with self._transaction("BEGIN IMMEDIATE") as connection:
            if _select(connection, list(expected)) != list(expected.values()):
                return False
            ordered = sorted(changes.items())
            connection.executemany(
                "INSERT INTO entries VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value",
                [change for change in ordered if change[1] is not None],
            )
            removed = [(key,) for key, value in ordered if value is None]
            connection.executemany("DELETE FROM entries WHERE key = ?", removed)
        return True

    def scan(self, cursor: bytes, count: int) -> tuple[bytes, list[bytes]]:
        with self._transaction("BEGIN") as connection:
            rows = connection.execute("SELECT key FROM entries WHERE key > ? ORDER BY key LIMIT ?", (cursor, count))
            keys = [key for (key,) in rows]
        return keys[-1] if len(keys) == count else b"", keys

    def turn(self) -> AbstractContextManager[None]:
        return self.lock("writing", WAIT_FOR_A_TURN)

    def keeps_a_log(self) -> bool:
        return True

    @contextmanager
    def lock(self, purpose: str, seconds: float) -> Iterator[None]:
        """Holds the lock of this name. The system ends it with its process."""
        with self._explaining():
            descriptor = self._create(Path(f"{self._file}-{purpose}"))
        try:
            deadline = time.monotonic() + seconds
            while not _try_to_lock(descriptor):
                if time.monotonic() > deadline:
                    raise StoreUnavailable(f"The store {self.name} is busy {purpose}. Try again.")
                time.sleep(0.002)
            yield
        finally:
            os.close(descriptor)

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        with self._explaining(), self._connection() as connection:
            connection.execute(begin)
            yield connection

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise StoreUnavailable(
                f"The store {self.name} cannot be used: {cause}. It must be a file of funnelrank's on a writable "
                "local disk with room. `--store FILE` chooses another."
            ) from None

    def _connection(self) -> sqlite3.Connection:
        """Returns this thread's connection. A process that was forked makes its own."""
        connections: dict[int, sqlite3.Connection] = vars(self._thread).setdefault("connections", {})
        if os.getpid() not in connections:
            if not self._file.exists():  # closing the file would end the locks of this process's other connections
                os.close(self._create(self._file))
            connection = sqlite3.connect(self._file, timeout=WAIT_FOR_A_TURN, isolation_level=None)
            connection.executescript(_SETUP)
            connections[os.getpid()] = connection
        return connections[os.getpid()]

    def _create(self, file: Path) -> int:
        """Opens a file that only its owner can read, since the store holds what users did."""
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        return os.open(file, os.O_RDWR | os.O_CREAT, 0o600)


def _select(connection: sqlite3.Connection, keys: Sequence[bytes]) -> list[bytes | None]:
    found: dict[bytes, bytes] = {}
    for start in range(0, len(keys), _KEYS_IN_A_QUERY):
        part = keys[start : start + _KEYS_IN_A_QUERY]
        query = f"SELECT key, value FROM entries WHERE key IN ({','.join('?' * len(part))})"
        found.update(connection.execute(query, part).fetchall())
    return list(map(found.get, keys))


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
