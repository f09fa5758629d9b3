"""All that a run writes to its folder. Every worker calls it, and the first one does the writing."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Self

from funnelrank.checkpoint import dcp
from funnelrank.embeddings.shards import Shard
from funnelrank.errors import Error, UserError
from funnelrank.runs import documents
from funnelrank.runs.checkpoints import Progress, Saved
from funnelrank.runs.folder import Setup
from funnelrank.runs.hold import hold
from funnelrank.runs.journal import Journal
from funnelrank.workers.team import Team


class Recorder:
    def __init__(self, setup: Setup, team: Team) -> None:
        self._run, self._setup, self._team = setup.run, setup, team
        self._saved_at = time.monotonic()
        self.saved: Saved | None = None
        """The last whole checkpoint."""

    @contextmanager
    def holding(self) -> Iterator[Self]:
        with ExitStack() as held:
            self.saved = self._team.lead(partial(self._take_folder, held))
            yield self

    def _take_folder(self, held: ExitStack) -> Saved | None:
        self._confirm = held.enter_context(hold(self._run.root))
        # Looked at again, now that it is held: a restart, or another job, may have written since the launch.
        saved = self._run.resumable(self._setup.job, self._setup.train, self._setup.valid)
        if saved and (self._run.encoding(), self._run.order()) != (self._setup.encoding, self._setup.order):
            raise UserError(f"run.dir: {self._run.root} was written by another job just now. Run the command again.")
        self._journal = Journal(self._run.metrics, saved.progress.step if saved else 0, self._confirm)
        return saved

    def begin(self, has_work: bool) -> None:
        def begin() -> None:
            self._run.store(self._setup)
            self._run.checkpoints.prune(
                self.saved.progress if self.saved else Progress(), self._setup.job.checkpoint.keep
            )
            self._journal.flush()
            if has_work:
                self._run.summary.delete()

        self._write(begin)
        self._saved_at = time.monotonic()

    def record(self, step: int, **entries: Any) -> None:
        self._team.lead(lambda: self._journal.record(step, **entries))

    def is_due(self) -> bool:
        """Whether it is time for a checkpoint, by this worker's clock."""
        return time.monotonic() - self._saved_at > 60 * self._setup.job.checkpoint.every_minutes

    def save(self, progress: Progress, shards: list[Shard], facts: dict[str, Any]) -> None:
        """The tensors of a step that is already saved have not changed, so only its marker is written again."""
        checkpoints, folder = self._run.checkpoints, self._run.checkpoints.folder(progress.step)
        self._team.lead(lambda: self._journal.flush())
        if not (self.saved and self.saved.progress.step == progress.step):
            try:
                dcp.save(shards, folder, self._team)
            except Error as error:
                with suppress(Error):
                    self._write(lambda: checkpoints.remove(progress.step))
                kept = f"goes on from step {self.saved.progress.step}" if self.saved else "starts from the beginning"
                raise Error(f"The checkpoint failed: {error}. Once that is mended, the same command {kept}.") from error
        self._write(lambda: checkpoints.mark_whole(progress, facts))
        self.saved, self._saved_at = Saved(folder, Progress(**vars(progress))), time.monotonic()
        self._write(lambda: checkpoints.prune(progress, self._setup.job.checkpoint.keep))

    def finish(self, summary: dict[str, Any]) -> None:
        self._write(lambda: documents.write(self._run.summary, summary))

    def _write(self, write: Callable[[], None]) -> None:
        def confirmed() -> None:
            self._confirm()
            write()

        self._team.lead(confirmed)
