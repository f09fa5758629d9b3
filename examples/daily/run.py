"""Trains on each day in turn, and publishes the model only if it is no worse than the one that is served.

Usage: run.py JOB LOGS OUT. LOGS holds `dt=DATE` folders at any depth, and `OUT/current` is the served bundle.
"""

import fcntl
import json
import logging
import sys
from itertools import pairwise
from pathlib import Path

import funnelrank


def main(job: str, logs: Path, out: Path) -> None:
    days = sorted((marker.parent for marker in logs.glob("**/dt=*/_SUCCESS")), key=lambda day: day.name)
    if len(days) < 2:
        sys.exit(f"{logs}: needs two dt=DATE folders with a _SUCCESS file: one to train on, and one to judge on.")
    out.mkdir(parents=True, exist_ok=True)
    with open(out / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a second copy waits, and then finds nothing to do
        good, unlearnt = None, []
        for day, next_day in pairwise(days):
            here = out / day.name.removeprefix("dt=")
            unlearnt.append(day)
            if not (here / "decision.json").exists():
                release(job, unlearnt, next_day, here, good)
            decision = json.loads((here / "decision.json").read_text())
            print(here.name, "passed" if decision["passed"] else "refused", flush=True)
            for reason in decision.get("reasons", ()):
                print(f"  {reason}", file=sys.stderr)
            if decision["passed"]:
                good, unlearnt = here, []
        point(out / "current", good / "bundle")


def release(job: str, days: list[Path], next_day: Path, here: Path, good: Path | None) -> None:
    """Each step can be done again. The decision is written last, so a day that has one is whole."""
    run = here / "run"
    keys = {"run.dir": run, "data.train": days, "data.valid": 0.1} | ({"run.warm_start": good / "run"} if good else {})
    funnelrank.train(job, [f"{key}={json.dumps(value, default=str)}" for key, value in keys.items()])
    funnelrank.fuse(run)  # on the tenth that was held out, so the next day's rows are new to both models
    funnelrank.report(run, out=here / "report.html")
    (here / "metrics.json").write_text(json.dumps(funnelrank.evaluate(run, next_day, served=True), indent=2))
    decision = funnelrank.compare(good / "bundle", run, next_day) if good else {"passed": True}
    if decision["passed"]:
        funnelrank.export(run, out=here / "bundle")
    (here / "decision.draft").write_text(json.dumps(decision, indent=2))
    (here / "decision.draft").replace(here / "decision.json")


def point(link: Path, bundle: Path) -> None:
    """One rename, so that a server finds the old bundle or the new one, and never neither."""
    draft = link.with_suffix(".draft")
    draft.unlink(missing_ok=True)
    draft.symlink_to(bundle.relative_to(link.parent))
    draft.replace(link)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    logging.basicConfig(format="%(message)s")
    try:
        main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]).resolve())
    except funnelrank.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
