"""What `compare` can compare: a run, a bundle, or the baseline of a job file."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from funnelrank.baselines.model import with_products
from funnelrank.errors import UserError
from funnelrank.job.graph import TaskGraph
from funnelrank.job.load import load_job
from funnelrank.job.schema import Job
from funnelrank.parquet.manifest import Manifest, scan, scan_valid
from funnelrank.parquet.writer import parquet_file
from funnelrank.runs.folder import RunFolder
from funnelrank.runs.lineage import read_lineage
from funnelrank.serving.bundle import describe_bundle, is_bundle
from funnelrank.storage import Location, locate
from funnelrank.workflows.baseline import fit_trees
from funnelrank.workflows.held_out import DataLike, PathLike, scan_data
from funnelrank.workflows.predict import predict

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contender:
    place: Location
    graph: TaskGraph
    group: str | None
    weight: str | None
    predict: Callable[[DataLike, str], object]
    """Writes the served predictions for the data to a Parquet file."""


def contender(where: PathLike, key: str, measured: Manifest) -> Contender:
    """Loads no weights."""
    place = locate(where)
    if is_bundle(place):
        _, described = describe_bundle(place)
        graph = TaskGraph(described.tasks)
        return Contender(place, graph, described.group, described.weight, partial(_predict, where, []))
    if place.is_folder():
        job = RunFolder(place).job()
        if set(read_lineage(RunFolder(place)).files) & {each.fingerprint for each in measured.files}:
            log.warning("DATA shares files with %s's data.train, so the metrics flatter it. Use other rows.", key)
        # The file is on this machine's disk, so the work stays here, even in a Ray job.
        write = partial(_predict, where, ["launch.backend=local"])
    elif place.is_file() and place.name.lower().endswith((".yaml", ".yml", ".json")):
        job = load_job(where)
        write = partial(_predict_baseline, job)
    else:
        raise UserError(
            f"{key}: {place} is not a model. Give a run's folder, a bundle, or a job file for its baseline."
        )
    return Contender(place, job.graph, job.data.group, job.data.weight, write)


def _predict(model: PathLike, overrides: list[str], data: DataLike, out: str) -> None:
    predict(model, data, overrides, out=out)


def _predict_baseline(job: Job, data: DataLike, out: str) -> None:
    manifest, graph = scan_data(data), job.graph
    model, encoder = fit_trees(
        job, *scan_valid(job.data, scan(job.data.train, "data.train")), manifest, "DATA", serving=True
    )
    schema = pa.schema([pa.field(each.column, pa.float32()) for each in graph.outputs])
    with parquet_file(locate(out), schema) as write:
        for chunk in encoder.reader(manifest).read(manifest.pieces()):
            own, joint = with_products(graph, model(chunk))
            columns = [(joint if each.joint else own)[:, graph.index(each.task)] for each in graph.outputs]
            write(pa.record_batch(columns, schema=schema))
