"""What `run.forget_after` costs a chain of daily warm starts, each of which is judged on the next day.

python -m benchmarks.quality.forgetting
"""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import funnelrank
from benchmarks.workloads import REAL_DATA, JobDict
from funnelrank.job import syntax

_JOB = Path(__file__).parents[2] / "examples" / "kuairand" / "job.yaml"
_JUDGED_DAYS = 5


def last_aucs(job: JobDict, days: Sequence[Path], folder: Path, forget_after: str | None) -> list[float]:
    """Trains on each day but the last, and returns the click AUC on each of the last few."""
    aucs = []
    for number, day in enumerate(days[:-1]):
        source = str(folder / str(number - 1)) if number else None
        run = {"dir": str(folder / str(number)), "warm_start": source, "forget_after": forget_after}
        funnelrank.train(job | {"run": run, "data": {"train": str(day)}, "train": {"epochs": 1}})
        if number >= len(days) - 1 - _JUDGED_DAYS:
            aucs.append(funnelrank.evaluate(run["dir"], days[number + 1])["tasks"]["click"]["auc"])
    return aucs


def main() -> None:
    job = syntax.parse(_JOB.read_text())
    days = sorted((REAL_DATA / "kuairand").glob("*/dt=*"), key=lambda day: day.name)
    with TemporaryDirectory() as temporary:
        for forget_after in (None, "7d", "3d", "1d"):
            aucs = last_aucs(job, days, Path(temporary) / str(forget_after), forget_after)
            print(f"forget_after {forget_after}: click AUC {np.mean(aucs):.4f}")


if __name__ == "__main__":
    main()
