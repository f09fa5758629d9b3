"""Shuffles a whole lane through a temporary file, in the memory of one window."""

import pickle
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from funnelrank.errors import Error
from funnelrank.features.batch import Batch
from funnelrank.stream.schedule import share
from funnelrank.stream.windows import Window, shuffled

_FEWEST_ROWS_IN_A_PART = 128
_GOLDEN = (5**0.5 - 1) / 2


def mixed(
    windows: Iterator[Window], count: int, start: int, random: Callable[[int], np.random.Generator]
) -> Iterator[Window]:
    """`count` new windows, from slot `start` on. Each has an equal part of every old one, which is a fair sample of it.

    Where that would make the parts tiny, a new window has a larger part of evenly spaced old ones.
    """
    offsets: list[list[int]] = [[] for _ in range(count)]
    sizes = [0] * count
    try:
        with tempfile.TemporaryFile(prefix="funnelrank-") as file:  # it is gone even if the process is killed
            for number, window in enumerate(windows):
                parts = min(max(len(window) // _FEWEST_ROWS_IN_A_PART, 1), count)
                for part in range(parts):
                    slots, to = share(len(window), part, parts), int((part + number * _GOLDEN % 1) * count / parts)
                    offsets[to].append(file.tell())
                    sizes[to] += len(slots)
                    pickle.dump(_compact(window.slice(slots.start, len(slots))), file)
            for number, size in enumerate(sizes):
                if size > start:
                    runs: list[Batch] = []
                    for offset in offsets[number]:
                        file.seek(offset)
                        runs += filter(None, [pickle.load(file)])
                    yield shuffled(runs, size, random(number)).slice(start, size - start)
                start = max(start - size, 0)
    except OSError as error:
        raise Error(
            f"data.train could not be shuffled through {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a "
            "disk with room for this worker's rows, or shuffle the log yourself and set data.shuffle_on_disk=false."
        ) from error


def _compact(window: Window) -> Batch | None:
    """Its rows. A slice of an Arrow array would be pickled with the whole array."""
    if not (rows := window.rows):
        return None
    return replace(rows, extras={name: pa.concat_arrays([each]) for name, each in rows.extras.items()})
