"""`prepare` on one million events and on ten million, from CSV, with a join, two outcomes and a history."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import yaml

from benchmarks.race import command_line
from benchmarks.record import record

EVENTS, MEMORY = 1_000_000, "2GB"
EVENTS_FOR_A_USER, ITEMS, DAYS, ROWS_AT_ONCE = 500, 100_000, 30, 250_000
BY = ["user_id", "item_id"]
RECIPE = {
    "events": "impressions.csv",
    "time": "shown_at",
    "join": [{"table": "users.csv", "by": "user_id"}],
    "outcomes": {
        "click": {"table": "clicks.csv", "by": BY, "time": "at", "within": "30m"},
        "order": {"table": "orders.csv", "by": BY, "time": "at", "within": "1d", "sum": "amount"},
    },
    "histories": {"clicked": {"of": "item_id", "by": "user_id", "when": "click", "length": 50}},
    "out": "logs",
}


def _write_tables(folder: Path, events: int) -> None:
    """A fifth of the impressions are clicked, and a tenth of those ordered. They are in no order."""
    random, users = np.random.default_rng(0), events // EVENTS_FOR_A_USER
    ages = {"user_id": np.arange(users), "age": random.integers(18, 80, users)}
    pyarrow.csv.write_csv(pa.table(ages), folder / "users.csv")
    with ExitStack() as stack:
        files = [
            stack.enter_context((folder / f"{name}.csv").open("wb")) for name in ("impressions", "clicks", "orders")
        ]
        for start in range(0, events, rows := min(events, ROWS_AT_ONCE)):
            ids = {"user_id": random.integers(users, size=rows), "item_id": random.integers(ITEMS, size=rows)}
            shown = np.datetime64("2026-05-01T00:00:00") + random.integers(DAYS * 86_400, size=rows)
            price = random.integers(1, 10_000, rows) / 100
            tables = (
                pa.table({**ids, "shown_at": shown, "position": random.integers(20, size=rows), "price": price}),
                pa.table({**ids, "at": shown + random.integers(2000, size=rows)})[: rows // 5],
                pa.table({**ids, "at": shown + random.integers(90_000, size=rows), "amount": price})[: rows // 50],
            )
            for table, file in zip(tables, files, strict=True):
                pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=not start))


def _prepare(events: int, memory: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        _write_tables(Path(folder), events)
        Path(folder, "recipe.yaml").write_text(yaml.safe_dump(RECIPE | {"memory": memory}))
        command, start = [sys.executable, "-m", "funnelrank", "prepare", "recipe.yaml"], time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=sys.stderr).pid, 0)
        assert not status
        return {
            "events": events,
            "seconds": round(time.perf_counter() - start, 1),
            "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
            "peak_mb": round(usage.ru_maxrss * 1024 / 1e6),
        }


def main(arguments: list[str] | None = None) -> None:
    parser = command_line(__doc__)
    parser.add_argument("--memory", default=MEMORY, help="the recipe's `memory`")
    options = parser.parse_args(arguments)
    small, large = (_prepare(times * (1000 if options.toy else EVENTS), options.memory) for times in (1, 10))
    ratio = round(large["seconds"] / small["seconds"], 1)
    record("prepare", {"memory": options.memory, "small": small, "large": large, "ratio": ratio}, options.out)


if __name__ == "__main__":
    main()
