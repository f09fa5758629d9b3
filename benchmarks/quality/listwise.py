"""The listwise loss: on simulated requests, and on KuaiRand with a user's day as the request."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

import funnelrank
from benchmarks.quality import runs
from benchmarks.quality.trials import Result, Trial
from benchmarks.workloads import JobDict, example

_SEARCH = {
    "data": {"request": "request_id"},
    "features": dict.fromkeys(("user_id", "item_id"), "id")
    | dict.fromkeys(("segment", "category", "device"), "category")
    | dict.fromkeys(("match", "price"), "number"),
    "tasks": {"click": {"label": "click"}},
}
_SETTINGS = ("model={sharing: bottom, expert_layers: [64, 32], tower_layers: [16]}", "train.epochs=2")
_WEIGHTS = {"pointwise": 0, "`listwise: 1`": 1}


def trials(seed: int, toy: bool) -> Iterator[Trial]:
    yield Trial("Listwise on simulated requests", "all", seed, partial(_on_search, toy))
    if not toy:
        yield Trial("Listwise on KuaiRand", "all", seed, _on_kuairand)


def _on_search(toy: bool, folder: Path, seed: int) -> Result:
    logs = runs.simulated_logs("search", folder, [2000] * 3 if toy else [300_000, 30_000, 200_000], seed)
    return _compared(_SEARCH, logs, folder, seed)


def _on_kuairand(folder: Path, seed: int) -> Result:
    for part, path in runs.real_logs("kuairand", folder, toy=False).items():
        log = pq.read_table(path)
        key = pc.binary_join_element_wise(log["user_id"].cast("string"), log["dt"].cast("string"), "/")
        pq.write_table(log.append_column("user_day", key).sort_by("user_day"), folder / part)
    job = example("kuairand/job")
    job["data"]["request"] = "user_day"
    return _compared(job, {part: folder / part for part in runs.PARTS}, folder, seed)


def _compared(job: JobDict, logs: dict[str, Path], folder: Path, seed: int) -> Result:
    result: Result = {}
    for name, weight in _WEIGHTS.items():
        run = runs.train(runs.on(job, logs, folder, seed), *_SETTINGS, f"tasks.click.listwise={weight}")
        click = funnelrank.evaluate(run, logs["test"])["tasks"]["click"]
        plain = result.get("pointwise", {"NDCG@10": click["ndcg@10"]})
        result[name] = {
            "NDCG@10": click["ndcg@10"],
            "gain": click["ndcg@10"] - plain["NDCG@10"],
            "log loss": click["logloss"],
            "calibration": click["calibration"],
        }
    return result
