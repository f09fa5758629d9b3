"""Training from Parquet, beside the bare loop, its matrix products alone, and torch-rechub.

Each run has a process of its own. Ours is measured by its summary.json.
"""

import json
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import funnelrank
from benchmarks import workloads
from benchmarks.race import command_line, in_a_new_process, race, standings, steps_per_second
from benchmarks.record import record
from benchmarks.workloads import JobDict
from funnelrank.features.batch import collate
from funnelrank.features.encoding import Encoder

_MOST_STEPS_OF_A_RIVAL = 80
_RECHUB_STEPS = 4


def ours(job: JobDict, *overrides: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as run:
        began = time.time()
        summary = funnelrank.train(job, [f"run.dir={run}", *overrides])
        lines = Path(run, "metrics.jsonl").read_text().splitlines()
        paused = sum(json.loads(lines[-1])["pause_seconds"].values())
        last_step_at = min(file.stat().st_mtime for file in Path(run, "checkpoints").rglob("*"))
    shares = {phase: each / summary["seconds"] for phase, each in summary["phase_seconds"].items()}
    return {
        "rate": summary["rows_per_second"],
        "seconds_to_start": last_step_at - began - summary["seconds"] - paused,
        **{f"share_{phase}": share for phase, share in shares.items()},
    }


def by_hand(job: JobDict, kind: str) -> dict[str, Any]:
    from benchmarks import bare

    loaded, encoding = workloads.fitted(job)
    size = loaded.train.batch_size
    batches = workloads.in_memory(loaded, encoding, loaded.data.train, size)[:_MOST_STEPS_OF_A_RIVAL]
    steps = len(batches) if kind == "bare_loop" else -(-len(batches) // 4)
    return {"rate": size * steps_per_second(getattr(bare, kind)(encoding, batches), steps)}


def rechub(job: JobDict) -> dict[str, Any]:
    from benchmarks.rechub import Rechub

    loaded, encoding = workloads.fitted(job)
    size = loaded.train.batch_size
    first = [each.source for each in workloads.in_memory(loaded, encoding, loaded.data.train, size)[:_RECHUB_STEPS]]
    batch, rival = collate(first, Encoder(encoding, loaded.graph)), Rechub(encoding, len(loaded.tasks), size)
    loader = rival.loader(batch)
    return {"rate": batch.rows * steps_per_second(lambda _: rival.train_an_epoch(loader), 1)}


def with_peak_memory(contender: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    return contender(*arguments) | {"peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10}


def compare(contenders: dict[str, tuple[Any, ...]], rounds: int) -> dict[str, Any]:
    runs = race({name: partial(in_a_new_process, with_peak_memory, *each) for name, each in contenders.items()}, rounds)
    figures = standings({name: [run.pop("rate") for run in each] for name, each in runs.items()}, "bare loop")
    return {
        name: figures[name] | {key: round(np.median([run[key] for run in each]), 3) for key in each[0]}
        for name, each in runs.items()
    }


def everyone(job: JobDict) -> dict[str, tuple[Any, ...]]:
    return {
        "bare loop": (by_hand, job, "bare_loop"),
        "funnelrank": (ours, job),
        "products alone": (by_hand, job, "products_alone"),
        "torch-rechub": (rechub, job),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-steps", type=int, default=5000, help="of the long run, which is made once")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "wide.parquet")
        if options.toy:
            figures = {"wide": compare(everyone(workloads.wide(log, 3, workloads.TOY_TABLES, 128)), 1)}
        else:
            job = workloads.wide(log, 80)
            figures = {"wide": compare(everyone(job), options.rounds)}
            if workloads.REAL_DATA.is_dir():
                figures["kuairand"] = compare(everyone(workloads.kuairand_with_a_history()), options.rounds)
            if epochs := options.long_steps // 80:
                long = {"bare loop": (by_hand, job, "bare_loop"), "funnelrank": (ours, job, f"train.epochs={epochs}")}
                long["bare loop, afterwards"] = long["bare loop"]
                figures[f"wide, {80 * epochs} steps"] = compare(long, 1)
    record("train", figures, options.out)


if __name__ == "__main__":
    main()
