"""Extends the encoding of a warm start's source to new data, so that every row of its tables keeps its meaning.

A fit that saw too little, or no longer covers the data, is made again. Its weights then start afresh.
"""

import math
from collections.abc import Mapping

import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.features.keymaps import UNKNOWN, Hashed, Table, Vocabulary
from funnelrank.features.types.base import FeatureColumn, FeatureType, FitContext, require_same
from funnelrank.job.schema import Job
from funnelrank.parquet.manifest import Manifest
from funnelrank.planning.feature_set import KeyedTable
from funnelrank.planning.fitting.id_sketch import distinct_ids, with_ids
from funnelrank.planning.fitting.keyed_tables import MOST_UNKNOWN
from funnelrank.planning.fitting.table_sizes import MOST_ROWS, buckets_for, vocabulary_rows_for
from funnelrank.planning.profiling.key_counts import KeyCounts
from funnelrank.planning.warm_start import WarmStartSource

# A new table has four or more. The margin keeps the noise in an estimate from doubling a table.
_FEWEST_ROWS_FOR_AN_ID = 3


def grown_table(source: WarmStartSource, table: KeyedTable, fitted: Table, counts: KeyCounts | None) -> Table:
    """Returns the source's table, grown to hold what `fitted` does. If the source has none, it returns `fitted`."""
    old = source.encoding.tables.get(fitted.name)
    if isinstance(old, Hashed) and isinstance(fitted, Hashed) and old.keys == fitted.keys:
        return _grown_hashed(table, old, fitted, counts)
    if isinstance(old, Vocabulary) and isinstance(fitted, Vocabulary):
        assert counts
        if old.keys != fitted.keys:  # the category has its first text, so its integers become their digits
            digits = [str(value) for value in old.values]
            old = Vocabulary.model_validate(fitted.model_dump() | {"rows": old.rows, "values": digits})
        return _grown_vocabulary(table, old, fitted, counts)
    return fitted


def require_same_tables(source: WarmStartSource, tables: Mapping[str, Table]) -> None:
    """Raises a `UserError` if a table has changed in a way that makes the source's weights useless."""
    for name in sorted(tables.keys() & source.encoding.tables.keys()):
        old, new = source.encoding.tables[name], tables[name]
        keys = ["kind", "dim"]
        if isinstance(old, Hashed) and _had_values(source, name):  # otherwise its kind of key was a guess
            keys.append("keys")
        for key in keys:
            require_same(f'table "{name}"', key, getattr(old, key, None), getattr(new, key, None))


def _had_values(source: WarmStartSource, table: str) -> bool:
    """Returns whether any feature of the table had a value in the source's sample, as far as the source recorded."""
    shares = [
        source.encoding.shares.get(feature.name) for feature in source.encoding.looked_up if feature.table == table
    ]
    return not all(share and share.missing == 1 for share in shares)


def kept_if_empty(source: WarmStartSource, column: FeatureColumn, manifest: Manifest) -> FeatureType | None:
    """Returns the source's feature, if its column now has no value to fit to and the job says the same of it."""
    old = _old_feature(source, column.name)
    if old and old.is_derived and column.feature.task and manifest.skips(column.feature.task):
        return old  # there is no label to fit it to
    is_empty = all(pa.types.is_null(arrow_type) for arrow_type in manifest.types(column.name).values())
    if not old or old.is_derived or not is_empty or old.source != column.source:
        return None
    return old if source.job.features[old.source].model_dump() == column.feature.model_dump() else None


