"""Permutation importance: what each metric loses when one feature's values are shuffled among the rows."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.evaluation.comparison import Comparison, Paired
from funnelrank.features.batch import Batch
from funnelrank.features.encoding import Encoding
from funnelrank.features.types.base import Encoded, LookedUp
from funnelrank.job.graph import TaskGraph
from funnelrank.runs.documents import Format

log = logging.getLogger(__name__)
IMPORTANCE = Format()
# The sign of a change for the worse.
_METRICS = {"auc": -1, "gauc": -1, "logloss": 1, "rmse": 1}


def measure_importance(
    graph: TaskGraph, encoding: Encoding, rows: Batch, predict: Callable[[Batch], dict[str, np.ndarray]]
) -> dict[str, Any]:
    """`predict` gives the output columns. A bias feature is served at one value, so it is left out."""
    order, intact = np.random.default_rng(0).permutation(len(rows)), predict(rows)
    features: dict[str, dict[str, Any]] = {}
    ranked = [feature for feature in encoding.features if feature.served is None]
    for at, feature in enumerate(ranked, 1):
        log.info('Permuting "%s" (%d of %d) in %s rows.', feature.name, at, len(ranked), f"{len(rows):,}")
        paired = Paired(rows, intact, predict(permuted(rows, encoding, feature.name, order)))
        tasks = Comparison(graph, graph.outputs, partial(iter, [paired])).result()["tasks"]
        table = feature.table if isinstance(feature, LookedUp) else None
        features[feature.name] = {
            "table": table,
            "table_bytes": encoding.table_bytes[table] if table else 0,
            "tasks": {name: _losses(changes) for name, changes in tasks.items()},
        }
    return {"rows": len(rows), "features": dict(sorted(features.items(), key=lambda each: -_weight(each[1]["tasks"])))}


def permuted(rows: Batch, encoding: Encoding, name: str, order: np.ndarray) -> Batch:
    """The rows, with one feature's values reordered by `order`. Features derived from it are computed again."""
    ids, numbers, lists = rows.ids.copy(), rows.numbers.copy(), dict(rows.lists)
    if name in rows.singles:
        ids[rows.singles[name]] = ids[rows.singles[name], order]
    if name in lists:
        lists[name] = lists[name].take(order)
    if (columns := encoding.value_columns.get(name)) is not None:
        numbers[columns] = numbers[columns, order]
    values = {each: numbers[columns] for each, columns in encoding.value_columns.items()}
    singles = {each: Encoded(ids[at], values.get(each)) for each, at in rows.singles.items()}
    for feature in encoding.features:
        if feature.is_derived and feature.name != name:
            derived: Any = feature.encode(pa.record_batch({}), encoding.tables, singles).ids
            lists[feature.name] = derived
    return replace(rows, ids=ids, numbers=numbers, lists=lists)


def _losses(changes: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    losses = {}
    for key, change in changes.items():
        if (sign := _METRICS.get(key.removeprefix("joint_"))) and change["difference"] is not None:
            interval = change["interval"] and sorted(sign * end + 0.0 for end in change["interval"])
            losses[key] = {"value": change["old"], "loss": sign * change["difference"] + 0.0, "interval": interval}
    return losses


def _weight(tasks: Mapping[str, Mapping[str, Any]]) -> float:
    """The sum of the relative increases in the tasks' errors."""
    errors = (losses.get("logloss") or losses.get("rmse") for losses in tasks.values())
    return sum(each["loss"] / each["value"] for each in errors if each and each["value"])
