"""Fits a job's encoding, once, on a sample of its training data."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from funnelrank.errors import UserError
from funnelrank.features.encoding import AnyFeature, Encoder, Encoding, require_columns
from funnelrank.features.growth import Earlier
from funnelrank.features.keymaps import Direct, Hashed, Table, Vocabulary
from funnelrank.features.labels import joint_column, labels_of
from funnelrank.features.leaves import Leaves, fit_trees
from funnelrank.features.statistics import by_frequency, fit_edges, fit_scale, fit_vocabulary
from funnelrank.features.survey import FeatureColumn, feature_columns, key_kinds, sample_values
from funnelrank.features.types import History, Keys, Number, Vector
from funnelrank.job.features import DEFAULT_BUCKETS, table_setting
from funnelrank.job.schema import Job
from funnelrank.parquet.columns import KeyKind, is_list, is_time, item_type
from funnelrank.parquet.manifest import Manifest
from funnelrank.parquet.sample import read_sample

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
    features = [_fit_feature(column, sample[column.name], tables, manifest) for column in columns]
    features = [earlier.feature(job, each) for each in features] if earlier else features
    for number in (feature for feature in features if isinstance(feature, Number)):
        tables[number.table] = _direct(job, number, len(number.edges) + 1)
    return _encoding(tables, features)


def require_labels(job: Job, manifest: Manifest) -> None:
    for key, label in labels_of(job.graph).items():
        require_columns(manifest, dict.fromkeys(label.columns, key), label.columns if label.optional else ())


def fit_encoding(job: Job, manifest: Manifest, earlier: Earlier | None = None) -> Encoding:
    require_labels(job, manifest)
    encoder = Encoder(fit_features(job, manifest, earlier), job.graph, job.data.weight, always_weighs=True)
    tables, features = dict(encoder.encoding.tables), list(encoder.encoding.features)
    encoder.check(manifest)
    rows = pa.concat_batches(list(read_sample(encoder.reader(manifest), len(encoder.columns))))
    means, negatives = _label_statistics(job, rows)
    for name, feature in job.features.items():
        if feature.type == "leaves":
            leaves = _fit_leaves(job, name, features, rows)
            leaves = earlier.feature(job, leaves) if earlier else leaves
            tables[name] = _direct(job, leaves, leaves.nodes * (feature.trees or 0))
            features.append(leaves)
    if earlier:
        earlier.check_tables(tables)
        means = earlier.label_means(job, means)
    return _encoding(tables, features).model_copy(update={"label_means": means, "negative_shares": negatives})


def _encoding(tables: Mapping[str, Table], features: list[AnyFeature]) -> Encoding:
    features = sorted(features, key=lambda feature: feature.name)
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
    return Vocabulary(name=name, rows=rows, dim=dim, keys=kind, values=_plain_keys(members[0], values))


def _plain_keys(column: FeatureColumn, keys: pa.Array) -> Any:
    try:
        return (keys if pa.types.is_integer(keys.type) else keys.cast(pa.large_string())).to_pylist()
    except pa.ArrowInvalid as error:
        raise UserError(
            f'features.{column.source}: "{column.name}" holds bytes that are not text. Use type: id.'
        ) from error


def _direct(job: Job, feature: Number | Leaves, rows: int) -> Direct:
    return Direct(name=feature.table, rows=rows, dim=job.features[feature.source].dim or job.model.embedding_dim)


def _fit_feature(
    column: FeatureColumn, values: pa.ChunkedArray, tables: Mapping[str, Table], manifest: Manifest
) -> AnyFeature:
    feature = column.feature
    names: dict[str, Any] = {"name": column.name, "source": column.source, "optional": bool(feature.optional)}
    if feature.type == "sequence":
        settings = feature.model_dump(include={"max_length", "timestamps", "now"})
        timed = _holds_times(feature.timestamps, manifest) if feature.timestamps else False
        return History(**names, **settings, table=column.table, is_time=timed)
    if feature.type == "vector":
        return Vector(**names, **_fit_vector(column, values))
    if feature.type == "number":
        numbers = values.to_numpy()
        numbers = numbers[np.isfinite(numbers)]
        centre, scale = fit_scale(numbers)
        if isinstance(feature.serve_as, str):
            raise UserError(f"features.{column.source}.serve_as: must be a number, as the feature is.")
        served = float(centre if feature.serve_as is None else feature.serve_as) if feature.role else None
        edges = fit_edges(numbers, feature.bins or 0)
        fitted: dict[str, Any] = {"edges": edges, "centre": centre, "scale": scale, "served": served}
        return Number(**names, **fitted, table=column.table, is_time=_holds_times(column.name, manifest))
    holds_lists = any(map(is_list, manifest.types(column.name).values()))
    if feature.role and holds_lists:
        raise UserError(f"features.{column.source}: a bias feature is served at one value, so it cannot be a list.")
    key = _served_key(column, values, tables[column.table]) if feature.role else None
    return Keys(**names, table=column.table, is_list=holds_lists, served=key)


def _holds_times(column: str, manifest: Manifest) -> bool:
    return any(is_time(item_type(kind)) for kind in manifest.types(column).values())


def _fit_vector(column: FeatureColumn, vectors: pa.ChunkedArray) -> dict[str, Any]:
    lengths = by_frequency(pc.list_value_length(vectors)).to_pylist()
    if not (length := column.feature.length or next(filter(None, lengths), None)):
        raise UserError(f"features.{column.source}: the sampled rows hold no vector. State its `length`.")
    numbers = pc.list_flatten(vectors).to_numpy()
    numbers = numbers[np.isfinite(numbers)]
    return {"length": length, "scale": float(np.sqrt(np.mean(numbers**2))) if numbers.any() else 1.0}


def _served_key(column: FeatureColumn, keys: pa.ChunkedArray, table: Table) -> Any:
    """What the job says, or else the commonest value."""
    assert not isinstance(table, Direct)
    served = column.feature.serve_as
    if served is None:
        if not (commonest := _plain_keys(column, by_frequency(keys)[:1])):
            raise UserError(f"features.{column.source}: the sampled rows hold no value. Remove this bias feature.")
        return commonest[0]
    fits = isinstance(served, str if table.keys == "text" else int)
    if not fits or (isinstance(table, Vocabulary) and served not in table.values):
        seen = _plain_keys(column, by_frequency(keys)[:10])
        raise UserError(f"features.{column.source}.serve_as: {served!r} is not in the training data. It holds {seen}.")
    return int(served) if isinstance(served, bool) else served


def _label_statistics(job: Job, rows: pa.RecordBatch) -> tuple[dict[str, float], dict[str, float]]:
    means, negatives = {}, {}
    for name, task in sorted(job.tasks.items()):
        labels = rows[f"own/{name}"].to_numpy().astype(np.float64)
        weights = rows["weight"].to_numpy() * ~np.isnan(labels)
        counted = labels[weights > 0]
        if len(np.unique(counted)) < 2:
            found = f"only the label {counted[0]:g}" if len(counted) else "no row that counts"
            log.warning(
                'task "%s" has %s among %d sampled training rows, so it has nothing to learn.',
                name,
                found,
                len(rows),
            )
        mean = float(np.average(counted, weights=weights[weights > 0])) if len(counted) else 0.5
        margin = 0.5 / (len(counted) + 1)
        means[name] = (mean or 1.0) if task.kind == "amount" else min(max(mean, margin), 1 - margin)
        negatives[name] = float(np.mean(rows[joint_column(name, rows.schema.names)].to_numpy() == 0))
    return means, negatives


def _fit_leaves(job: Job, name: str, features: list[AnyFeature], rows: pa.RecordBatch) -> Leaves:
    spec = job.features[name]
    assert spec.task and spec.trees and spec.depth
    usable = [
        each
        for each in features
        if job.features[each.source].type in ("number", "category") and each.served is None
        if not (isinstance(each, Keys) and each.is_list)
    ]
    for source in set(spec.features or ()) - {each.source for each in usable}:
        raise UserError(f'features.{name}.features: "{source}" holds lists, which trees cannot split on. Leave it out.')
    if not (inputs := [each.name for each in usable if not spec.features or each.source in spec.features]):
        raise UserError(f"features.{name}: trees need a number, or a category that is not a list. Add one.")
    if np.isnan(rows[f"own/{spec.task}"].to_numpy()).all():
        raise UserError(f'features.{name}.task: no sampled row counts for "{spec.task}". Name another task.')
    booster = fit_trees(inputs, rows, spec.task, job.tasks[spec.task].kind, spec.trees, spec.depth, job.run.seed)
    return Leaves(name=name, source=name, table=name, inputs=inputs, nodes=2 ** (spec.depth + 1), booster=booster)
