"""Tells Linux how to run a worker's threads. Only speed depends on it, so a sandbox may refuse."""

import os
from contextlib import suppress
from pathlib import Path

from funnelrank.stream.schedule import share


def take_own_cores(rank: int, workers: int, cores_each: int) -> None:
    """Shares out the cores, if there are enough. A waiting worker's messages then never queue behind another's work."""
    cores = sorted(os.sched_getaffinity(0))
    if workers * cores_each <= len(cores):
        mine = [cores[at] for at in share(len(cores), rank, workers)]
        for thread in threads():
            with suppress(OSError):
                os.sched_setaffinity(int(thread.name), mine)


def threads() -> list[Path]:
    return list(Path("/proc/self/task").glob("*"))
