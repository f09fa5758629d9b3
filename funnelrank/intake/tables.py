"""Tables that are too small for their keys, or too large for the machine."""

import os
from collections.abc import Iterator

import numpy as np

from funnelrank.features.batch import Batch
from funnelrank.features.encoding import Encoding
from funnelrank.features.fitting.key_counts import MOST_ROWS, buckets_for, distinct_in_all
from funnelrank.features.keymaps import UNKNOWN, Hashed, Vocabulary
from funnelrank.intake.findings import Finding

_MOST_COLLIDING = 0.25
_MOST_UNKNOWN = 0.05


def without_collisions(encoding: Encoding) -> Encoding:
    """With the largest tables there can be, so that a sample's row numbers stand for its ids."""
    tables = {
        name: table.model_copy(update={"rows": MOST_ROWS}) if isinstance(table, Hashed) else table
        for name, table in encoding.tables.items()
    }
    return encoding.model_copy(update={"tables": tables})


def small_tables(encoding: Encoding, sample: Batch, share: float) -> Iterator[Finding]:
    """`sample` is a `share` of the rows, encoded without collisions."""
    looked_up: dict[str, list[np.ndarray]] = {}
    for feature in encoding.looked_up:
        looked_up.setdefault(feature.table, []).append(sample.bags[feature.name].ids)
    for name, parts in looked_up.items():
        table, ids = encoding.tables[name], np.concatenate(parts)
        if isinstance(table, Hashed):
            distinct = distinct_in_all(np.unique(ids, return_counts=True)[1], share)
            if (colliding := 1 - (1 - 1 / table.rows) ** max(distinct - 1, 0)) > _MOST_COLLIDING:
                yield Finding(
                    "warning",
                    "table",
                    f'table "{name}" has {table.rows:,} rows for about {distinct:,} ids, so {colliding:.0%} of them '
                    f"would share a row with another. Set buckets: {buckets_for(distinct):_}.",
                )
        elif isinstance(table, Vocabulary) and len(ids) and (unknown := np.mean(ids == UNKNOWN)) > _MOST_UNKNOWN:
            yield Finding(
                "warning",
                "table",
                f'table "{name}" knows {len(table.values):,} values, and {unknown:.0%} of those sampled share the row '
                "for all others. Raise max_size, or use type: id.",
            )


def large_tables(encoding: Encoding) -> Iterator[Finding]:
    """Only a warning, since the job may be meant for other machines. `train` refuses it on this one."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if sum(encoding.table_bytes.values()) > memory:
        yield Finding(
            "warning",
            "table",
            f"{encoding.describe_size()}, and this machine has {memory / 2**30:,.1f}. "
            "Train on more machines, or use fewer buckets or a smaller dim.",
        )
