"""Fits a job's encoding to its profile."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from funnelrank.features.coverage import shares_of
from funnelrank.features.distribution import Distribution
from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import Direct, Table
from funnelrank.features.types.base import TYPES, EmbeddedFeature, FeatureColumn, FitContext
from funnelrank.features.types.number import Number
from funnelrank.job.schema import Job
from funnelrank.planning.encoded_samples import EncodedSamples, encode_samples
from funnelrank.planning.feature_set import FeatureSet
from funnelrank.planning.findings import enforce
from funnelrank.planning.fitting import growth
from funnelrank.planning.fitting.counted import decide_keys, fit_counts
from funnelrank.planning.fitting.keyed_tables import fit_hashed, fit_vocabulary
from funnelrank.planning.fitting.labels import fit_label_means, negative_shares
from funnelrank.planning.plan import KeyDecision
from funnelrank.planning.profiling.key_counts import KeyCounts, count_sampled_keys
from funnelrank.planning.profiling.profile import Profile
from funnelrank.planning.profiling.sample import Sample
from funnelrank.planning.warm_start import WarmStartSource


def fit_encoding(job: Job, profile: Profile) -> Encoding:
    """Returns the whole encoding, for a command that wants no findings. It raises the first error in the data."""
    enforce(profile.findings)
    assert profile.features and profile.labels and profile.vocabularies is not None
    plain = fit_features(profile.features, profile.sample, profile.vocabularies)
    label_means = fit_label_means(job, profile.labels, profile.sample)
    return fit_to_labels(job, encode_samples(job, plain, profile), label_means, profile.features.source)[0]


def fit_features(features: FeatureSet, sample: Sample, vocabularies: Mapping[str, KeyCounts]) -> Encoding:
    """Returns the part of the encoding that needs no labels. In a warm start it is the source's, grown to fit."""
    values = {column.name: _sampled_values(column, features, sample) for column in features.columns}
    tables: dict[str, Table] = {}
    for table in features.keyed_tables:
        fitted: Table
        counts: KeyCounts | None
        if table.has_vocabulary:
            counts = vocabularies[table.name]
            fitted = fit_vocabulary(table, counts)
        else:
            counts = None if table.setting("buckets") else count_sampled_keys(sample, table.columns, table.keys)
            fitted = fit_hashed(table, counts)
        tables[table.name] = growth.grown_table(features.source, table, fitted, counts) if features.source else fitted
    context = FitContext(features.job, sample.manifest, values, tables)
    encoding = _with_features(features.columns, context, features.source)
    return encoding.model_copy(update={"distributions": _fit_distributions(encoding, values)})


def fit_to_labels(
    job: Job, samples: EncodedSamples, label_means: dict[str, float], source: WarmStartSource | None
) -> tuple[Encoding, dict[str, KeyDecision]]:
    """Completes the encoding of `fit_features`, with the derived features, the label means and the counts.

    It also returns the decisions behind the counts.
    """
    plain = samples.encoding
    derived = [
        FeatureColumn(name, name, feature) for name, feature in job.features.items() if TYPES[feature.type].is_derived
    ]
    context = FitContext(job, samples.sample.manifest, {}, plain.tables, plain.features, samples.train)
    encoding = _with_features(derived, context, source)
    if source:
        growth.require_same_tables(source, encoding.tables)
        label_means = growth.kept_label_means(source, job, label_means)
        if not job.model.has_plugins:  # whose inputs cannot change
            source = source.without_counts_of(source.refitted(encoding.features, encoding.tables))
    decisions = decide_keys(job, samples, source)
    fitted = {
        "label_means": label_means,
        "negative_shares": negative_shares(job, samples.train),
        "shares": shares_of(plain, samples.train),
        "distributions": plain.distributions,
        "counts": fit_counts(job, encoding, decisions, samples, source),
    }
    return encoding.model_copy(update=fitted), decisions


def _fit_distributions(encoding: Encoding, values: Mapping[str, pa.ChunkedArray]) -> dict[str, Distribution]:
    distributions = {}
    for feature in encoding.features:
        if isinstance(feature, Number) and feature.served is None:
            numbers = values[feature.name].to_numpy()
            numbers = numbers[np.isfinite(numbers)]
            if len(numbers):
                distributions[feature.name] = Distribution.of(numbers, feature.range)
    return distributions


def _sampled_values(column: FeatureColumn, features: FeatureSet, sample: Sample) -> pa.ChunkedArray:
    """Returns what the column's feature type keeps of the sample."""
    key_kind = features.key_kinds.get(column.table, "integers")
    chunks = sample.map_groups(lambda chunk: column.type.sample(column, chunk.rows[column.name], key_kind))
    return pa.chunked_array(chunks)


def _with_features(columns: list[FeatureColumn], context: FitContext, source: WarmStartSource | None) -> Encoding:
    """Fits the features of these columns. Returns an encoding that has them, and those that `context` already had."""
    job = context.job
    tables = dict(context.tables)
    features = list(context.features)
    for column in columns:
        kept = growth.kept_if_empty(source, column, context.manifest) if source else None
        feature = kept or column.type.fit(column, context)
        if source and not kept:
            feature = growth.grown_feature(source, context, feature)
        features.append(feature)
        if isinstance(feature, EmbeddedFeature) and not feature.is_keyed:
            dim = column.feature.dim or job.model.embedding_dim
            tables[feature.table] = Direct(name=feature.table, rows=feature.table_rows, dim=dim)
    features.sort(key=lambda feature: feature.name)
    return Encoding(tables=dict(sorted(tables.items())), features=features, label_means={}, negative_shares={})
