"""Splits a simulated news log into the two CSV files that a real feed might have: to_csv.py LOG FOLDER."""

import sys
from pathlib import Path

import pyarrow.parquet as pq
from pyarrow import csv

log, folder = pq.read_table(sys.argv[1]).sort_by("time"), Path(sys.argv[2])
folder.mkdir(parents=True, exist_ok=True)
csv.write_csv(log.select(["request_id", "time", "user_id", "item_id", "click"]), folder / "shown.csv")
csv.write_csv(
    log.group_by(["item_id", "section", "published"], use_threads=False).aggregate([]), folder / "articles.csv"
)
