"""How `wide`'s speed changes with workers, rows and table size; and an estimate, from its bytes, for many GPUs."""

import os
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.race import DEVICE, command_line, in_a_new_process, race, standings
from benchmarks.record import record
from benchmarks.workloads import JobDict
from funnelrank.models.ranker import Ranker

# What the estimate assumes of a GPU, and of its links inside a node of eight and between nodes.
_FLOPS, _LEAST_STEP_SECONDS = 20e12, 0.005
_LINK_BYTES_PER_SECOND = {8: 100e9, 64: 12.5e9}


def on_cores(job: JobDict, workers: int) -> dict[str, Any]:
    """A core for each worker. Nothing else uses loopback in an idle machine, so its counter has their bytes."""
    if DEVICE.type == "cpu":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:workers])
    before = _loopback_bytes()
    summary = workloads.trained(job, f"launch.workers={workers}", "launch.cpus_per_worker=1")
    return summary | {"bytes": _loopback_bytes() - before}


def _loopback_bytes() -> int:
    return int(re.findall(r"\blo:\s*(\d+)", Path("/proc/net/dev").read_text())[0])


def workers(job: JobDict, rounds: int) -> dict[str, Any]:
    counts = (1, 2) if DEVICE.type == "cpu" or torch.cuda.device_count() > 1 else (1,)
    runs = race({str(count): partial(in_a_new_process, on_cores, job, count) for count in counts}, rounds)
    figures = standings({name: [run["rows_per_second"] for run in each] for name, each in runs.items()}, "1")
    for name, each in runs.items():
        figures[name]["loopback_bytes_in_a_step"] = min(run["bytes"] // run["steps"] for run in each)
        shares = [run["phase_seconds"]["exchange"] / run["seconds"] for run in each]
        figures[name]["share_exchange"] = round(np.median(shares), 3)
    return figures


def sent_by_a_worker(job: JobDict, count: int, rows: int) -> tuple[float, int]:
    """Bytes in a step with table-wise tables and `rows` for each worker, and the dense model's parameters."""
    loaded, encoding = workloads.fitted(job)
    parameters = sum(map(torch.numel, Ranker(loaded, encoding).parameters()))
    for_a_row = sum(16 + 2 * 4 * table.dim for table in encoding.tables.values())  # id, length, vector and gradient
    return (count - 1) / count * (rows * for_a_row + 2 * 4 * parameters), parameters


def estimate(job: JobDict) -> dict[str, Any]:
    """Not measured. Every GPU has a whole batch, and no exchange is hidden behind the arithmetic."""
    rows, figures = job["train"]["batch_size"], {}
    for count, bandwidth in _LINK_BYTES_PER_SECOND.items():
        sent, parameters = sent_by_a_worker(job, count, rows)
        alone = max(6 * parameters * rows / _FLOPS, _LEAST_STEP_SECONDS)
        speed_up = count * alone / (alone + sent / bandwidth)
        figures[f"{count} GPUs"] = {"bytes_sent_by_each": round(sent), "times_one_gpu": round(speed_up, 1)}
    return figures | {"bytes_expected_of_two_workers": round(2 * sent_by_a_worker(job, 2, rows // 2)[0])}


def growth(jobs: dict[str, JobDict], rounds: int) -> dict[str, Any]:
    """The seconds of a run's steps, as its summary counts them."""
    runs = race({name: partial(workloads.trained, job) for name, job in jobs.items()}, rounds)
    seconds = {name: np.median([run["seconds"] for run in each]) for name, each in runs.items()}
    return {
        name: {"seconds": round(each, 2), "ratio": round(each / seconds["base"], 2)} for name, each in seconds.items()
    }


def main(arguments: list[str] | None = None) -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args(arguments)
    tables, batch, steps = (workloads.TOY_TABLES, 128, 2) if options.toy else (workloads.WIDE_TABLES, 4096, 20)
    rounds = 1 if options.toy else options.rounds
    with tempfile.TemporaryDirectory() as folder:
        wide = partial(workloads.wide, batch=batch)
        job = wide(Path(folder, "workers.parquet"), 2 * steps, tables)
        sizes = {
            "base": wide(Path(folder, "base.parquet"), steps, tables),
            "ten times the rows": wide(Path(folder, "rows.parquet"), 10 * steps, tables),
            "ten times the table rows": wide(Path(folder, "tables.parquet"), steps, [10 * each for each in tables]),
        }
        figures = {"workers": workers(job, rounds), "estimate": estimate(job), "growth": growth(sizes, min(rounds, 3))}
    record("scaling", figures, options.out)


if __name__ == "__main__":
    main()
