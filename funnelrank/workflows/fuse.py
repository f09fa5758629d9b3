"""`fuse`: fits one ranking score to a run's predictions."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from funnelrank.errors import UserError
from funnelrank.features.forest import import_xgboost
from funnelrank.job.load import load_job
from funnelrank.job.overrides import Overrides, as_strings
from funnelrank.job.schema import Job
from funnelrank.job.score import Score
from funnelrank.job.section import Mistake
from funnelrank.launch import follow, is_follower, launch, on_driver
from funnelrank.runs.folder import RunFolder, ScoringPlan
from funnelrank.runs.lineage import read_lineage
from funnelrank.scorer.fitting import fit_fusion
from funnelrank.scorer.fusion_file import write_fusion
from funnelrank.storage import locate
from funnelrank.storage.outputs import require_lasting
from funnelrank.workflows.arguments import DataLike, PathLike, accepts_frames
from funnelrank.workflows.data import require_held_out, scan_data
from funnelrank.workflows.logged_columns import checked_encoder
from funnelrank.workflows.scoring_job import job_for_scoring

if TYPE_CHECKING:
    from funnelrank.distributed.workers import Workers

# The score is fitted in memory, to a sample of about this many rows at most.
_MOST_ROWS = 500_000


@accepts_frames
def fuse(run: PathLike, data: DataLike | None = None, overrides: Overrides = ()) -> dict[str, Any]:
    """Makes the job's `score`, measures it on held-out rows, and stores it in the run.

    `data` defaults to the run's `data.valid`, or to the share of `data.train` that the run held out. `overrides` may
    also set keys of `score`. After this, `predict` and newly exported bundles return a `score` column.

    Returns a dict with these keys:

    - `score`: the `score` section, with its defaults filled in.
    - `fitted_rows`, `measured_rows`: how many rows the score was fitted on, and how many others it was measured on.
    - `kind`, `weights`: the stored formula's kind, and each prediction's weight or power, or `None` for `kind: model`.
    - `curve`: each point of the search, as `{"weights", "metrics", "mean"}`.
    - `search`: `None` with no search, or else its best point's `gain` over the default score, the `margin` of noise,
      and whether it `won`. The first two are `None` with too few events. Unless it won, the default score is stored.
    - `measured`: the metrics of the score and of each prediction, on the measured rows.
    - `calibration`: with `score.calibrate`, each task's calibration `before` and `after`.
    """
    folder = RunFolder(locate(run))
    require_lasting(folder.root, "RUN")
    job, score = _job_and_score(folder, as_strings(overrides))
    if is_follower():
        return follow(job.launch)
    with on_driver(job.launch):
        folder.checkpoints.best()  # rejects a run with no checkpoint before any worker starts
        manifest = folder.validation_rows() if data is None else scan_data(data)
        if not manifest:
            raise UserError(
                f"{folder.root}: has no data.valid to fit the score to. Pass DATA that the run did not train on."
            )
        if score.kind == "model":
            import_xgboost("score.kind: model")
        if not manifest.side:
            require_held_out(manifest, read_lineage(folder).learnt_from(manifest), f"{folder.root} was trained on")
        encoder = checked_encoder(job, folder.encoding(), manifest, "DATA", serving=True)
        encoder = replace(encoder, side=score.side or ())
        encoder.check(manifest)
    return launch(job.launch, partial(_fuse_on_workers, ScoringPlan(job, folder, encoder, manifest), score))


def _job_and_score(run: RunFolder, overrides: list[str]) -> tuple[Job, Score]:
    """Returns the run's job with the overrides, and its `score` section with the defaults filled in."""
    score_overrides = [override for override in overrides if override.startswith(("score.", "score="))]
    other_overrides = [override for override in overrides if override not in score_overrides]
    job = job_for_scoring(run, other_overrides)
    job = load_job(job.resolved(), score_overrides)
    try:
        return job, (job.score or Score()).with_defaults(job.graph)
    except Mistake as mistake:
        raise UserError(f"{run.root}: {mistake.key} {mistake}") from None


def _fuse_on_workers(scoring: ScoringPlan, score: Score, workers: "Workers") -> dict[str, Any]:
    from funnelrank.network import measuring

    rows, checkpoint = measuring.predicted_rows(scoring, _MOST_ROWS, workers)

    def fit() -> dict[str, Any]:
        # The run's lineage says which tasks its own files are spent for.
        spent = [file for file in scoring.data.files if not (scoring.data.side and file.skip_tasks)]
        files = [fingerprint for file in spent for fingerprint in file.lasting_fingerprints]
        fusion, result = fit_fusion(score, scoring.job.graph, rows, scoring.job.run.seed, files)
        write_fusion(scoring.run, checkpoint, fusion, result)
        return result

    return workers.on_rank0(fit)
