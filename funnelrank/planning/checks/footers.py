"""Finds problems in file listings and Parquet footers. It needs no rows, so a resumed run is checked too."""

from collections.abc import Iterator

import pyarrow as pa

from funnelrank.errors import listing
from funnelrank.features.labels import logged_label
from funnelrank.job.schema import Job
from funnelrank.job.sources import MAX_LANES
from funnelrank.parquet.manifest import Manifest, error_context
from funnelrank.planning.checks.partitions import missing_partitions
from funnelrank.planning.findings import Finding, noting
from funnelrank.planning.lanes import default_lanes
from funnelrank.stream.schedule import segments_of

_WITHOUT_COLUMN = {
    "weight": "each of its rows counts once",
    "group": "GAUC is not measured",
    "request": "nothing is measured within requests",
}


def footer_findings(job: Job, train: Manifest, valid: Manifest | None) -> list[Finding]:
    """Returns the findings of every check that needs only the footers. A new one is called from here."""
    findings = [
        *missing_partitions("data.train", job.data.train, train, valid),
        *_labels_out_of_range(job, train),
        *_starved_workers(job, train),
    ]
    if valid and isinstance(job.data.valid, list):
        findings += shared_files(train, valid)
        findings += missing_partitions("data.valid", job.data.valid, valid, train)
        findings += _labels_out_of_range(job, valid)
        for role in _WITHOUT_COLUMN:
            absent = absent_logged_column(role, getattr(job.data, role), valid, "data.valid")
            findings += [absent] if absent else []
    return findings


def differing_schemas(
    job: Job, feature_columns: list[str], train: Manifest, valid: Manifest | None
) -> Iterator[Finding]:
    """Warns of a column whose type differs between files. It may be readable, but its writer has changed."""
    label_columns = [column for task in job.tasks.values() for column in task.label.columns]
    for column in dict.fromkeys([*feature_columns, *label_columns]):
        types_by_path = train.types(column) | (valid.types(column) if valid else {})
        first_paths: dict[pa.DataType, str] = {}
        for path, arrow_type in types_by_path.items():
            first_paths.setdefault(arrow_type, path)
        first_paths.pop(pa.null(), None)
        if len(first_paths) > 1:
            places = listing(f"{arrow_type} in {path}" for arrow_type, path in first_paths.items())
            message = (
                f'column "{column}" is {places}. Check that it means the same in every file, and write it in one type.'
            )
            yield Finding("warning", "schema", message)


def shared_files(train: Manifest, valid: Manifest) -> Iterator[Finding]:
    shared = valid.files_also_in(train)
    if shared:
        yield Finding(
            "error",
            "overlap",
            f"data.valid shares {len(shared):,} file(s) with data.train, or copies of them, so the validation metrics "
            f"would be too optimistic: {listing((str(file.location) for file in shared), 2)}. Keep each file in only "
            "one of the two, or hold out a share of the training rows with data.valid: 0.1.",
        )


def _starved_workers(job: Job, train: Manifest) -> Iterator[Finding]:
    """Warns if the data has too few row groups or lanes for each worker to decode rows of its own."""
    order = job.data.order
    workers = job.launch.workers[1]
    pieces = train.pieces()
    groups = min(len(segment) for segment in segments_of(train, order))
    lanes = job.data.lanes or default_lanes(train, order, job.train.batch_size)
    streams = 1 if order == "as_written" else min(lanes, groups)
    if streams < workers:
        cures = {
            "shuffled": f"Write at least {4 * workers:,} row groups",
            "by_partition": f"Write at least {4 * workers:,} row groups in each partition",
            "as_written": f"Write at least {4 * workers:,} row groups, use data.order: shuffled",
        }
        yield Finding(
            "warning",
            "row_groups",
            f"data.train has {len(pieces):,} row group(s) of up to {max(piece.rows for piece in pieces):,} rows, read "
            f"as {streams} stream(s) for {workers} workers, so several workers decode the same rows. "
            f"{cures[order]}, and set data.lanes: {min(workers, MAX_LANES)}.",
        )


def _labels_out_of_range(job: Job, data: Manifest) -> list[Finding]:
    """Finds a bad label among each file's extremes. A sample would miss one bad value, but a footer has it."""
    findings: list[Finding] = []
    for name, task in job.tasks.items():
        if not task.label.is_plain:
            continue
        column = task.label.column
        files = [file for file in data.files if column in file.extremes and name not in file.skip_tasks]
        first_files = {file.extremes[column]: file for file in reversed(files)}
        with noting(findings, "label"):
            for extremes, file in first_files.items():
                with error_context(file.location):
                    logged_label(name, task, pa.record_batch({column: extremes}))
    return findings


def absent_logged_column(role: str, column: str | None, data: Manifest, key: str) -> Finding | None:
    """Warns if held-out data lacks the `weight`, the `group` or the `request`, which it can do without."""
    if not column or data.has(column):
        return None
    return Finding("warning", "schema", f'{key} has no column "{column}" (data.{role}), so {_WITHOUT_COLUMN[role]}.')
