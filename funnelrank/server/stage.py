"""The folder in TMPDIR that a supervisor shares with its workers.

It holds the verified copy of the bundle that all the workers map. So a restarted worker needs nothing from the bundle's
original folder, which may be damaged by then.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from funnelrank.storage import locate
from funnelrank.storage.scratch import scratch_folder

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
    with scratch_folder(_PREFIX, "metrics") as folder:
        stage = Stage(folder)
        stage.announce(State())
        yield stage
