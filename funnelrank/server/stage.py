"""The folder in TMPDIR that a supervisor shares with its workers.

It holds the verified copy of the bundle that all the workers map. So a restarted worker needs nothing from the bundle's
original folder, which may be damaged by then.

The small files that change are links to memory, so a full TMPDIR neither hides a refusal nor kills a worker that maps
one. Each link names a descriptor, which the workers inherit under the same number.
"""

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from funnelrank.storage import locate
from funnelrank.storage.scratch import scratch_folder

Reason = Literal["damaged", "incompatible", "unreadable"]
NOT_ACCEPTING = 2**31 - 1
"""The load of a slot whose worker has died, or has not yet started."""
SETTINGS_VARIABLE = "FUNNELRANK_WORKER_SETTINGS"
"""Gives a worker the tokens and the store, which neither a file nor a command line may show."""
_PREFIX = "funnelrank-serve-"
_LOAD_BYTES = 4


class StageState(BaseModel, frozen=True):
    """What the supervisor tells its workers."""

    bundle: str | None = None
    """The id of the bundle to serve."""
    folder: Path | None = None
    """The verified copy of that bundle."""
    refused: Reason | None = None
    """Why the bundle in the original folder is not being served."""
    cycle_metrics: str = ""
    """What a cycle has left in that folder, in Prometheus's text format."""


@dataclass(frozen=True)
class Stage:
    """The shared folder. The supervisor writes its state, and the workers poll it."""

    folder: Path
    descriptors: tuple[int, ...] = ()
    """In the supervisor, those that a worker must inherit."""

    @property
    def metrics(self) -> Path:
        """The folder of the workers' counter files."""
        return self.folder / "metrics"

    def state(self) -> StageState:
        with (self.folder / "state.json").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return StageState.model_validate_json(file.read())

    def write_state(self, state: StageState) -> None:
        with (self.folder / "state.json").open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(state.model_dump_json().encode())
            file.truncate()

    def map_loads(self) -> memoryview:
        """Returns each slot's number of busy connections, in memory that all the processes share."""
        with (self.folder / "loads").open("r+b") as file:
            return memoryview(mmap.mmap(file.fileno(), 0)).cast("i")


@contextmanager
def new_stage(workers: int) -> Iterator[Stage]:
    """Yields an empty stage with a slot for each worker, which is removed afterwards.

    It first removes the stages that killed servers left behind, since each is as large as a bundle.
    """
    sizes = {"state.json": 0, "loads": workers * _LOAD_BYTES}
    for slot in range(workers):
        for kind in ("counter", "histogram"):
            sizes[f"metrics/{kind}_{slot}.db"] = mmap.PAGESIZE  # named as prometheus_client names them
    with scratch_folder(_PREFIX, "metrics") as folder, ExitStack() as stack:
        with locate(folder).error_context("be written"):
            descriptors = [stack.enter_context(_file_in_memory(folder / name, size)) for name, size in sizes.items()]
        stage = Stage(folder, tuple(descriptors))
        stage.write_state(StageState())
        yield stage


@contextmanager
def _file_in_memory(link: Path, size: int) -> Iterator[int]:
    """Makes a file of zeros in memory and a link to it, and yields its descriptor."""
    descriptor = os.memfd_create(link.name)
    try:
        os.ftruncate(descriptor, size)
        link.symlink_to(f"/proc/self/fd/{descriptor}")
        yield descriptor
    finally:
        os.close(descriptor)
