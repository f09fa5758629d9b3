"""Chooses more row groups to read, where the first ones were not enough."""

import numpy as np

from funnelrank.job.schema import Job
from funnelrank.parquet.manifest import Manifest, Piece
from funnelrank.parquet.sample import spread
from funnelrank.planning.profiling.key_counts import KeyCounter
from funnelrank.planning.profiling.label_summary import LabelSummary

# A vocabulary may leave 1% of the keys unknown, so the count goes on unless it seems to miss far less than that.
_MOST_UNSEEN = 0.0025
_ROWS_FOR_A_VOCABULARY = 2**26
_ROWS_FOR_A_RARE_LABEL = 2**25
_ROWS_FOR_A_HUGE_AMOUNT = 2**24


def groups_for_vocabulary(counter: KeyCounter, unread: list[Piece]) -> list[Piece]:
    """Returns the groups in which to go on counting a table's keys. It returns none if few values are missing."""
    if counter.key_counts().unseen_share <= _MOST_UNSEEN:
        return []
    if all(column.lower() in counter.manifest.partition_types for column in counter.columns):
        return unread  # a partition column costs nothing to read
    return _spread_rows(unread, _ROWS_FOR_A_VOCABULARY)


def groups_for_labels(job: Job, manifest: Manifest, labels: LabelSummary, unread: list[Piece]) -> list[Piece]:
    """Returns the groups that may hold an event that has not been met, or an amount that dwarfs all the others."""
    groups = set()
    if not all(task.varies or manifest.skips(name) for name, task in labels.tasks.items()):
        groups.update(_spread_rows(unread, _ROWS_FOR_A_RARE_LABEL))
    for name, task in job.tasks.items():
        estimated_total = labels.tasks[name].total * manifest.rows / labels.rows
        if task.kind == "amount" and task.label.is_plain and estimated_total:
            groups.update(_groups_that_may_hold(manifest, task.label.column, estimated_total, unread))
    return sorted(groups)


def _groups_that_may_hold(manifest: Manifest, column: str, amount: float, unread: list[Piece]) -> list[Piece]:
    """Returns the first groups of the files whose footers show a value of `amount` or more."""
    files = {index for index, file in enumerate(manifest.files) if file.extremes.get(column, (0, 0))[1] >= amount}
    groups = [group for group in unread if group.file in files]
    rows_so_far = np.cumsum([group.rows for group in groups])
    return groups[: int(np.searchsorted(rows_so_far, _ROWS_FOR_A_HUGE_AMOUNT)) + 1]


def _spread_rows(groups: list[Piece], rows: int) -> list[Piece]:
    """Returns evenly spread groups that hold about this many rows."""
    mean_rows = sum(group.rows for group in groups) / len(groups)
    return spread(groups, max(int(rows / mean_rows), 1))
