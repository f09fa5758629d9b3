"""The simulated shop of the guides as raw tables, with prices that change, and a model of its first days."""

import subprocess
import sys
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import yaml
from pyarrow import csv

import funnelrank
from tests.state.replay import RawTables, requests_in, whole_log

ROOT = Path(__file__).parents[2]
FIRST_DAY, CUT = datetime(2026, 1, 1), datetime(2026, 1, 6, 15)
BY = ["user_id", "item_id"]
RECIPE = {
    "events": "impressions",
    "time": "shown_at",
    "user": "user_id",
    "item": "item_id",
    "join": [
        {"table": "users", "by": "user_id"},
        {"table": "items", "by": "item_id", "as_of": False, "columns": ["category", "tags", "rating"]},
        {"table": "prices", "by": "item_id", "as_of": "changed_at"},
    ],
    "outcomes": {
        "click": {"table": "clicks", "by": BY, "time": "clicked_at", "within": "30m"},
        "order": {"table": "orders", "by": BY, "time": "paid_at", "within": "2h", "sum": "amount"},
    },
    "histories": {"clicked": {"of": "item_id", "by": "user_id", "when": "click", "length": 20}},
    "counters": ["category"],
    "split": {},
}


def trained_bundle(folder, log, labels):
    """Returns the bundle of `init`'s draft for a log, after one epoch."""
    job = yaml.safe_load(funnelrank.init(log / "train", labels=labels))
    job["run"]["dir"] = str(folder / "run")
    funnelrank.train(job, {"train.epochs": 1, "train.batch_size": 256})
    funnelrank.export(folder / "run", out=folder / "bundle")
    return folder / "bundle"


def predictions(bundle, log, time, start, stop=datetime.max):
    """Returns the rows of a period of the log, and what `predict` gives for them."""
    funnelrank.predict(bundle, log / "train", out=log.parent / "predicted.parquet")
    rows = whole_log(log)
    in_period = pc.and_(pc.greater_equal(rows[time], start), pc.less(rows[time], stop))
    return rows.filter(in_period).to_pylist(), pq.read_table(log.parent / "predicted.parquet").filter(in_period)


def raw_shop(folder, rows):
    funnelrank.simulate(out=folder / "simulated", rows=rows, days=7)
    subprocess.run([sys.executable, ROOT / "examples/shop/to_csv.py", folder / "simulated", folder], check=True)
    options = csv.ConvertOptions(strings_can_be_null=True)
    names = ("impressions", "users", "items", "clicks", "orders")
    tables = {name: csv.read_csv(folder / f"{name}.csv", convert_options=options) for name in names}
    firsts = tables["impressions"].group_by("item_id").aggregate([("shown_at", "min")])
    items = tables["items"].join(firsts, "item_id").rename_columns({"shown_at_min": "listed"}).sort_by("item_id")
    random = np.random.default_rng(0)
    prices = []
    for item in items.to_pylist():
        later = item["listed"] + timedelta(seconds=int(random.integers(1, 3 * 86_400)))
        for changed_at, share in ((item["listed"], 1), (later, 0.5)):
            prices.append({"item_id": item["item_id"], "changed_at": changed_at, "price": share * item["price"]})
    times = {"items": "listed", "prices": "changed_at", "impressions": "shown_at"}
    times |= {"clicks": "clicked_at", "orders": "paid_at"}
    places = {"impressions": ("events",), "clicks": ("outcomes", "click"), "orders": ("outcomes", "order")}
    return RawTables(RECIPE, tables | {"items": items, "prices": pa.Table.from_pylist(prices)}, times, places)


@dataclass(frozen=True)
class Shop:
    raw: RawTables
    bundle: Path
    state: Path
    """Of the days before `CUT`."""
    log: Path
    """Of all the days."""

    @classmethod
    def trained(cls, folder, rows):
        raw = raw_shop(folder, rows)
        first = raw.prepare(folder / "first", CUT)
        return cls(raw, trained_bundle(folder, first, ["click", "order"]), first / "state", raw.prepare(folder / "all"))

    def requests(self, start=CUT, stop=datetime.max):
        """Returns a period's requests with only what the events had, and the predictions for them."""
        rows, expected = predictions(self.bundle, self.log, "shown_at", start, stop)
        return requests_in(rows, "shown_at", None, ["user_id", "device"], ["item_id", "discount"]), expected
