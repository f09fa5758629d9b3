"""All that a run writes to its folder. Every worker calls it, and the first one does the writing."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from funnelrank.checkpoint.loading import load
from funnelrank.checkpoint.saving import save
from funnelrank.embeddings.shards import Shard
from funnelrank.errors import Error, UserError
from funnelrank.runs.checkpoints import Progress, Saved
from funnelrank.runs.documents import Damaged
from funnelrank.runs.folder import SUMMARY, RunFolder, Setup
from funnelrank.runs.journal import Journal
from funnelrank.runs.lock import locked
from funnelrank.workers.team import Team

log = logging.getLogger(__name__)


@contextmanager
def recording(setup: Setup, team: Team) -> Iterator["Recorder"]:
    """Locks the run folder. Whatever is written to it goes through the recorder's `setup`, which guards the lock."""
    refusal = f"run.dir: another job is training in {setup.run.root}. Wait for it, stop it, or use another folder."
    with ExitStack() as stack:
        root = team.lead(lambda: stack.enter_context(locked(setup.run.root, refusal)))
        yield Recorder(replace(setup, run=RunFolder(root)), team)


class Recorder:
    def __init__(self, setup: Setup, team: Team) -> None:
        self.setup, self._run, self._team = setup, setup.run, team
        self._saved_at = time.monotonic()
        self.saved = team.lead(self._resumable)
        """The last complete checkpoint."""

    def _resumable(self) -> Saved | None:
        # Checked again under the lock: a restart, or another job, may have written to the folder since the launch.
        saved = self._run.resumable(self.setup.job, self.setup.train, self.setup.valid)
        if saved and (self._run.encoding(), self._run.order()) != (self.setup.encoding, self.setup.order):
            raise UserError(f"run.dir: {self._run.root} was written by another job just now. Run the command again.")
        return saved

    def restore(self, shards_at: Callable[[int], list[Shard]]) -> None:
        """Loads a step's shards from `saved`. If that checkpoint is damaged, it falls back to the previous one."""
        while self.saved:
            try:
                load(shards_at(self.saved.progress.step), self.saved.folder, self._team)
                return
            except Damaged as error:
                if self._team.is_leader:
                    log.warning("%s Skipping this checkpoint.", error)
                self.saved = self._team.lead(partial(self._run.checkpoints.latest, self.saved.progress.step))

    def begin(self, has_work: bool) -> None:
        progress = self.saved.progress if self.saved else Progress()

        def begin() -> None:
            self._journal = Journal(self._run.metrics, progress.step)
            self._run.store(self.setup)
            if has_work:
                self._run.summary.delete()
            self._run.checkpoints.prune(progress, self.setup.job.checkpoint.keep)
            self._journal.flush()

        self._team.lead(begin)
        self._saved_at = time.monotonic()

    def record(self, step: int, **entries: Any) -> None:
        self._team.lead(lambda: self._journal.record(step, **entries))

    def is_due(self) -> bool:
        """Whether it is time for a checkpoint, by this worker's clock."""
        return time.monotonic() - self._saved_at > 60 * self.setup.job.checkpoint.every_minutes

    def save(self, progress: Progress, shards: list[Shard], facts: dict[str, Any]) -> None:
        checkpoints = self._run.checkpoints
        self._team.lead(lambda: self._journal.flush())
        if self.saved and self.saved.progress.step == progress.step:
            self._team.lead(partial(checkpoints.mark_again, progress))
        else:
            self._save_anew(progress, shards, facts)
        self.saved, self._saved_at = Saved(checkpoints.folder(progress.step), replace(progress)), time.monotonic()
        self._team.lead(partial(checkpoints.prune, progress, self.setup.job.checkpoint.keep))

    def _save_anew(self, progress: Progress, shards: list[Shard], facts: dict[str, Any]) -> None:
        checkpoints = self._run.checkpoints
        try:
            contents = save(shards, checkpoints.folder(progress.step), self._team)
            self._team.lead(partial(checkpoints.mark_whole, progress, facts | contents))
        except Error as error:
            with suppress(Error):
                self._team.lead(partial(checkpoints.remove, progress.step))
            if isinstance(error, UserError) and not isinstance(error, Damaged):  # the lock was lost
                raise
            kept = f"resumes from step {self.saved.progress.step}" if self.saved else "starts from the beginning"
            cause = str(error).rstrip(".")
            raise Error(f"The checkpoint failed: {cause}. Once that is fixed, the same command {kept}.") from error

    def finish(self, summary: dict[str, Any]) -> None:
        self._team.lead(partial(SUMMARY.write, self._run.summary, summary))
