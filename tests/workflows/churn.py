"""Four days whose keys come and go, and the job of a chain that forgets them."""

import numpy as np

from funnelrank.runs.folder import RunFolder
from funnelrank.storage import locate
from tests.logs import small_job

FEATURES = {
    "user": {"type": "id", "buckets": 5003},
    "seen": {"type": "sequence", "table": "user"},
    "shop": {"type": "category"},
    "month": {"type": "category"},
    "slot": {"type": "category", "role": "bias", "serve_as": 0},
    "paths": {"type": "leaves", "task": "click", "trees": 3, "features": ["shop"]},
}
# The keys of each day. On the fourth, GONE has been idle for two days, and RESTING for one.
GONE, RESTING, STEADY, NEW = (np.arange(start, start + 110) for start in (0, 200, 400, 600))
DAYS = [np.r_[GONE, RESTING, STEADY], np.r_[RESTING, STEADY], STEADY, np.r_[STEADY, NEW]]
ONLY_IN_A_HISTORY = 999


def rows_of_keys(keys, day=0):
    keys = np.random.default_rng(day).permutation(keys.repeat(12))
    seen = [[ONLY_IN_A_HISTORY]] * len(keys)
    click = (np.random.default_rng(day + 10).random(len(keys)) < 0.3 + 0.3 * (keys % 3 == 0)).astype(int)
    return {"user": keys, "seen": seen, "shop": keys, "month": [day] * len(keys), "slot": keys, "click": click}


def job_of(folder, day, name=None, **run):
    run = {"dir": str(folder / (name or f"run{day}")), "forget_after": "2d", "counts_half_life": 1} | run
    if day:
        run.setdefault("warm_start", str(folder / f"run{day - 1}"))
    data = {"train": str(folder / f"{day}.parquet"), "group": "user"}
    tasks = {"click": {"label": "click"}}
    return small_job(folder, run=run, data=data, features=FEATURES, tasks=tasks, train={"batch_size": 512})


def encoding_of(run):
    return RunFolder(locate(run)).encoding()
