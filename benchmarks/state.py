"""Scoring from ids beside scoring with the features supplied, and how fast one worker takes in events, on each store.

The log is a feed with a row for each shown item. Its recipe has the default counters, list features, a join, clicks
from a table and a history. Each pair of a user and an item is a key, so the store has over a million.
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import funnelrank
from benchmarks.race import command_line
from benchmarks.record import record
from funnelrank.recipe.state.source import open_store
from funnelrank.recipe.state.store import all_keys
from tests.servers.valkey import valkey

USERS, ITEMS, CANDIDATES, BODY_ROWS = 100_000, 5000, 100, 1000
START, DAYS = np.datetime64("2026-05-01", "s"), 10
END = START + DAYS * 86_400 - 20 * 3600
EVENTS_A_SECOND = 100  # by the posted rows' own times
_TRAINING_DAY = "2026-05-03"


def feed(times: np.ndarray, seed: int) -> tuple[pa.Table, pa.Table]:
    """Returns events at these times, in requests of ten, and their clicks."""
    random = np.random.default_rng(seed)
    requests = np.arange(len(times)) // 10
    columns = {
        "request_id": requests,
        "time": times[requests * 10],
        "user_id": random.integers(USERS, size=len(times))[requests],
        "item_id": random.integers(ITEMS, size=len(times)),
    }
    events = pa.table(columns)
    return events, events.filter(random.random(len(times)) < 0.05).drop_columns("request_id")


def prepared(folder: Path, rows: int) -> None:
    """Writes `logs` and `bundle` in the folder."""
    events, clicks = feed(START + np.arange(rows) * (END - START) // rows, seed=0)
    items = pa.table({"item_id": range(ITEMS), "price": np.arange(ITEMS) / 7, "section": np.arange(ITEMS) % 20})
    for name, table in {"events": events, "clicks": clicks, "items": items}.items():
        pq.write_table(table, folder / f"{name}.parquet")
    click = {"table": str(folder / "clicks.parquet"), "by": ["user_id", "item_id"], "time": "time", "within": "30m"}
    recipe = {
        "events": {"path": str(folder / "events.parquet"), "precision": "1s"},
        "time": "time",
        "user": "user_id",
        "item": "item_id",
        "join": {"table": str(folder / "items.parquet"), "by": "item_id"},
        "outcomes": {"click": click},
        "histories": {"clicked": {"of": "item_id", "by": "user_id", "when": "click"}},
        "list_features": True,
        "split": {},
        "out": str(folder / "logs"),
    }
    funnelrank.prepare(recipe)
    job = yaml.safe_load(funnelrank.init(folder / f"logs/train/dt={_TRAINING_DAY}", labels=["click"]))
    funnelrank.train(job, {"run.dir": str(folder / "run"), "train.epochs": 1})
    funnelrank.export(folder / "run", out=folder / "bundle")


@contextmanager
def server(bundle: Path, *options: Any) -> Iterator[Callable[[str, bytes], None]]:
    """Yields a function that posts a body to a server of one worker."""
    command = [sys.executable, "-m", "funnelrank", "serve", bundle, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ports = (re.search(r"Listening on .*:(\d+)", line) for line in process.stderr)
            with closing(HTTPConnection("127.0.0.1", int(next(filter(None, ports))[1]))) as connection:

                def post(path: str, body: bytes) -> None:
                    connection.request("POST", path, body)
                    response = connection.getresponse()
                    answer = response.read()
                    assert response.status == 200, answer

                yield post
        finally:
            process.terminate()


def race(supplied: list[Callable[[], object]], from_ids: list[Callable[[], object]]) -> dict[str, float]:
    """Returns the median milliseconds of each kind of call. They take turns."""
    times: dict[str, list[float]] = {"supplied_ms": [], "from_ids_ms": []}
    for calls in zip(supplied, from_ids, strict=True):
        for taken, call in zip(times.values(), calls, strict=True):
            started = time.perf_counter()
            call()
            taken.append(1000 * (time.perf_counter() - started))
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    medians["ratio"] = medians["from_ids_ms"] / medians["supplied_ms"]
    return {name: round(value, 2) for name, value in medians.items()}


def requests_at(moment: np.datetime64, count: int, items: int) -> list[dict[str, Any]]:
    random = np.random.default_rng(count)
    return [
        {
            "time": str(moment),
            "context": {"user_id": int(random.integers(USERS))},
            "candidates": [{"item_id": item} for item in random.choice(items, CANDIDATES, replace=False).tolist()],
        }
        for _ in range(count)
    ]


def bodies_of(events: pa.Table, clicks: pa.Table) -> list[bytes]:
    bodies = []
    for start in range(0, len(events), BODY_ROWS):
        share = slice(start * len(clicks) // len(events), (start + BODY_ROWS) * len(clicks) // len(events))
        rows = {"events": events[start : start + BODY_ROWS].to_pylist()}
        bodies.append(orjson.dumps(rows | {"outcomes": {"click": clicks[share].to_pylist()}}))
    return bodies


def measure(folder: Path, store: str, requests: int, posted_rows: int) -> dict[str, Any]:
    bundle, state = folder / "bundle", folder / "logs/state"
    started = time.perf_counter()
    funnelrank.load_state(state, store)
    figures: dict[str, Any] = {"load_seconds": round(time.perf_counter() - started, 1)}
    figures["keys"] = sum(map(len, all_keys(open_store(store))))
    source = {"state": store} if store.startswith("redis") else {"state": state, "store": store}
    scorer, plain_scorer = funnelrank.Scorer.load(bundle, **source), funnelrank.Scorer.load(bundle)

    def races(from_ids: list[dict[str, Any]]) -> dict[str, Any]:
        supplied = [scorer.explain(**request) for request in from_ids]
        assert scorer.score(**from_ids[0]) == plain_scorer.score(**supplied[0])
        in_python = race(
            [partial(plain_scorer.score, **request) for request in supplied],
            [partial(scorer.score, **request) for request in from_ids],
        )
        over_http = race(
            [partial(plain_post, "/score", orjson.dumps(request)) for request in supplied],
            [partial(post, "/score", orjson.dumps(request)) for request in from_ids],
        )
        return {"scorer": in_python, "server": over_http}

    with server(bundle) as plain_post, server(bundle, *(f"--{key}={value}" for key, value in source.items())) as post:
        figures |= races(requests_at(END, requests, ITEMS))
        events, clicks = feed(END + np.arange(posted_rows) // EVENTS_A_SECOND, seed=1)
        bodies = bodies_of(events, clicks)
        started = time.perf_counter()
        for body in bodies:
            post("/events", body)
        figures["rows_per_second"] = round(len(events) / (time.perf_counter() - started))

        # The worst case: each candidate has an event in every second of the last two minutes.
        busy_from = END + posted_rows // EVENTS_A_SECOND + 1
        events, clicks = feed(busy_from + np.arange(120 * CANDIDATES) // CANDIDATES, seed=2)
        events = events.set_column(3, "item_id", pa.array(np.arange(len(events)) % CANDIDATES))
        for body in bodies_of(events, clicks[:0]):
            post("/events", body)
        figures["busiest items"] = races(requests_at(busy_from + 120, requests, CANDIDATES))
    return figures


def main(arguments: list[str] | None = None) -> None:
    options = command_line(__doc__).parse_args(arguments)
    rows, requests, posted_rows = (20_000, 10, 2000) if options.toy else (1_000_000, 300, 30_000)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepared(folder, rows)
        figures = {"embedded": measure(folder, str(folder / "store.sqlite"), requests, posted_rows)}
        with valkey(folder / "valkey") as shared:
            figures["valkey"] = measure(folder, shared.url, requests, posted_rows)
    record("state", figures, options.out)


if __name__ == "__main__":
    main()
