"""`fuse`."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from funnelrank.errors import UserError
from funnelrank.features.encoding import measuring_encoder
from funnelrank.features.forest import import_xgboost
from funnelrank.job.load import load_job
from funnelrank.job.schema import Job
from funnelrank.job.score import Score
from funnelrank.job.section import Mistake
from funnelrank.launch import Work, launch
from funnelrank.runs.folder import RunFolder, Scoring
from funnelrank.serving.fitting import fit_fusion
from funnelrank.serving.fusion_file import write_fusion
from funnelrank.storage import locate
from funnelrank.workflows.held_out import DataLike, PathLike, job_for_scoring, scan_data, weight_if_present

if TYPE_CHECKING:
    from funnelrank.workers.team import Team

log = logging.getLogger(__name__)
_MOST_ROWS = 500_000


def fuse(run: PathLike, data: DataLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Fits the job's `score` to held-out rows, and stores it with the run. `predict` and `export` then give it.

    Overrides may set `score.KEY=VALUE`. Returns the `weights` chosen, the search's `curve`, and in
    `measured` the AUCs of the score and of each prediction, on rows that were not fitted on.
    """
    folder = RunFolder(locate(run))
    job, score = _job_and_score(folder, list(overrides))

    def prepare() -> Work[dict[str, Any]]:
        folder.checkpoints.best()  # a run with none is refused before any worker starts
        manifest = scan_data(data)
        if score.kind == "model":
            import_xgboost("score.kind: model")
        if folder.was_trained_on(manifest):
            log.warning(
                "DATA shares files with data.train, so the score is fitted to flattered predictions. Use other rows."
            )
        encoder = measuring_encoder(job, folder.encoding(), manifest, serving=True)
        encoder = replace(
            encoder, weight=weight_if_present(job.data.weight, manifest), group=None, side=score.side or ()
        )
        encoder.check(manifest)
        return partial(_work, Scoring(job, folder, encoder, manifest), score)

    return launch(job.launch, prepare)


def _job_and_score(run: RunFolder, overrides: list[str]) -> tuple[Job, Score]:
    of_score = [each for each in overrides if each.startswith(("score.", "score="))]
    job = job_for_scoring(run, [each for each in overrides if each not in of_score])
    job = load_job(job.resolved(), of_score)
    try:
        return job, (job.score or Score()).fitted_to(job.graph)
    except Mistake as mistake:
        raise UserError(f"{run.root}: {mistake.key} {mistake}") from None


def _work(scoring: Scoring, score: Score, team: "Team") -> dict[str, Any]:
    from funnelrank.inference import trained

    rows, checkpoint = trained.predicted_rows(scoring, _MOST_ROWS, team)

    def fit() -> dict[str, Any]:
        fusion, result = fit_fusion(score, scoring.job.graph, rows, scoring.job.run.seed)
        write_fusion(scoring.run, checkpoint, fusion, result)
        return result

    return team.lead(fit)
