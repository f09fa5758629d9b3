"""Saves and loads 1 GiB, on a disk and on S3: the memory that it takes, the checksums' cost, and the lease's beat.

The checksums' cost is an upper bound: the time to hash the same bytes on one thread, over the time of a save.
"""

import os
import re
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import xxhash

from benchmarks.race import command_line, in_a_new_process
from benchmarks.record import record
from funnelrank.checkpoint.loading import load
from funnelrank.checkpoint.saving import save
from funnelrank.embeddings.shards import whole
from funnelrank.runs.checkpoints import Checkpoints, Progress
from funnelrank.runs.lock import LOCK, locked
from funnelrank.storage import Location, locate
from tests.servers.s3 import seaweedfs
from tests.teams import lone_team


def _mebibytes(kind: str) -> float:
    return int(re.findall(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _cost(work: Callable[[], object]) -> tuple[float, float]:
    """Its seconds, and the memory at its peak."""
    Path("/proc/self/clear_refs").write_text("5")
    began = time.perf_counter()
    work()
    return time.perf_counter() - began, _mebibytes("VmHWM")


def _watch(lock: Location, done: threading.Event, changes: list[float]) -> None:
    seen = None
    while not done.wait(0.2):
        if (now := lock.read_bytes()) != seen:
            changes.append(time.perf_counter())
        seen = now


def measure(where: str, mebibytes: int, rounds: int) -> dict[str, Any]:
    table = torch.rand(mebibytes * 2**12, 64)
    shards, done, beats = [whole("table/id", table)], threading.Event(), [time.perf_counter()]
    with lone_team() as team:
        before = _mebibytes("VmRSS")
        with locked(locate(where), "taken") as folder:
            checkpoints, watcher = (
                Checkpoints(folder),
                threading.Thread(target=_watch, args=(folder / LOCK, done, beats)),
            )

            def saved(step: int) -> None:
                checkpoints.mark_whole(Progress(step), save(shards, checkpoints.folder(step), team))

            watcher.start()
            saves, hashes = [], []
            for step in range(1, rounds + 1):
                checkpoints.remove(step - 1)
                saves.append(_cost(partial(saved, step)))
                hashes.append(_cost(lambda: xxhash.xxh3_64(table.numpy()).digest())[0])
            done.set()
            watcher.join()
            gap = {
                "longest_wait_for_a_renewal_seconds": round(
                    np.diff([*beats[1:], time.perf_counter()]).max(initial=0), 1
                )
            }
        load_seconds, load_peak = _cost(partial(load, shards, checkpoints.folder(rounds), team))
    seconds = np.median([each for each, _ in saves])
    return {
        "save_seconds": round(seconds, 2),
        "save_extra_mib": round(max(peak for _, peak in saves) - before),
        "checksums_share_of_a_save": round(np.median(hashes) / seconds, 3),
        "load_seconds": round(load_seconds, 2),
        "load_extra_mib": round(load_peak - before),
    } | (gap if folder.is_remote else {})


def main(arguments: list[str] | None = None) -> None:
    options = command_line(__doc__).parse_args(arguments)
    size = (1, 1) if options.toy else (1024, 3)
    with tempfile.TemporaryDirectory() as folder, seaweedfs(Path(folder, "s3")) as s3, patch.dict(os.environ, s3.env):
        places = {"disk": f"{folder}/run", "s3": f"s3://{s3.bucket}/run"}
        figures = {name: in_a_new_process(measure, where, *size) for name, where in places.items()}
    record("saving", figures, options.out)


if __name__ == "__main__":
    main()
