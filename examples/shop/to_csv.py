"""Splits a simulated shop's daily log into the five CSV files that a real shop might have: to_csv.py LOG FOLDER."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

log, folder = pq.read_table(sys.argv[1]), Path(sys.argv[2])
rng = np.random.default_rng(0)


def wait(most_seconds: int) -> np.ndarray:
    return rng.integers(1, most_seconds, len(log)).astype("timedelta64[s]")


def distinct(*columns: str) -> pa.Table:
    return log.group_by(columns, use_threads=False).aggregate([])


hour = log["dt"].to_numpy().astype("datetime64[s]") + log["hour"].to_numpy().astype("timedelta64[h]")
shown = hour + wait(3600)
clicked = shown + wait(60)
times = {"shown_at": shown, "clicked_at": clicked, "paid_at": clicked + wait(600)}
tags = pc.binary_join(log["tags"].cast(pa.list_(pa.string())), "|")
log = pa.table({name: log[name] for name in log.column_names} | times | {"tags": tags, "amount": log["spend"]})
log = log.sort_by("shown_at")

tables = {
    "impressions": log.select(["shown_at", "user_id", "item_id", "device", "discount"]),
    "users": distinct("user_id", "segment", "age"),
    "items": distinct("item_id", "category", "tags", "price", "rating"),
    "clicks": log.filter(pc.field("click") == 1).select(["clicked_at", "user_id", "item_id"]),
    "orders": log.filter(pc.field("conversion") == 1).select(["paid_at", "user_id", "item_id", "amount"]),
}
folder.mkdir(parents=True, exist_ok=True)
for name, table in tables.items():
    csv.write_csv(table, folder / f"{name}.csv")
