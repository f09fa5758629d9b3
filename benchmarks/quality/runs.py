"""Training and scoring, as every study does them."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pyarrow.parquet as pq

import funnelrank
from benchmarks.workloads import REAL_DATA, JobDict

Columns = dict[str, np.ndarray]
PARTS = ("train", "valid", "test")
NO_COUNTS = "model.counts=false"
"""For the studies of published methods, which have none."""


def real_logs(dataset: str, folder: Path, toy: bool) -> dict[str, Path]:
    logs = {part: next((REAL_DATA / dataset).glob(f"{part}*")) for part in PARTS}
    for part in PARTS if toy else ():
        pq.write_table(pq.read_table(logs[part]).slice(0, 2000), folder / part)
        logs[part] = folder / part
    return logs


def simulated_logs(scenario: str, folder: Path, rows: Iterable[int], seed: int) -> dict[str, Path]:
    """Each seed has training rows of its own. The held-out rows are the same for all."""
    for part, count, draw in zip(PARTS, rows, (2 + seed, 0, 1), strict=True):
        funnelrank.simulate(scenario=scenario, rows=count, out=folder / part, seed=draw)
    return {part: folder / part for part in PARTS}


def on(job: JobDict, logs: dict[str, Path], folder: Path, seed: int) -> JobDict:
    """The job, on those logs, with a new run folder."""
    data = job.get("data", {}) | {part: str(logs[part]) for part in ("train", "valid")}
    return job | {"run": {"dir": mkdtemp(dir=folder), "seed": seed}, "data": data}


def train(job: JobDict, *overrides: str) -> Path:
    funnelrank.train(job, overrides)
    return Path(job["run"]["dir"])


def predict(run: Path, log: Path, *keep: str) -> Columns:
    funnelrank.predict(run, log, out=(out := run.with_suffix(".parquet")), keep=keep)
    table = pq.read_table(out)
    return {name: table[name].to_numpy() for name in table.column_names}
