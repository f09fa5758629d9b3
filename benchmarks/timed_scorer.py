"""Times whichever funnelrank is on the path. It reads pickled lists of requests, and writes their milliseconds."""

import pickle
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import funnelrank


def milliseconds(score: Callable[..., object], requests: Sequence[Sequence[Any]]) -> list[float]:
    times = []
    for arguments in requests:
        start = time.perf_counter()
        score(*arguments)
        times.append(1000 * (time.perf_counter() - start))
    return times


if __name__ == "__main__":
    scorer = funnelrank.Scorer.load(sys.argv[1])
    while sys.stdin.buffer.peek(1):
        pickle.dump(milliseconds(scorer.score, pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.flush()
