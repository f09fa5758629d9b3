"""One live process at a time writes to a folder. The lock of a dead process is released automatically."""

import fcntl
import logging
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import IO

from funnelrank.errors import Error, UserError
from funnelrank.runs.documents import Damaged, Format
from funnelrank.storage import Location

log = logging.getLogger(__name__)
LOCK = ".lock"
LEASE = Format()
_BEAT_SECONDS = 2.0
_MOST_MISSED_BEATS = 6
_LONGEST_LOOK_SECONDS = 0.5


def locked(folder: Location, refusal: str) -> AbstractContextManager[Location]:
    """Gives the folder to write through, which can be sent to other workers.

    `refusal` is raised if another process has the lock, and by each write or deletion once the lock has been lost.
    """
    folder.make_folder()
    return (_lease if folder.is_remote else _file_lock)(folder, refusal)


def is_locked(folder: Location) -> bool:
    """For display only: on S3 it compares this machine's clock with the store's."""
    if not (found := (lock := folder / LOCK).info()).is_file:
        return False
    if folder.is_remote:
        is_fresh = time.time() - found.mtime.timestamp() < _BEAT_SECONDS * _MOST_MISSED_BEATS
        return is_fresh and bool(_holder(lock, lock.read_bytes()))
    with lock.reporting("be read"), open(lock.path, "rb") as file:
        return not _flock(file, fcntl.LOCK_SH)


@contextmanager
def _file_lock(folder: Location, refusal: str) -> Iterator[Location]:
    """The system ends the lock with the process, however that ends."""
    with ExitStack() as stack:
        with (lock := folder / LOCK).reporting("be locked"):
            file, deadline = stack.enter_context(open(lock.path, "ab")), time.monotonic() + _LONGEST_LOOK_SECONDS
            while not _flock(file, fcntl.LOCK_EX):  # `is_locked` has it for an instant
                if time.monotonic() > deadline:
                    raise UserError(refusal)
                time.sleep(0.02)
        yield folder


def _flock(file: IO[bytes], kind: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, kind | fcntl.LOCK_NB)
        return True
    return False


@contextmanager
def _lease(folder: Location, refusal: str) -> Iterator[Location]:
    """An object store has no locks. The holder keeps rewriting an object, and a newcomer watches it.

    Every write of it is conditional, and no clocks are compared. A holder that was only paused finds the new holder's
    name in the lease, and stops.
    """
    lock, me, released = folder / LOCK, f"{socket.gethostname()}-{uuid.uuid4().hex}", threading.Event()

    def keep_renewing() -> None:
        while not released.wait(_BEAT_SECONDS):
            with suppress(Error):  # a lost lease, or a store that is down, shows in the holder's next write
                lock.swap(_confirm(lock, me, refusal), _naming(me))

    if not lock.swap(_once_free(lock, refusal), _naming(me)):
        raise UserError(refusal)
    beating = threading.Thread(target=keep_renewing, name="lease", daemon=True)
    beating.start()
    try:
        yield replace(folder, guard=partial(_confirm, lock, me, refusal))
    finally:
        released.set()
        beating.join()
        with suppress(Error):
            lock.swap(_confirm(lock, me, refusal), _naming(None))


def _once_free(lock: Location, refusal: str) -> bytes | None:
    """The lease's content, if it is absent, released, or no longer renewed."""
    if not lock.is_file():
        return None
    if _holder(lock, seen := lock.read_bytes()):
        log.info("%s is locked. Waiting to see whether the process that locked it is still running.", lock.parent)
        for _ in range(_MOST_MISSED_BEATS):
            time.sleep(_BEAT_SECONDS)
            if not _holder(lock, now := lock.read_bytes()):
                return now
            if now != seen:
                raise UserError(refusal)
    return seen


def _confirm(lock: Location, me: str, refusal: str) -> bytes:
    if _holder(lock, content := lock.read_bytes()) != me:
        raise UserError(refusal)
    return content


def _naming(holder: str | None) -> bytes:
    """A lease that names the holder. It differs each time, so that a watcher and `If-Match` both see a change."""
    return LEASE.encode({"holder": holder, "beat": time.monotonic_ns()}).encode()


def _holder(lock: Location, content: bytes) -> object:
    try:
        return LEASE.decode(content, lock).get("holder")
    except Damaged:
        return "unknown"
