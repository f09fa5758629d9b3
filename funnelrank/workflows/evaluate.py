"""`evaluate`: measures a run or a bundle on labelled data."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from funnelrank.errors import listing
from funnelrank.evaluation.metrics import Metrics, Splitter, one_class_warnings
from funnelrank.evaluation.seen import Seen
from funnelrank.evaluation.slices import Slices
from funnelrank.features.encoder import Encoder
from funnelrank.job.overrides import Overrides
from funnelrank.launch import follow, is_follower, launch, on_driver
from funnelrank.parquet.manifest import Manifest
from funnelrank.runs.folder import RunFolder, ScoringPlan
from funnelrank.runs.lineage import Lineage, read_lineage
from funnelrank.scorer.bundle import is_bundle
from funnelrank.scorer.fusion import Fusion, side_columns
from funnelrank.scorer.fusion_file import StaleFusion, read_fusion
from funnelrank.storage import Location, locate
from funnelrank.workflows.arguments import DataLike, PathLike, accepts_frames, checked_cutoffs
from funnelrank.workflows.data import scan_data
from funnelrank.workflows.logged_columns import checked_encoder, with_logged_columns
from funnelrank.workflows.scoring_job import job_for_scoring, require_no_overrides

if TYPE_CHECKING:
    from funnelrank.distributed.workers import Workers

log = logging.getLogger(__name__)


@accepts_frames
def evaluate(
    run: PathLike,
    data: DataLike,
    overrides: Overrides = (),
    *,
    served: bool = False,
    by: str | None = None,
    at: Iterable[int] = (),
) -> dict[str, Any]:
    """Measures a run's best checkpoint, or a bundle, on labelled data.

    `run` can be a run or a bundle. A run's bias features have their logged values, unless `served` is true. `by` names
    a column to slice the results by. `at` lists values of K for `ndcg@K`, `recall@K` and `hit@K`, in addition to 10.

    Returns a dict with these keys. A metric that is undefined is `None`.

    - `rows`: the number of rows.
    - `tasks`: `{TASK: {METRIC: VALUE}}`.
    - `loss`, only for a run: the sum of the tasks' losses, each multiplied by its `weight`.
    - `score`, only after `fuse`: `{TASK: {METRIC: VALUE}}` for how well the score ranks rows by each task's label.
    - `seen`, if the model has a record of its users and items: `{COLUMN: {"seen", "unseen", "sampled"}}`. The first two
      repeat the results for the values that training did and did not see. `sampled` is the share of values on record.
    - `by`, `slices`, only with `by`: the results for each `value` of that column, which is text or `None`.
    """
    place = locate(run)
    cutoffs = checked_cutoffs(at)
    if is_bundle(place):
        require_no_overrides(overrides)
        result = measure_bundle(place, scan_data(data), by, cutoffs).result()
    else:
        result = _evaluate_run(RunFolder(place), data, overrides, served, by, cutoffs)
    if not is_follower():
        for warning in one_class_warnings(result):
            log.warning("%s", warning)
    return result


def _evaluate_run(
    run: RunFolder, data: DataLike, overrides: Overrides, served: bool, by: str | None, cutoffs: list[int]
) -> dict[str, Any]:
    job = job_for_scoring(run, overrides)
    if is_follower():
        return follow(job.launch)
    with on_driver(job.launch):
        run.checkpoints.best()  # rejects a run with no checkpoint before any worker starts
        manifest = scan_data(data)
        fusion = _measurable_fusion(run, manifest)
        encoder = checked_encoder(job, run.encoding(), manifest, "DATA", serving=served)
        encoder = replace(encoder, side=side_columns(fusion))
        lineage = read_lineage(run)
        _warn_if_trained_on(manifest, lineage)
        encoder, splits = _with_splits(encoder, lineage, manifest, by)
        new_metrics = partial(Metrics, job.graph, splits, cutoffs=cutoffs, scored=bool(fusion))
    scoring = ScoringPlan(job, run, encoder, manifest)
    return launch(job.launch, partial(_evaluate_on_workers, scoring, fusion, new_metrics))


def _measurable_fusion(run: RunFolder, data: Manifest) -> Fusion | None:
    """Returns the run's score. If it is stale or lacks a side column, returns None: the tasks can still be measured."""
    try:
        fusion = read_fusion(run, run.checkpoints.best())
    except StaleFusion as error:
        log.warning("The score is not measured. %s", error)
        return None
    absent = [column for column in side_columns(fusion) if not data.has(column)]
    for column in absent:
        log.warning('DATA has no column "%s" (score.side), so the score is not measured.', column)
    return None if absent else fusion


def _evaluate_on_workers(
    scoring: ScoringPlan, fusion: Fusion | None, new_metrics: Callable[[], Metrics], workers: "Workers"
) -> dict[str, Any]:
    from funnelrank.network import measuring

    return measuring.evaluate(scoring, fusion, new_metrics, workers)


def measure_bundle(bundle: Location, data: Manifest, by: str | None, cutoffs: list[int]) -> Metrics:
    from funnelrank.scorer.model import load_model, split_batches  # a run need not wait for ONNX Runtime

    model = load_model(bundle)
    described = model.description
    encoder = with_logged_columns(replace(model.encoder, graph=model.graph), described, data, "DATA")
    _warn_if_trained_on(data, described.lineage)
    encoder, splits = _with_splits(encoder, described.lineage, data, by)
    metrics = Metrics(model.graph, splits, cutoffs=cutoffs, scored=bool(described.fusion), auxiliary=False)
    for batch in split_batches(encoder.reader(data).read(data.pieces())):
        metrics.add_columns(batch, dict(zip(model.schema.names, model.outputs(batch), strict=True)))
    return metrics


def _warn_if_trained_on(data: Manifest, lineage: Lineage) -> None:
    trained = [str(file.location) for file in data.files_among(lineage.learnt_from(data))]
    if trained:
        log.warning(
            "DATA: the model was trained on %s, or on a copy, perhaps with other labels, so these results are too "
            "optimistic. Use other rows, such as a later day's.",
            listing(trained, most=2),
        )


def _with_splits(encoder: Encoder, lineage: Lineage, data: Manifest, by: str | None) -> tuple[Encoder, list[Splitter]]:
    """Returns the ways to split the rows, and an encoder that also reads the columns that they need."""
    seen = Seen.of(lineage, data)
    slicings = [] if by is None else [Slices.find(data, by)]
    encoder = replace(encoder, keys=list(seen.columns), keep=[slices.field for slices in slicings])
    encoder.check(data)
    return encoder, [seen, *slicings]
