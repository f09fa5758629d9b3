"""Makes one period's model: trains, fuses and exports it. Each step can be interrupted and repeated."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from funnelrank.errors import Diverged, UserError
from funnelrank.job.schema import Job
from funnelrank.launch import on_driver
from funnelrank.launch.training import launch_training
from funnelrank.releases.folder import CycleFolder
from funnelrank.releases.jobs import CycleJob
from funnelrank.runs.documents import Damaged
from funnelrank.runs.folder import RunFolder
from funnelrank.runs.plugins import allow_plugins
from funnelrank.scorer.bundle import MANIFEST
from funnelrank.scorer.fusion_file import carry_fusion
from funnelrank.storage import locate
from funnelrank.workflows.export import export
from funnelrank.workflows.fuse import fuse
from funnelrank.workflows.report import report
from funnelrank.workflows.train import plan_training

log = logging.getLogger(__name__)


class Unlearnable(UserError):
    """The job and the rows do not go together: a check refused them, or training diverged."""


@dataclass(frozen=True)
class CandidateMaker:
    folder: CycleFolder
    job: CycleJob
    stop_if_signalled: Callable[[], None]

    def make(self, period: str, job: Job, gate_sources: list[Any], is_proven: bool) -> None:
        """Leaves the period's run, report and bundle in the folder. `is_proven` says that the job has worked before."""
        bundle = self.folder.bundle(period)
        if (bundle / MANIFEST).is_file():
            return
        run = self.folder.run(period)
        _train(job)
        self.stop_if_signalled()
        self._fuse(run, gate_sources, is_proven)
        self.stop_if_signalled()
        report(job.run.dir, out=str(self.folder.report(period)))
        export(job.run.dir, self.job.placement, out=str(bundle), tables=self.job.settings.tables)
        self.stop_if_signalled()

    def _fuse(self, run: RunFolder, gate_sources: list[Any], is_proven: bool) -> None:
        """Fits the score on held-out rows. A run without those has a fixed score, which is only measured."""
        job = run.job()
        try:
            fuse(str(run.root), None if job.data.held_out_share else gate_sources, self.job.placement)
        except UserError as error:
            if not (is_proven and job.run.warm_start and job.data.held_out_share):
                raise
            log.warning("The score cannot be fitted on this period's rows, so the earlier one is kept. %s", error)
            carry_fusion(RunFolder(locate(job.run.warm_start)), run)


def _train(job: Job) -> None:
    """Does the work of `train`, and tells what the rows may have caused from a fault of the folders or the cluster."""
    allow_plugins(job)
    with on_driver(job.launch):
        try:
            plan = plan_training(job)
        except UserError as error:
            if isinstance(error, Damaged) or str(error).startswith("run."):
                raise
            raise Unlearnable(str(error)) from error
    try:
        launch_training(plan)
    except Diverged as error:
        raise Unlearnable(str(error)) from error
