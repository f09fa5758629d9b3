"""`baseline`."""

import logging
from collections.abc import Iterable
from typing import Any

from funnelrank.baselines.model import Baseline, fit_baseline
from funnelrank.baselines.rows import hold_out, sampled_rows, training_rows
from funnelrank.errors import UserError
from funnelrank.evaluation.metrics import one_class_warnings
from funnelrank.features.encoding import Encoder
from funnelrank.features.fit import fit_encoding
from funnelrank.features.forest import import_xgboost
from funnelrank.job.load import JobLike, load_job
from funnelrank.job.schema import Job
from funnelrank.parquet.manifest import Manifest, scan
from funnelrank.seeds import derive_seed
from funnelrank.workflows.held_out import DataLike, checked_encoder, scan_data

log = logging.getLogger(__name__)


def baseline(job: JobLike, overrides: Iterable[str] = (), *, data: DataLike | None = None) -> dict[str, Any]:
    """Fits XGBoost to a job, and measures it on `data`, or else on `data.valid`. It writes nothing.

    Returns `{"rows": N, "tasks": {task: {metric: value}}}`, as `evaluate` does. Where a binary task
    has a `given`, `"funnel"` holds the result of a single model for the last step.
    """
    loaded = load_job(job, overrides)
    if data is not None:
        key, measured = "--data", scan_data(data)
    elif loaded.data.valid:
        key, measured = "data.valid", scan(loaded.data.valid, "data.valid")
    else:
        raise UserError("The baseline has no rows to be measured on. Give --data DATA, or set data.valid in the job.")
    model, encoder = baseline_for(loaded, measured, key)
    result = model.measure(encoder, measured)
    for warning in one_class_warnings(result):
        log.warning("%s", warning)
    return result


def baseline_for(job: Job, measured: Manifest, key: str, serving: bool = False) -> tuple[Baseline, Encoder]:
    """The fitted baseline, none of whose choices were made on `measured`; and an encoder for those rows.

    The funnel's single model gives no prediction column, so `serving` leaves it out.
    """
    loaded = _without_leaves(job)
    valid = scan(loaded.data.valid, "data.valid") if loaded.data.valid else None
    import_xgboost("baseline")
    train = scan(loaded.data.train, "data.train")
    if measured.files_also_in(train):
        log.warning("%s shares files with data.train, so the metrics flatter the baseline. Use other rows.", key)
    encoding = fit_encoding(loaded, train)
    measuring = checked_encoder(loaded, encoding, measured, key, serving)
    encoder = Encoder(encoding, loaded.graph, loaded.data.weight)
    if valid and not measured.files_also_in(valid):
        log.info("Choosing on data.valid, and measuring on %s.", key)
        choosing = sampled_rows(checked_encoder(loaded, encoding, valid, "data.valid"), valid)
        training = training_rows(encoder, train)
    else:
        log.info("Choosing on a tenth of the training rows, and measuring on %s.", key)
        seed = derive_seed(loaded.run.seed, "baseline", "held out")
        training, choosing = hold_out(training_rows(encoder, train), seed)
    return fit_baseline(loaded, encoder, training, choosing, with_funnel=not serving), measuring


def _without_leaves(job: Job) -> Job:
    kept = {name: feature for name, feature in job.features.items() if feature.type != "leaves"}
    for name in sorted(job.features.keys() - kept.keys()):
        log.info("features.%s is left out: the baseline reads what those trees would read.", name)
    return job.model_copy(update={"features": kept})