def grown_feature(source: WarmStartSource, context: FitContext, fitted: FeatureType) -> FeatureType:
    """Returns the feature with the source's bins, scale or trees, and its served value unless the job states one.

    Where those no longer serve, it returns `fitted`.
    """
    old = _old_feature(source, fitted.name)
    if not old:
        return fitted
    old_settings, new_settings = source.job.features[old.source], context.job.features[fitted.source]
    for key in ("type", *fitted.fixed):
        require_same(f'feature "{old.name}"', key, getattr(old_settings, key), getattr(new_settings, key))
    fitted.require_compatible(old)
    refitted_inputs = source.refitted(context.features, context.tables).intersection(old.reads)
    if refitted_inputs or fitted.outgrows(old, context):
        return fitted
    keeps_served = new_settings.role and new_settings.serve_as is None and old.served is not None
    return fitted.grown_from(old).model_copy(update={"served": old.served if keeps_served else fitted.served})


def kept_label_means(source: WarmStartSource, job: Job, fitted: dict[str, float]) -> dict[str, float]:
    """Returns the source's mean for each task that it had: an amount's mean is the unit that its head predicts in."""
    kept = [name for name in sorted(job.tasks) if name in source.job.tasks]
    for name in sorted(job.tasks.keys() - fitted.keys() - set(kept)):
        raise UserError(
            f'data.train: every source skips task "{name}", and the run of run.warm_start has not learnt it either. '
            "Remove the task, or take it out of one source's skip_tasks."
        )
    for name in kept:
        old_kind, new_kind = source.job.tasks[name].kind, job.tasks[name].kind
        if old_kind != new_kind:
            raise UserError(
                f'run.warm_start: task "{name}" was of kind {old_kind}, and is now {new_kind}. Rename the task, so '
                "that it gets a new head."
            )
    means = fitted | {name: source.encoding.label_means[name] for name in kept}
    return dict(sorted(means.items()))


def _old_feature(source: WarmStartSource, name: str) -> FeatureType | None:
    return next((feature for feature in source.encoding.features if feature.name == name), None)


def _grown_hashed(table: KeyedTable, old: Hashed, new: Hashed, counts: KeyCounts | None) -> Hashed:
    """Grows a table by a whole factor, so that an id whose row is now r had the row r modulo the old size."""
    new = new.model_copy(update={"sketch": old.sketch})
    needed = new.rows
    if counts:
        new = with_ids(new, counts)
        ids = distinct_ids(new, counts.share)
        if old.rows < _FEWEST_ROWS_FOR_AN_ID * ids:
            needed = max(needed, buckets_for(ids))
    rows = old.rows * min(math.ceil(needed / old.rows), MOST_ROWS // old.rows)
    if table.setting("buckets") not in (None, rows):
        raise UserError(
            f'run.warm_start: table "{old.name}" had {old.rows:,} rows, and now has {new.rows:,}. A table keeps its '
            f"weights only if its new size is a multiple of the old one. Set buckets: {rows:_}, or leave buckets out."
        )
    return new.model_copy(update={"rows": rows})


def _grown_vocabulary(table: KeyedTable, old: Vocabulary, new: Vocabulary, counts: KeyCounts) -> Vocabulary:
    """Returns a vocabulary of the old values, and then the new ones."""
    known = set(old.values)
    values = [*old.values, *(value for value in new.values if value not in known)]
    rows = table.setting("max_size")
    if not rows:
        rows = old.rows if len(values) < old.rows else vocabulary_rows_for(len(values))
    grown = new.model_copy(update={"rows": rows, "values": values[: rows - 1]})
    # A capped vocabulary always leaves rare values out, so the loss is measured against a new one of the same size.
    unknown = counts.counts[grown.rows_of(old.name, counts.values) == UNKNOWN].sum() / max(counts.total, 1)
    if rows < old.rows or unknown - counts.share_beyond(len(new.values)) > MOST_UNKNOWN:
        needed = len(old.values) + int((old.rows_of(old.name, counts.values) == UNKNOWN).sum()) + 1
        raise UserError(
            f'run.warm_start: table "{old.name}" has max_size {rows:,}, which is too small for its earlier rows and '
            f"its new values together. Raise max_size to {max(needed, old.rows):,} or more, or leave max_size out."
        )
    return grown
