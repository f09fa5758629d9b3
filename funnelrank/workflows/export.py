"""`export`: turns a run into a bundle for serving."""

from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, get_args

from funnelrank.errors import UserError, did_you_mean
from funnelrank.job.overrides import Overrides
from funnelrank.launch import follow, is_follower, launch, on_driver
from funnelrank.parquet.manifest import Manifest
from funnelrank.runs.folder import RunFolder
from funnelrank.scorer.bundle import describe_bundle, require_bundle_folder
from funnelrank.scorer.compatibility import add_allowed, changed_inputs
from funnelrank.scorer.export.request import ExportRequest
from funnelrank.scorer.fusion_file import read_fusion
from funnelrank.scorer.tables import Precision
from funnelrank.storage import locate
from funnelrank.workflows.arguments import DataLike, PathLike, accepts_frames, as_names
from funnelrank.workflows.data import scan_data
from funnelrank.workflows.logged_columns import checked_encoder
from funnelrank.workflows.scoring_job import job_for_scoring

if TYPE_CHECKING:
    from funnelrank.distributed.workers import Workers


@accepts_frames
def export(
    run: PathLike,
    overrides: Overrides = (),
    *,
    out: PathLike,
    tables: Precision = "float32",
    data: DataLike | None = None,
    allow_column: Iterable[str] = (),
) -> dict[str, Any]:
    """Exports a run's best checkpoint as a bundle at `out`.

    A bundle that is already at `out` is replaced atomically. `tables` is `"float32"`, `"float16"` or `"int8"`. With
    `data`, or with tables smaller than float32, the bundle's AUCs are compared with the run's. The default rows for
    that are the job's `data.valid`, or else its `data.train`.

    It refuses to replace a bundle with one that needs another input column, or another type in one, unless
    `allow_column` names that column.

    Returns a dict with these keys:

    - `step`, `tables`, `bytes`: the checkpoint's step, the precision of the tables and the size of the bundle.
    - `columns`: the output columns.
    - `largest_difference`: the largest difference between the run's and the bundle's predictions in the self-check.
    - `auc`: `{"TASK.METRIC": {"run", "bundle"}}`, or `None` if the AUCs were not compared.
    """
    folder = RunFolder(locate(run))
    bundle = locate(out)
    job = job_for_scoring(folder, overrides)
    if tables not in get_args(Precision):
        raise UserError(f'--tables: "{tables}" is not a precision. {did_you_mean(tables, get_args(Precision))}')
    if is_follower():
        return follow(job.launch)
    with on_driver(job.launch):
        require_bundle_folder(bundle)
        fusion = read_fusion(folder, folder.checkpoints.best())
        encoding = folder.encoding()
        measured_on = None
        if data is not None or tables != "float32":
            key, manifest = _default_data(folder) if data is None else ("--data", scan_data(data))
            measured_on = checked_encoder(job, encoding, manifest, key, serving=True), manifest
        if not find_spec("onnx"):
            raise UserError("export needs ONNX. Install it: pip install onnx")
        request = ExportRequest(job, folder, encoding, fusion, bundle, tables, measured_on)
        _require_same_requests(request, as_names(allow_column))
    return launch(job.launch, partial(_export_on_workers, request))


def _require_same_requests(request: ExportRequest, allowed: list[str]) -> None:
    """Refuses to replace a bundle whose requests would fail with the new one.

    Running servers would keep their copy of the old one, but each new server would load the new one, and answer 400.
    """
    try:
        _, served = describe_bundle(request.out)
    except UserError:
        return  # no server can load what is there
    changes = changed_inputs(served.columns(), request.description(step=0).columns(), allowed)
    if changes:
        raise UserError(
            f"--out: compared with the bundle at {request.out}, the new one {'; and '.join(changes)}. Once the "
            "clients send them, name each with --allow-column. If nothing serves that folder, remove it."
        )
    add_allowed(request.out, allowed)


def _default_data(run: RunFolder) -> tuple[str, Manifest]:
    """Returns the run's validation rows, or else its training rows, after the job key that names them."""
    try:
        valid = run.validation_rows()
        return ("data.valid", valid) if valid else ("data.train", run.training_rows())
    except UserError as error:
        raise UserError(
            f"{error}\nexport reads these rows to measure the cost of smaller tables. To use others, pass --data DATA."
        ) from None


def _export_on_workers(request: ExportRequest, workers: "Workers") -> dict[str, Any]:
    from funnelrank.network import exporting

    return exporting.export(request, workers)
