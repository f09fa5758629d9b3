"""Completes a job: the settings that it leaves out come from its stored run, or else from its number of rows."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace

from funnelrank.errors import Error, UserError
from funnelrank.job.schema import Job
from funnelrank.parquet.manifest import Manifest
from funnelrank.parquet.scanning import scan_valid
from funnelrank.parquet.tables.snapshot import Snapshot
from funnelrank.planning.resuming import changed_keys, in_stored_order, inherited
from funnelrank.runs.folder import RunFolder
from funnelrank.runs.lineage import read_lineage
from funnelrank.storage import locate

log = logging.getLogger(__name__)
_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT_ROWS = 1_000_000


def resolve_job(
    job: Job, train: Manifest, watch: Collection[str] = (), pinned: Iterable[Snapshot] = ()
) -> tuple[Job, Manifest, Manifest | None]:
    """Returns the job as it would train, with the rows that it would train and validate on.

    `watch` and `pinned` are as for `scan`.
    """
    job = job.model_copy(update={"train": job.train.with_default_batch_size(train.rows)})
    stored = stored_run(job)
    if not stored:
        trained_before: list[str] = []
        if job.holds_out_by_default or job.data.held_out_share:
            share, trained_before = holdout_after_warm_start(job, train)
            job = _with_holdout(job, share, train, trained_before)
        return job, *scan_valid(job.data, train, watch, trained_before, pinned)

    run, stored_job = stored
    job = _with_stored_settings(job, stored_job)
    train = replace(train, files=in_stored_order(train.files, run.files("train")))
    train, valid = scan_valid(job.data, train, watch, run.trained_before(), pinned)
    share = job.data.held_out_share
    if share and run.held_out_of(train, share):  # otherwise the resume will be refused
        return job, *train.sides(run.holdout(train, share))
    if valid:
        valid = replace(valid, files=in_stored_order(valid.files, run.files("valid")))
    return job, train, valid


def stored_run(job: Job) -> tuple[RunFolder, Job] | None:
    """Returns the job's run folder and the job that is stored there, if that has a checkpoint."""
    try:
        run = RunFolder(locate(job.run.dir))
        return (run, run.job()) if run.has_checkpoint() else None
    except Error as error:  # `check` and `plan` can do without the folder, and `train` will fail on it
        log.warning("run.dir cannot be read, so the job is treated as a new run. %s", error)
        return None


def holdout_after_warm_start(job: Job, train: Manifest) -> tuple[float | None, list[str]]:
    """Returns the share to hold out, if one is known, and the fingerprints of the files that cannot give such rows."""
    share = job.data.held_out_share
    source = RunFolder(locate(job.run.warm_start)) if job.run.warm_start else None
    if not source or not source.has_checkpoint():
        return share, []  # `load_source` reports a source that cannot be used
    source_share = source.job().data.held_out_share
    if source_share and share in (None, source_share) and source.trained_on_exactly(train):
        return source_share, source.trained_before()  # the same rows are held out again, and no run has learnt them
    return share, read_lineage(source).learnt_from(train, job.tasks)


def _with_holdout(job: Job, share: float | None, train: Manifest, trained_before: list[str]) -> Job:
    """Returns the job with the share that it holds out of the files that are not among `trained_before`."""
    old_rows = sum(sum(file.groups) for file in train.files_among(trained_before))
    new_rows = train.rows - old_rows
    if share and not new_rows:
        raise UserError(
            "data.valid: the model of run.warm_start was trained on every file of data.train, so a held-out share "
            "would give metrics that are too good. Add new files to data.train, or set data.valid to other files."
        )
    if not share and new_rows * _HELD_OUT_SHARE < 1:
        if not old_rows:
            return job
        log.info("Warm start: data.train has too few new rows to validate on, so the run trains for one epoch.")
        return job.model_copy(update={"train": job.train.model_copy(update={"epochs": 1})})
    if not share:
        largest_share = float(f"{_MOST_HELD_OUT_ROWS / new_rows:.1g}")
        share = min(_HELD_OUT_SHARE, largest_share)
    if job.holds_out_by_default:
        log.info(
            "Holding out %g%% of data.train to pick the best epoch. To validate on other rows, set data.valid. To "
            "train on every row, set train.epochs.",
            100 * share,
        )
    if old_rows:
        log.info("Warm start: holding out only from the %s rows that are new to the model.", f"{new_rows:,}")
    return _with_valid_share(job, share)


def _with_valid_share(job: Job, share: float | None) -> Job:
    return job.model_copy(update={"data": job.data.model_copy(update={"valid": share})})


def _with_stored_settings(job: Job, stored: Job) -> Job:
    """Returns the job with the stored run's values for the keys that it leaves out, whose defaults may have changed."""
    sections = {name: inherited([name], getattr(stored, name), getattr(job, name)) for name in ("train", "embeddings")}
    if "counts" not in job.model.model_fields_set:
        sections["model"] = job.model.model_copy(update={"counts": stored.model.counts})
    if "epochs" not in job.train.model_fields_set:  # it may change, but only when asked to
        sections["train"] = sections["train"].model_copy(update={"epochs": stored.train.epochs})
    resumed = job.model_copy(update=sections)
    kept = [f"{key}={value}" for key, _, value in changed_keys([], job.resolved(), resumed.resolved())]
    if kept:
        log.info("The job does not set these keys, so the run resumes with its stored values: %s.", ", ".join(kept))
    tasks = {
        name: task.model_copy(update={"nulls": task.nulls or stored.tasks.get(name, task).nulls})
        for name, task in job.tasks.items()
    }
    resumed = resumed.model_copy(update={"tasks": tasks})
    return resumed if job.data.valid else _with_valid_share(resumed, stored.data.held_out_share)
