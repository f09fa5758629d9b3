"""The folder in TMPDIR that a supervisor shares with its workers.

It holds the verified copy of the bundle that all the workers map. So a restarted worker needs nothing from the bundle's
original folder, which may be damaged by then.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from funnelrank.storage import locate

Reason = Literal["damaged", "incompatible", "unreadable"]
_PREFIX = "funnelrank-serve-"


class State(BaseModel, frozen=True):
    bundle: str | None = None
    """The id of the bundle to serve."""
    folder: Path | None = None
    refused: Reason | None = None
    """Why the bundle in the original folder is not being served."""


@dataclass(frozen=True)
class Stage:
    folder: Path

    @property
    def metrics(self) -> Path:
        return self.folder / "metrics"

    def state(self) -> State:
        return State.model_validate_json((self.folder / "state.json").read_bytes())

    def announce(self, state: State) -> None:
        locate(self.folder / "state.json").write_text(state.model_dump_json())


@contextmanager
def new_stage() -> Iterator[Stage]:
    """First removes the stages that killed servers left behind, since each is as large as a bundle."""
    for metrics in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/metrics"):
        with suppress(OSError), _locked(metrics.parent):
            shutil.rmtree(metrics.parent)
    with ExitStack() as stack:
        with locate(tempfile.gettempdir()).reporting("be written"):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True))
        stack.enter_context(_locked((stage := Stage(Path(folder))).folder))
        stage.metrics.mkdir()  # after the lock, since other servers look for it
        stage.announce(State())
        yield stage


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
