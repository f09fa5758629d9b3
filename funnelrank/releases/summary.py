"""Sums up one period from a bounded sample of its rows: its size, each task's labels, and what its features lack."""

from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from pydantic import Field

from funnelrank.errors import UserError
from funnelrank.features.labels import labels_of, read_targets
from funnelrank.features.stored import Stored
from funnelrank.job.graph import TaskGraph
from funnelrank.job.schema import Job
from funnelrank.job.sources import LogSource
from funnelrank.parquet.columns import BadColumn, decoded, item_type
from funnelrank.parquet.manifest import Manifest
from funnelrank.parquet.sample import read_sample
from funnelrank.parquet.scanning import scan
from funnelrank.planning.profiling.reading import raw_reader

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())


class LabelFacts(Stored):
    """One task's labels in the sample."""

    reached: int = 0
    """The rows whose parent happened."""
    labelled: int = 0
    """Those of them that have a label."""
    mean: float = 0.0
    variance: float = 0.0
    events: float = 0.0
    """In the whole period, by estimate: the rows of the rarer class, or those whose rate or amount is not zero."""
    digest: str = ""
    """Changes when the files' features or this task's labels do, and not when another task's labels arrive."""
    error: str | None = None


class PeriodSummary(Stored):
    rows: int = 0
    layout: str = ""
    """Changes when the rows are spread over the files in another way."""
    sampled: int = 0
    tasks: dict[str, LabelFacts] = Field(default_factory=dict)
    features: list[str] = Field(default_factory=list)
    """The features' columns that it has."""
    lacked: list[str] = Field(default_factory=list)
    """The features' and the labels' columns that some or all of its files lack."""
    missing: dict[str, float] = Field(default_factory=dict)
    """The share of nulls in each of `features` that has any."""
    text: list[str] = Field(default_factory=list)
    """The features' columns that hold text."""
    error: str | None = None
    """Why the period cannot be used at all."""

    def missing_share(self, column: str) -> float:
        return self.missing.get(column, 0.0 if column in self.features else 1.0)


def feature_columns(job: Job) -> dict[str, str]:
    """Returns each column that a feature reads and that is not found by a pattern, with the feature's name."""
    columns: dict[str, str] = {}
    for name, feature in job.features.items():
        if feature.type != "leaves":
            named = [None if feature.columns else name, feature.timestamps, feature.now]
            columns |= dict.fromkeys(filter(None, named), name)
    return columns


def label_columns(graph: TaskGraph) -> list[str]:
    return list(dict.fromkeys(column for label in labels_of(graph).values() for column in label.columns))


def chain_of(graph: TaskGraph, task: str) -> TaskGraph:
    """Returns the graph of a task and its ancestors."""
    return TaskGraph({link: graph.tasks[link] for link in graph.chains[task]})


def summarise(job: Job, source: dict[str, Any]) -> PeriodSummary:
    """Reads the summary of a source's rows. A fault in the files is a part of the summary, and is not raised."""
    try:
        manifest = scan([LogSource.model_validate(source)], "LOGS", watch=label_columns(job.graph))
        return _summarise(job, manifest)
    except UserError as error:
        return PeriodSummary(error=str(error))


def _summarise(job: Job, manifest: Manifest) -> PeriodSummary:
    patterns = [feature.columns.lower() for feature in job.features.values() if feature.columns]
    matched = [name for name in manifest.column_names() if any(fnmatchcase(name.lower(), glob) for glob in patterns)]
    features = list(dict.fromkeys([*feature_columns(job), *matched]))
    columns = list(dict.fromkeys([*features, *label_columns(job.graph)]))
    chunks = list(read_sample(raw_reader(manifest, columns), len(columns)))
    sampled = sum(map(len, chunks))
    types = {column: manifest.types(column) for column in columns}
    features = [column for column in features if types[column]]
    missing = {}
    for column in features:
        nulls = sum(pc.sum(decoded(chunk[column]).is_null(nan_is_null=True)).as_py() or 0 for chunk in chunks)
        if nulls:
            missing[column] = round(nulls / sampled, 4)
    return PeriodSummary(
        rows=manifest.rows,
        layout=digest_of(sorted(sum(file.groups) for file in manifest.files)),
        sampled=sampled,
        tasks={task: _label_facts(chain_of(job.graph, task), task, manifest, chunks) for task in job.tasks},
        features=features,
        lacked=[column for column in columns if len(types[column]) < len(manifest.schemas)],
        missing=missing,
        text=[column for column in features if any(item_type(kind) in _TEXT_TYPES for kind in types[column].values())],
    )


def _label_facts(chain: TaskGraph, task: str, manifest: Manifest, chunks: list[pa.RecordBatch]) -> LabelFacts:
    try:
        targets = [read_targets(chain, chunk) for chunk in chunks]
    except BadColumn as error:
        return LabelFacts(error=str(error))
    labels = np.concatenate([by_task[task].own for by_task in targets]).astype(np.float64)
    parent = chain.tasks[task].given
    reached = sum(int(np.sum(by_task[parent].own == 1)) for by_task in targets) if parent else len(labels)
    known = labels[~np.isnan(labels)]
    if not len(known):
        return LabelFacts(reached=reached)
    events = int(np.count_nonzero(known))
    if chain.tasks[task].kind == "binary":
        events = min(events, len(known) - events)
    columns = label_columns(chain)
    contents = sorted(
        str([file.row_fingerprint or file.fingerprint, *map(file.label_hashes.get, columns)]) for file in manifest.files
    )
    return LabelFacts(
        reached=reached,
        labelled=len(known),
        mean=float(known.mean()),
        variance=float(known.var()),
        events=events * manifest.rows / len(labels),
        digest=digest_of(contents),
    )


def digest_of(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
