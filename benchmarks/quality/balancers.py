"""Each loss balancer on KuaiRand's example, whose four tasks have losses of very different sizes."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import funnelrank
from benchmarks.quality import runs
from benchmarks.quality.trials import Result, Trial
from benchmarks.workloads import example
from funnelrank.trainer.balancers import BALANCERS

_NEAR_THE_BEST = 0.005
_SETTINGS = (
    "model={experts: 2, expert_layers: [64, 32], tower_layers: [16]}",
    "train.epochs=2",
    "train.validate={every_steps: 25, max_rows: 10000, patience: 100}",
)


def trials(seed: int, toy: bool) -> Iterator[Trial]:
    for kind in ["dwa"] if toy else BALANCERS:
        yield Trial("Balancers on KuaiRand", kind, seed, partial(_trial, kind, toy))


def _trial(kind: str, toy: bool, folder: Path, seed: int) -> Result:
    logs = runs.real_logs("kuairand", folder, toy)
    job = runs.on(example("kuairand/job"), logs, folder, seed)
    run = runs.train(job, *_SETTINGS, runs.NO_COUNTS, f"train.balance={kind}")
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    losses = {line["step"]: line["valid"]["loss"] for line in lines if "valid" in line}
    near = min(losses.values()) + _NEAR_THE_BEST * abs(min(losses.values()))
    tasks = funnelrank.evaluate(run, logs["test"])["tasks"]
    metrics = {
        "click AUC": tasks["click"]["auc"],
        "like AUC": tasks["like"]["auc"],
        "watch MAE, s": tasks["watch"]["mae"] / 1000,
        "completion MAE": tasks["completion"]["mae"],
        "steps to converge": min(step for step, loss in losses.items() if loss <= near),
    }
    return {f"`{kind}`": metrics}
