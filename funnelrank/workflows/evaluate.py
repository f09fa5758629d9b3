"""`evaluate`."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from funnelrank.errors import UserError
from funnelrank.evaluation.metrics import Metrics, Split, one_class_warnings
from funnelrank.evaluation.seen import Seen
from funnelrank.evaluation.slices import Slices
from funnelrank.features.encoding import Encoder
from funnelrank.launch import Work, is_follower, launch
from funnelrank.parquet.manifest import Manifest
from funnelrank.runs.folder import RunFolder, Scoring
from funnelrank.runs.lineage import Lineage, read_lineage
from funnelrank.serving.bundle import is_bundle
from funnelrank.serving.fusion import Fusion, side_columns
from funnelrank.serving.fusion_file import StaleFusion, read_fusion
from funnelrank.storage import Location, locate
from funnelrank.workflows.held_out import (
    DataLike,
    PathLike,
    checked_cutoffs,
    checked_encoder,
    if_present,
    job_for_scoring,
    scan_data,
    with_logged_columns,
)

if TYPE_CHECKING:
    from funnelrank.workers.team import Team

log = logging.getLogger(__name__)


def evaluate(
    run: PathLike,
    data: DataLike,
    overrides: Iterable[str] = (),
    *,
    served: bool = False,
    by: str | None = None,
    at: Iterable[int] = (),
) -> dict[str, Any]:
    """The metrics of a bundle, or of a run's best checkpoint: `{"rows": N, "tasks": {task: {metric: value}}}`.

    A run also has its `"loss"`, and a fused model its `"score"` against each task. `"seen"` has the same for the users
    and items that training did and did not see. `by` names a column, and adds `"slices"`: the same for each of its
    values. `at` adds to the K of 10 in `ndcg@K`, `recall@K` and `hit@K`.

    A run's bias features have their logged values or, with `served`, those that `predict` holds them at.
    """
    place, cutoffs = locate(run), checked_cutoffs(at)
    if not is_bundle(place):
        result = _of_run(RunFolder(place), data, overrides, served, by, cutoffs)
    elif override := next(iter(overrides), None):
        raise UserError(
            f'"{override}": a bundle takes no overrides. For several files, give their folder, or a glob in quotes.'
        )
    else:
        result = _of_bundle(place, scan_data(data), by, cutoffs)
    for warning in [] if is_follower() else one_class_warnings(result):
        log.warning("%s", warning)
    return result


def _of_run(
    run: RunFolder, data: DataLike, overrides: Iterable[str], served: bool, by: str | None, cutoffs: list[int]
) -> dict[str, Any]:
    job = job_for_scoring(run, overrides)

    def prepare() -> Work[dict[str, Any]]:
        run.checkpoints.best()  # a run with none is refused before any worker starts
        manifest = scan_data(data)
        fusion = _measurable_fusion(run, manifest)
        encoder = replace(checked_encoder(job, run.encoding(), manifest, "DATA", served), side=side_columns(fusion))
        encoder, splits = _with_splits(encoder, read_lineage(run), manifest, by)
        metrics = partial(Metrics, job.graph, splits, cutoffs=cutoffs, scored=bool(fusion))
        return partial(_work, Scoring(job, run, encoder, manifest), fusion, metrics)

    return launch(job.launch, prepare)


def _measurable_fusion(run: RunFolder, data: Manifest) -> Fusion | None:
    """The tasks can be measured without it."""
    try:
        fusion = read_fusion(run, run.checkpoints.best())
    except StaleFusion as error:
        log.warning("The score is not measured. %s", error)
        return None
    found = [if_present(each, data, "DATA", "(score.side), so it has no score") for each in side_columns(fusion)]
    return fusion if all(found) else None


def _work(scoring: Scoring, fusion: Fusion | None, metrics: Callable[[], Metrics], team: "Team") -> dict[str, Any]:
    from funnelrank.inference import measuring

    return measuring.evaluate(scoring, fusion, metrics, team)


def _of_bundle(bundle: Location, data: Manifest, by: str | None, cutoffs: list[int]) -> dict[str, Any]:
    from funnelrank.serving.model import in_runs, load_model  # a run need not wait for ONNX Runtime

    model = load_model(bundle)
    described = model.description
    encoder = with_logged_columns(replace(model.encoder, graph=model.graph), described, data, "DATA")
    encoder, splits = _with_splits(encoder, described.lineage, data, by)
    metrics = Metrics(model.graph, splits, cutoffs=cutoffs, scored=bool(described.fusion), auxiliary=False)
    for batch in in_runs(encoder.reader(data).read(data.pieces())):
        metrics.add_columns(batch, dict(zip(model.schema.names, model.outputs(batch), strict=True)))
    return metrics.result()


def _with_splits(encoder: Encoder, lineage: Lineage, data: Manifest, by: str | None) -> tuple[Encoder, list[Split]]:
    seen, slices = Seen.of(lineage, data), [] if by is None else [Slices.find(data, by)]
    encoder = replace(encoder, keys=list(seen.columns), keep=[each.field for each in slices])
    encoder.check(data)
    return encoder, [seen, *slices]
