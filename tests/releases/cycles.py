"""Small daily logs, and what a cycle leaves behind."""

import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa

import funnelrank
from tests.logs import funnel, write

JOB = {
    "features": {"user": {"type": "id", "buckets": 1000}, "colour": "category", "price": "number"},
    "tasks": {"click": {"label": "click"}, "buy": {"label": "buy", "given": "click", "method": "esmm"}},
    "model": {"embedding_dim": 8, "sharing": "bottom", "tower_layers": [8]},
    "train": {"batch_size": 128, "optimizer": {"lr": 0.01}},
}


def day(number):
    return str(date(2026, 1, 1) + timedelta(days=number - 1))


def add_day(logs, number, table=None, **columns):
    """Writes a day's partition. The `columns` replace or add to the table's, and a single value fills its column."""
    table = funnel(1500, number) if table is None else table
    filled = {name: values if np.ndim(values) else [values] * len(table) for name, values in columns.items()}
    table = pa.table(dict(zip(table.column_names, table.columns, strict=True)) | filled)
    write(table, Path(logs) / f"dt={day(number)}" / "a.parquet").with_name("_SUCCESS").touch()


def add_days(logs, first, last):
    for number in range(first, last + 1):
        add_day(logs, number)


def mixed_up(number):
    """A day with the usual rates, whose users have each other's ids."""
    table = funnel(3000, number)
    return table.set_column(1, "user", [table["user"].to_numpy() ^ 1])


def decisions(out):
    return {file.parent.name: json.loads(file.read_text()) for file in sorted(Path(out).glob("*/decision.json"))}


def statuses(result):
    return [decision["status"] for decision in result["decisions"]]


def bundle_id(bundle):
    return funnelrank.describe(bundle)["bundle"]["id"]


def size(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
