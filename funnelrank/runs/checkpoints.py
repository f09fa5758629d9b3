"""Which checkpoints a run has. One counts only when its marker, written last, matches its files."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from funnelrank.errors import Error, UserError
from funnelrank.runs.documents import Damaged, Document, Format
from funnelrank.storage import Location

log = logging.getLogger(__name__)
CHECKPOINT = Format(2, checksum_since=2)
_MARKER = "checkpoint.json"
T = TypeVar("T")


@dataclass
class Progress:
    """Where a run stands. The step is the stream's cursor too."""

    step: int = 0
    rows: int = 0
    phase_seconds: dict[str, float] = field(default_factory=dict)
    validated_step: int = 0
    best_step: int | None = None
    best_score: float | None = None
    validations_since_best: int = 0
    pause_seconds: dict[str, float] = field(default_factory=dict)
    """The time spent between steps, on `validation` and on `checkpoints`."""

    @property
    def seconds(self) -> float:
        return sum(self.phase_seconds.values())

    def add_time(self, step: dict[str, float]) -> None:
        self.phase_seconds = {phase: self.phase_seconds.get(phase, 0.0) + each for phase, each in step.items()}

    def add_pause(self, activity: str, seconds: float) -> None:
        self.pause_seconds = self.pause_seconds | {activity: self.pause_seconds.get(activity, 0.0) + seconds}

    def summary(self) -> dict[str, Any]:
        speed = {
            "seconds": self.seconds,
            "rows_per_second": self.rows / self.seconds,
            "phase_seconds": self.phase_seconds,
        }
        return {
            "steps": self.step,
            "rows": self.rows,
            **speed,
            "best_step": self.best_step,
            "best_score": self.best_score,
        }


@dataclass(frozen=True)
class Saved:
    folder: Location
    progress: Progress

    def marker(self) -> dict[str, Any]:
        return read_marker(self.folder)

    def is_pruned(self) -> bool:
        """The marker is the first file that pruning deletes."""
        return not (self.folder / _MARKER).is_file()

    def written_at(self) -> float:
        return float((self.folder / _MARKER).info().mtime.timestamp())


def read_marker(folder: Location) -> Document:
    return CHECKPOINT.read(folder / _MARKER)


class Checkpoints:
    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def folder(self, step: int) -> Location:
        return self._folder / f"step-{step:09d}"

    def latest(self, before: float = math.inf) -> Saved | None:
        """The checkpoint to resume from: the last that is not known to be damaged."""
        return self._despite_pruning(lambda: self._latest(before))

    def best(self) -> Saved:
        """The best checkpoint by validation, or else the last. If it is damaged, no other is used in its place."""
        return self._despite_pruning(self._best)

    def _despite_pruning(self, choose: Callable[[], T]) -> T:
        """A job that is training removes checkpoints at any moment, so `choose` is retried if the set of them
        changed."""
        while True:
            before = self._marked()
            try:
                if (chosen := choose()) or self._marked() == before:
                    return chosen
            except Error:
                if self._marked() == before:
                    raise

    def _latest(self, before: float) -> Saved | None:
        marked = self._marked()
        for step in (step for step in reversed(marked) if step < before):
            try:
                saved = self._whole(step)
            except Damaged as error:
                if self._is_marked(step):
                    log.warning("%s Skipping this checkpoint.", error)
                continue
            if step != marked[-1] and saved.progress.best_step not in marked:  # pruned for the damaged one
                return replace(saved, progress=replace(saved.progress, best_step=None, best_score=None))
            return saved
        if marked:
            raise UserError(
                f"{self._folder}: every checkpoint is damaged. Restore one from a copy, or use another run.dir."
            )
        return None

    def _best(self) -> Saved:
        if not (marked := self._marked()):
            raise UserError(f"{self._folder.parent}: has no complete checkpoint yet. Run `funnelrank train` first.")
        return self._whole(read_marker(self.folder(marked[-1]))["progress"]["best_step"] or marked[-1])

    def mark_whole(self, progress: Progress, contents: Document) -> None:
        """`contents` has the size of each of the `files` that the workers wrote."""
        self._require_files(folder := self.folder(progress.step), contents)
        self._mark(folder, None, {"progress": asdict(progress), **contents})

    def mark_again(self, progress: Progress) -> None:
        """For a step that is already saved. Its tensors have not changed."""
        old = (marker := self.folder(progress.step) / _MARKER).read_bytes()
        self._mark(marker.parent, old, CHECKPOINT.decode(old, marker) | {"progress": asdict(progress)})

    def _mark(self, folder: Location, old: bytes | None, marker: Document) -> None:
        if not (folder / _MARKER).swap(old, CHECKPOINT.encode(marker).encode()):
            raise Error(f"{folder}: was written by another job")

    def prune(self, progress: Progress, keep: int) -> None:
        """Keeps the last few up to the run's step, and the best. Also removes what a failed save left behind."""
        steps = self._steps()
        whole = [step for step in steps if step <= progress.step and self._is_marked(step)]
        for step in set(steps) - {*whole[-keep:], progress.best_step}:
            self.remove(step)

    def remove(self, step: int) -> None:
        (self.folder(step) / _MARKER).delete()
        self.folder(step).delete()

    def _steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-([0-9]{9,})", entry.base_name) for entry in self._folder.entries())
        return sorted(int(match[1]) for match in matches if match)

    def _marked(self) -> list[int]:
        return [step for step in self._steps() if self._is_marked(step)]

    def _is_marked(self, step: int) -> bool:
        return (self.folder(step) / _MARKER).is_file()

    def _whole(self, step: int) -> Saved:
        folder = self.folder(step)
        if not self._is_marked(step):
            raise Damaged(f"{folder}: the checkpoint is missing. Restore it from a copy.")
        self._require_files(folder, marker := read_marker(folder))
        return Saved(folder, Progress(**marker["progress"]))

    def _require_files(self, folder: Location, marker: Document) -> None:
        sizes = {entry.base_name: entry.size for entry in folder.entries()}
        if name := next((name for name, size in marker["files"].items() if sizes.get(name) != size), None):
            raise Damaged(f"{folder / name}: is missing or cut short. Restore it from a copy.")
