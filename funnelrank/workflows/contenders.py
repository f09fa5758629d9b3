"""What `compare` can compare: a run, a bundle, or the baseline of a job file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.evaluation.baselines.model import with_products
from funnelrank.job.graph import Output, TaskGraph
from funnelrank.job.load import load_job
from funnelrank.job.metrics import Metric
from funnelrank.job.score import Score
from funnelrank.parquet.manifest import Manifest
from funnelrank.parquet.writer import parquet_file
from funnelrank.runs.folder import RunFolder
from funnelrank.runs.lineage import Lineage, lineage_of, read_lineage
from funnelrank.scorer.bundle import describe_bundle, is_bundle
from funnelrank.scorer.fusion import Fusion
from funnelrank.scorer.fusion_file import read_fusion
from funnelrank.storage import Location, locate
from funnelrank.workflows.arguments import DataLike, PathLike
from funnelrank.workflows.baseline_job import BaselineJob, fit_baseline_trees, read_baseline_job
from funnelrank.workflows.data import require_held_out, scan_data
from funnelrank.workflows.predict import predict


@dataclass(frozen=True)
class Contender:
    place: Location
    graph: TaskGraph
    group: str | None
    request: str | None
    weight: str | None
    lineage: Lineage
    fusion: Fusion | None
    predict: Callable[[DataLike, str], object]
    """Writes the served predictions for the data to a Parquet file."""

    @property
    def goals(self) -> set[str]:
        """The tasks that its score is meant to rank by: the default ones, if the score names no metrics."""
        if not self.fusion:
            return set()
        goals: Sequence[Metric | Output] = [Metric.parse(metric) for metric in self.fusion.metrics]
        return {goal.task for goal in goals or Score().target_outputs(self.graph)}


def contender(where: PathLike, key: str, measured: Manifest) -> Contender:
    """Opens a model without loading its weights. It refuses one that was trained or fused on any of `measured`."""
    model = _open(where, key)
    require_held_out(measured, model.lineage.learnt_from(measured), f"{key} was trained on")
    require_held_out(measured, model.fusion.files if model.fusion else (), f"{key} was fused on")
    return model


def _open(where: PathLike, key: str) -> Contender:
    place = locate(where)
    if is_bundle(place):
        _, described = describe_bundle(place)
        columns = described.group, described.request, described.weight
        write = partial(_predict, where, [])
        return Contender(place, TaskGraph(described.tasks), *columns, described.lineage, described.fusion, write)
    if place.is_folder():
        run = RunFolder(place)
        job = run.job()
        lineage = read_lineage(run)
        fusion = read_fusion(run, run.checkpoints.best())
        # The file is on this machine's disk, so the work stays here, even in a Ray job.
        write = partial(_predict, where, ["launch.backend=local"])
    elif place.is_file() and place.name.lower().endswith((".yaml", ".yml", ".json")):
        baseline = read_baseline_job(load_job(where))
        job = baseline.job
        lineage = lineage_of(baseline.train, job.tasks)
        fusion = None
        write = partial(_predict_baseline, baseline)
    else:
        raise UserError(
            f"{key}: {place} is not a model. Give a run's folder, a bundle, or a job file for its baseline."
        )
    return Contender(place, job.graph, job.data.group, job.data.request, job.data.weight, lineage, fusion, write)


def _predict(model: PathLike, overrides: list[str], data: DataLike, out: str) -> None:
    predict(model, data, overrides, out=out)


def _predict_baseline(baseline: BaselineJob, data: DataLike, out: str) -> None:
    manifest = scan_data(data)
    graph = baseline.job.graph
    model, encoder = fit_baseline_trees(baseline, manifest, "DATA", serving=True)
    schema = pa.schema([pa.field(output.column, pa.float32()) for output in graph.outputs])
    with parquet_file(locate(out), schema) as write:
        for chunk in encoder.reader(manifest).read(manifest.pieces()):
            own, joint = with_products(graph, model(chunk))
            columns = [(joint if output.joint else own)[:, graph.index(output.task)] for output in graph.outputs]
            write(pa.record_batch(columns, schema=schema))
