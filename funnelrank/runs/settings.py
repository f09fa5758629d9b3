"""A job's settings and data, with what it leaves out taken from its run, or else from the rows."""

import logging
from collections.abc import Collection
from dataclasses import replace

from funnelrank.errors import Error
from funnelrank.job.schema import Job
from funnelrank.parquet.manifest import Manifest, scan_valid
from funnelrank.runs.differences import changed_keys, in_stored_order, inherited
from funnelrank.runs.folder import RunFolder
from funnelrank.storage import locate

log = logging.getLogger(__name__)
_HELD_OUT_SHARE, _MOST_HELD_OUT_ROWS = 0.05, 1_000_000


def settled(job: Job, train: Manifest, watch: Collection[str] = ()) -> tuple[Job, Manifest, Manifest | None]:
    """The job as it would train, with the rows that it would train and validate on. `watch` is as for `scan`."""
    job = job.model_copy(update={"train": job.train.sized_for(train.rows)})
    try:
        run = RunFolder(locate(job.run.dir))
        stored = run.job() if run.has_checkpoint() else None
    except Error as error:  # `check` and `plan` can do without the folder, and `train` will fail on it
        log.warning("run.dir cannot be read, so the job is treated as a new run. %s", error)
        stored = None
    if stored:
        job, train = _resumed(job, stored), replace(train, files=in_stored_order(train.files, run.files("train")))
    elif job.holds_out_by_default and train.rows * _HELD_OUT_SHARE >= 1:
        job = _holding_out(job, share := min(_HELD_OUT_SHARE, float(f"{_MOST_HELD_OUT_ROWS / train.rows:.1g}")))
        log.info(
            "Holding out %g%% of data.train to pick the best epoch. To validate on other rows, set data.valid. To "
            "train on every row, set train.epochs.",
            100 * share,
        )
    train, valid = scan_valid(job.data, train, watch)
    if stored and valid:
        valid = replace(valid, files=in_stored_order(valid.files, run.files("valid")))
    return job, train, valid


def _holding_out(job: Job, share: float | None) -> Job:
    return job.model_copy(update={"data": job.data.model_copy(update={"valid": share})})


def _resumed(job: Job, stored: Job) -> Job:
    sections = {name: inherited([name], getattr(stored, name), getattr(job, name)) for name in ("train", "embeddings")}
    if "counts" not in job.model.model_fields_set:
        sections["model"] = job.model.model_copy(update={"counts": stored.model.counts})
    if "epochs" not in job.train.model_fields_set:  # it may change, but only when asked to
        sections["train"] = sections["train"].model_copy(update={"epochs": stored.train.epochs})
    resumed = job.model_copy(update=sections)
    if kept := [f"{key}={value}" for key, _, value in changed_keys([], job.resolved(), resumed.resolved())]:
        log.info("The job does not set these keys, so the run resumes with its stored values: %s.", ", ".join(kept))
    return resumed if job.data.valid else _holding_out(resumed, stored.data.held_out_share)
