"""Training from Parquet, beside the bare loop, its matrix products alone, and torch-rechub.

The rivals have no counts, so ours has them only where it says so. Each run has a process of its own.
Ours is measured by its summary.json. `--against` adds another checkout.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import funnelrank
from benchmarks import workloads
from benchmarks.race import DEVICE, command_line, in_a_new_process, race, standings, steps_per_second
from benchmarks.record import record
from benchmarks.workloads import JobDict
from funnelrank.features.batch import Batch

_MOST_STEPS_OF_A_RIVAL = 80
_RECHUB_STEPS = 4


def ours(job: JobDict, *overrides: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as run:
        began = time.time()
        summary = funnelrank.train(job, [f"run.dir={run}", "model.counts=false", *overrides])
        lines = Path(run, "metrics.jsonl").read_text().splitlines()
        paused = sum(json.loads(lines[-1])["pause_seconds"].values())
        last_step_at = min(file.stat().st_mtime for file in Path(run, "checkpoints").rglob("*"))
    shares = {phase: each / summary["seconds"] for phase, each in summary["phase_seconds"].items()}
    return {
        "rate": summary["rows_per_second"],
        "seconds_to_start": last_step_at - began - summary["seconds"] - paused,
        **{f"share_{phase}": share for phase, share in shares.items()},
    }


def checkout(folder: Path, job: JobDict, *overrides: str) -> dict[str, Any]:
    """The package that is in another folder."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "job.json")).write_text(json.dumps(job))
        command = [sys.executable, "-m", "funnelrank", "train", str(file), f"run.dir={scratch}/run", *overrides]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True)
    return {"rate": json.loads(done.stdout)["rows_per_second"]}


def by_hand(job: JobDict, kind: str) -> dict[str, Any]:
    from benchmarks import bare

    loaded, encoding = workloads.fitted(job)
    size = loaded.train.batch_size
    batches = workloads.in_memory(loaded, encoding, loaded.data.train, size, _MOST_STEPS_OF_A_RIVAL)
    steps = len(batches) if kind != "products_alone" else -(-len(batches) // 4)
    return {"rate": size * steps_per_second(getattr(bare, kind)(encoding, batches), steps)}


def rechub(job: JobDict) -> dict[str, Any]:
    from benchmarks.rechub import Rechub

    loaded, encoding = workloads.fitted(job)
    size = loaded.train.batch_size
    batch = Batch.join(workloads.in_memory(loaded, encoding, loaded.data.train, size, _RECHUB_STEPS))
    rival = Rechub(encoding, len(loaded.tasks), size)
    loader = rival.loader(batch)
    return {"rate": len(batch) * steps_per_second(lambda _: rival.train_an_epoch(loader), 1)}


def with_peak_memory(contender: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    figures = contender(*arguments)
    peak = max(resource.getrusage(each).ru_maxrss for each in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return figures | {"peak_mib": peak / 2**10}


def compare(contenders: dict[str, tuple[Any, ...]], rounds: int) -> dict[str, Any]:
    runs = race({name: partial(in_a_new_process, with_peak_memory, *each) for name, each in contenders.items()}, rounds)
    figures = standings({name: [run.pop("rate") for run in each] for name, each in runs.items()}, next(iter(runs)))
    return {
        name: figures[name] | {key: round(np.median([run[key] for run in each]), 3) for key in each[0]}
        for name, each in runs.items()
    }


def everyone(job: JobDict) -> dict[str, tuple[Any, ...]]:
    return {
        "bare loop": (by_hand, job, "bare_loop"),
        "funnelrank": (ours, job),
        "funnelrank, with counts": (ours, job, "model.counts=true"),
        "products alone": (by_hand, job, "products_alone"),
        "torch-rechub": (rechub, job),
    }


def on_criteo(job: JobDict) -> dict[str, tuple[Any, ...]]:
    contenders: dict[str, tuple[Any, ...]] = {"bare loop": (by_hand, job, "bare_loop"), "funnelrank": (ours, job)}
    if DEVICE.type == "cuda":
        contenders |= {
            "bare loop, captured": (by_hand, job, "captured_loop"),
            "funnelrank, eager": (ours, job, "train.capture=false"),
            "funnelrank, compiled": (ours, job, "train.compile=true"),
            "funnelrank, compiled, tf32": (ours, job, "train.compile=true", "train.precision=tf32"),
        }
    return contenders


def races(folder: Path, options: Any) -> Iterator[tuple[str, dict[str, tuple[Any, ...]], int]]:
    """Each one's name, its contenders, of which the first is the yardstick, and its rounds."""

    def against(job: JobDict, *overrides: str) -> dict[str, tuple[Any, ...]]:
        name = ", ".join([options.against.name, *overrides]) if options.against else ""
        return {name: (checkout, options.against, job, *overrides)} if name else {}

    if options.toy:
        yield "wide", everyone(workloads.wide(folder / "wide.parquet", 3, workloads.TOY_TABLES, 128)), 1
        yield "criteo", on_criteo(workloads.criteo(folder / "criteo", 256, workloads.TOY_TABLES)), 1
        return
    if "wide" in options.workloads:
        job = workloads.wide(folder / "wide.parquet", 80)
        yield "wide", everyone(job) | against(job), options.rounds
    if "kuairand" in options.workloads and workloads.REAL_DATA.is_dir():
        job = workloads.kuairand_with_a_history()
        yield "kuairand", everyone(job) | against(job), options.rounds
    if "tiny" in options.workloads:
        job = workloads.tiny(folder / "tiny.parquet", 4000)
        both = {"funnelrank, compiled": (ours, job, "train.compile=true"), "funnelrank": (ours, job)}
        yield "tiny", both | against(job) | against(job, "train.compile=true"), options.rounds
    for batch in (4096, 65_536) if "criteo" in options.workloads else ():
        rows = min(batch * 4096, 2**26) if DEVICE.type == "cuda" else 2**18
        job = workloads.criteo(folder / f"criteo-{batch}", rows)
        job["train"]["batch_size"] = batch
        yield f"criteo, batch {batch}", on_criteo(job) | against(job), options.rounds


def main(arguments: list[str] | None = None) -> None:
    parser = command_line(__doc__)
    parser.add_argument("workloads", nargs="*", default=["wide", "kuairand", "tiny", "criteo"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        figures = {name: compare(contenders, rounds) for name, contenders, rounds in races(Path(folder), options)}
    record("train", figures, options.out)


if __name__ == "__main__":
    main()
