"""`evaluate`."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from funnelrank.evaluation.metrics import one_class_warnings
from funnelrank.evaluation.slices import Slices
from funnelrank.launch import Work, is_follower, launch
from funnelrank.runs.folder import RunFolder, Scoring
from funnelrank.storage import locate
from funnelrank.workflows.held_out import DataLike, PathLike, checked_encoder, job_for_scoring, scan_data

if TYPE_CHECKING:
    from funnelrank.workers.team import Team

log = logging.getLogger(__name__)


def evaluate(
    run: PathLike, data: DataLike, overrides: Iterable[str] = (), *, served: bool = False, by: str | None = None
) -> dict[str, Any]:
    """The metrics of the run's best checkpoint: `{"rows": N, "loss": L, "tasks": {task: {metric: value}}}`.

    Bias features have their logged values or, with `served`, those that `predict` holds them at.
    `by` names a column, and adds `"slices"`: the same metrics for each of its values.
    """
    folder = RunFolder(locate(run))
    job = job_for_scoring(folder, overrides)

    def prepare() -> Work[dict[str, Any]]:
        folder.checkpoints.best()  # a run with none is refused before any worker starts
        manifest = scan_data(data)
        encoder = checked_encoder(job, folder.encoding(), manifest, "DATA", served)
        slices = None if by is None else Slices.find(manifest, by)
        encoder = replace(encoder, keep=[slices.field] if slices else ())
        return partial(_work, Scoring(job, folder, encoder, manifest), slices)

    result = launch(job.launch, prepare)
    for warning in [] if is_follower() else one_class_warnings(result):
        log.warning("%s", warning)
    return result


def _work(scoring: Scoring, slices: Slices | None, team: "Team") -> dict[str, Any]:
    from funnelrank.inference import trained

    return trained.evaluate(scoring, slices, team)
