"""Takes the keys that have been idle for `run.forget_after` out of the encoding that a warm start begins from."""

import logging

import numpy as np

from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import MISSING, UNKNOWN, Hashed, Vocabulary
from funnelrank.job.schema import Forgetting
from funnelrank.runs.checkpoints import SavedCheckpoint
from funnelrank.runs.idle_times import read_idle_times

log = logging.getLogger(__name__)
# A vocabulary this small costs nothing to keep, and its values, such as months, may return after any time.
_MOST_VALUES_ALWAYS_KEPT = 100


def without_idle_keys(encoding: Encoding, checkpoint: SavedCheckpoint, forgetting: Forgetting) -> Encoding:
    """Returns the encoding without a vocabulary's idle values, and without the idle ids that size a hashed table.

    The values that stay keep their order, and move up into the rows of the others.
    """
    marker = checkpoint.marker()
    tables = dict(encoding.tables)
    new_rows_by_table = {}
    for name, table in encoding.tables.items():
        if isinstance(table, Hashed):
            tables[name] = table.model_copy(update={"sketch": table.sketch.a_period_later(forgetting)})
        elif isinstance(table, Vocabulary) and len(table.values) > _MOST_VALUES_ALWAYS_KEPT:
            idle = read_idle_times(checkpoint.folder, marker, name)
            if idle is not None:
                tables[name], new_rows_by_table[name] = _without_idle_values(table, idle, forgetting.after)
    new_rows = {
        feature.name: new_rows_by_table[feature.table]
        for feature in encoding.looked_up
        if feature.table in new_rows_by_table
    }
    features = [feature.renumbered(new_rows) for feature in encoding.features]
    fields = {key: getattr(encoding, key) for key in Encoding.model_fields}  # a copy would keep the cached features
    return Encoding.model_validate(fields | {"tables": tables, "features": features})


def _without_idle_values(table: Vocabulary, idle: np.ndarray, limit: int) -> tuple[Vocabulary, np.ndarray]:
    """Returns the vocabulary that is left, and the new number of each old row, or MISSING."""
    is_kept = idle[: 1 + len(table.values)] < limit
    is_kept[UNKNOWN] = True
    values = [value for value, stays in zip(table.values, is_kept[1:], strict=True) if stays]
    if not is_kept.all():
        log.info('Warm start: table "%s" forgets %s idle values.', table.name, f"{len(table.values) - len(values):,}")
    new_rows = np.where(is_kept, is_kept.cumsum() - 1, MISSING)
    return Vocabulary.model_validate(table.model_dump() | {"values": values}), new_rows
