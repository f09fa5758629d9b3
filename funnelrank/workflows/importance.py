"""`importance`: measures how much each feature matters to each task."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from funnelrank.errors import Error
from funnelrank.evaluation.importance import IMPORTANCE, measure_importance
from funnelrank.features.batch import Batch
from funnelrank.features.encoder import Encoder
from funnelrank.job.graph import TaskGraph
from funnelrank.job.overrides import Overrides
from funnelrank.launch import follow, is_follower, launch, on_driver
from funnelrank.parquet.roles import stored_roles
from funnelrank.runs.folder import RunFolder, ScoringPlan
from funnelrank.runs.lineage import read_lineage
from funnelrank.scorer.bundle import is_bundle
from funnelrank.scorer.fusion import prediction_columns
from funnelrank.scorer.model import load_model, split_batches
from funnelrank.storage import Location, locate
from funnelrank.storage.outputs import require_lasting
from funnelrank.workflows.arguments import DataLike, PathLike, accepts_frames
from funnelrank.workflows.data import scan_data
from funnelrank.workflows.logged_columns import checked_encoder, if_present
from funnelrank.workflows.scoring_job import job_for_scoring, require_no_overrides

if TYPE_CHECKING:
    from funnelrank.distributed.workers import Workers

log = logging.getLogger(__name__)


@accepts_frames
def importance(model: PathLike, data: DataLike, overrides: Overrides = ()) -> dict[str, Any]:
    """Measures how much worse each task's metrics get when each feature is shuffled.

    `model` is a run or a bundle. It uses a sample of about 250,000 rows of `data` at most. A run stores the result for
    `report`.

    Returns `{"step", "rows", "features"}`. `features` maps each feature, most important first, to these keys:

    - `columns`: the features that were shuffled. There are several for the counters of one key, which are one entry.
    - `table`, `table_bytes`: its embedding table, and the size of that table's weights in float32.
    - `tasks`: `{TASK: {METRIC: {"value", "loss", "interval"}}}`. `value` is the metric with nothing shuffled, `loss` is
      positive if shuffling made it worse, and `interval` is the 95% interval of `loss`.
    """
    place = locate(model)
    if is_bundle(place):
        require_no_overrides(overrides)
        return _measure_bundle(place, data)
    run = RunFolder(place)
    require_lasting(run.root, "RUN")  # the result is stored in the run
    job = job_for_scoring(run, overrides)
    if is_follower():
        return follow(job.launch)
    with on_driver(job.launch):
        run.checkpoints.best()  # rejects a run with no checkpoint before any worker starts
        manifest = scan_data(data)
        if manifest.files_among(read_lineage(run).learnt_from(manifest)):
            log.warning("DATA shares files with data.train, so memorised features look too important. Use other rows.")
        encoder = checked_encoder(job, run.encoding(), manifest, "DATA", serving=True)
    return launch(job.launch, partial(_measure_on_workers, ScoringPlan(job, run, encoder, manifest)))


def _measure_bundle(bundle: Location, data: DataLike) -> dict[str, Any]:
    model = load_model(bundle)
    manifest = scan_data(data)
    described = model.description
    group = if_present("group", described.group, manifest, "DATA")
    weight = if_present("weight", described.weight, manifest, "DATA")
    rows = Encoder(described.encoding, model.graph, weight, group, serving=True).sample(manifest)
    predict = partial(_output_columns, model.graph, model.own)
    measured = measure_importance(model.graph, described.encoding, rows, predict, stored_roles(manifest))
    return {"step": described.step} | measured


def _measure_on_workers(scoring: ScoringPlan, workers: "Workers") -> dict[str, Any]:
    """Measures a run. Every worker scores the same rows, so several are useful only to hold large tables."""
    import torch

    from funnelrank.network import trained

    graph = scoring.job.graph
    network, checkpoint = trained.load_network(scoring, workers)
    ranker = network.ranker.eval()

    @torch.no_grad()
    def own_predictions(batch: Batch) -> dict[str, np.ndarray]:
        inputs, _ = network.inputs(network.look_up(batch))
        predictions, _ = ranker.predictions(ranker(inputs).logits[: len(batch)])
        return dict(zip(graph.names, predictions.cpu().numpy().T, strict=True))

    rows = workers.on_every_rank(partial(scoring.encoder.sample, scoring.data))
    predict = partial(_output_columns, graph, own_predictions)
    measured = measure_importance(graph, scoring.encoder.encoding, rows, predict, stored_roles(scoring.data))
    result = {"step": checkpoint.progress.step} | measured
    workers.on_rank0(partial(_store_in_run, scoring.run, result))
    return result


def _output_columns(
    graph: TaskGraph, own_predictions: Callable[[Batch], dict[str, np.ndarray]], rows: Batch
) -> dict[str, np.ndarray]:
    """Returns the rows' output columns, given a function that returns each task's own prediction for a batch."""
    parts = [prediction_columns(graph, own_predictions(batch), {}) for batch in split_batches([rows])]
    columns = {}
    for name in parts[0]:
        columns[name] = np.concatenate([part[name] for part in parts])
    return columns


def _store_in_run(run: RunFolder, result: dict[str, Any]) -> None:
    try:
        IMPORTANCE.write(run.importance, result)
    except Error as error:  # someone else's run can still be measured
        log.warning("The result could not be stored, so the run's report will not show it. %s", error)
