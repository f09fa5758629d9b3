"""Fits a job's encoding, once, on a sample of its training data."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.features.batch import Batch
from funnelrank.features.encoding import Encoder, Encoding, require_columns
from funnelrank.features.growth import Earlier
from funnelrank.features.keymaps import Direct, Hashed, Table, Vocabulary, fit_vocabulary, plain_keys
from funnelrank.features.labels import labels_of
from funnelrank.features.survey import feature_columns, key_kinds, sample_values
from funnelrank.features.types.base import TYPES, Evidence, FeatureColumn, LookedUp
from funnelrank.job.features import DEFAULT_BUCKETS, table_setting
from funnelrank.job.schema import Job
from funnelrank.parquet.columns import KeyKind
from funnelrank.parquet.manifest import Manifest

log = logging.getLogger(__name__)


def fit_features(job: Job, manifest: Manifest, earlier: Earlier | None = None) -> Encoding:
    """The part of the encoding that needs no labels."""
    columns = feature_columns(job, manifest)
    wanted = {column.name: f"features.{column.source}" for column in columns}
    require_columns(manifest, wanted, [column.name for column in columns if column.feature.optional])
    kinds = key_kinds(columns, manifest)
    sample = sample_values(columns, kinds, manifest)
    tables = {name: _fit_table(job, name, kind, columns, sample) for name, kind in kinds.items()}
    tables = earlier.keyed_tables(tables, columns) if earlier else tables
    return _with_features(columns, Evidence(job, manifest, sample, tables), earlier)


def require_labels(job: Job, manifest: Manifest) -> None:
    for key, label in labels_of(job.graph).items():
        require_columns(manifest, dict.fromkeys(label.columns, key), label.columns if label.optional else ())


def fit_encoding(job: Job, manifest: Manifest, earlier: Earlier | None = None) -> Encoding:
    require_labels(job, manifest)
    plain = fit_features(job, manifest, earlier)
    rows = Encoder(plain, job.graph, job.data.weight).sample(manifest)
    means, negatives = _label_statistics(job, rows)
    derived = [FeatureColumn(name, name, each) for name, each in job.features.items() if TYPES[each.type].is_derived]
    encoding = _with_features(derived, Evidence(job, manifest, {}, plain.tables, plain.features, rows), earlier)
    if earlier:
        earlier.check_tables(encoding.tables)
        means = earlier.label_means(job, means)
    return encoding.model_copy(update={"label_means": means, "negative_shares": negatives})


def _with_features(columns: list[FeatureColumn], evidence: Evidence, earlier: Earlier | None) -> Encoding:
    """The features and tables that `evidence` has, and these."""
    job, tables, features = evidence.job, dict(evidence.tables), list(evidence.features)
    for column in columns:
        fitted = column.type.fit(column, evidence)
        features.append(fitted := earlier.feature(job, fitted) if earlier else fitted)
        if isinstance(fitted, LookedUp) and not fitted.is_keyed:
            dim = column.feature.dim or job.model.embedding_dim
            tables[fitted.table] = Direct(name=fitted.table, rows=fitted.table_rows, dim=dim)
    features.sort(key=lambda feature: feature.name)
    return Encoding(tables=dict(sorted(tables.items())), features=features, label_means={}, negative_shares={})


def _fit_table(
    job: Job, name: str, kind: KeyKind, columns: list[FeatureColumn], sample: Mapping[str, pa.ChunkedArray]
) -> Table:
    members = [column for column in columns if column.table == name]

    def setting(key: str) -> Any:
        return table_setting(job.features, members[0].feature.table or members[0].source, key)

    dim = setting("dim") or job.model.embedding_dim
    if all(member.feature.type != "category" for member in members):
        return Hashed(name=name, rows=setting("buckets") or DEFAULT_BUCKETS, dim=dim, keys=kind)
    chunks = [chunk for member in members for chunk in sample[member.name].chunks]
    values, rows = fit_vocabulary(pa.chunked_array(chunks, sample[members[0].name].type), setting("max_size"))
    return Vocabulary(
        name=name, rows=rows, dim=dim, keys=kind, values=plain_keys(members[0].source, members[0].name, values)
    )


def _label_statistics(job: Job, rows: Batch) -> tuple[dict[str, float], dict[str, float]]:
    means, negatives = {}, {}
    for name, task in sorted(job.tasks.items()):
        labels = rows.own[:, job.graph.index(name)].astype(np.float64)
        weights = rows.weight * ~np.isnan(labels)
        counted = labels[weights > 0]
        if len(np.unique(counted)) < 2:
            found = f"only the label {counted[0]:g}" if len(counted) else "no row that counts"
            log.warning(
                'task "%s" has %s among %d sampled training rows, so it has nothing to learn.', name, found, len(rows)
            )
        mean = float(np.average(counted, weights=weights[weights > 0])) if len(counted) else 0.5
        margin = 0.5 / (len(counted) + 1)
        means[name] = (mean or 1.0) if task.kind == "amount" else min(max(mean, margin), 1 - margin)
        negatives[name] = float(np.mean(rows.joint[:, job.graph.index(name)] == 0))
    return means, negatives
