"""The jobs that `init` drafts, against the examples. One seed is run."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import funnelrank
from benchmarks.quality import runs
from benchmarks.quality.trials import Result, Trial
from benchmarks.workloads import example
from funnelrank.job import syntax

_LABELS = {"kuairand": ["is_click", "is_like"], "census": ["income_50k", "marital_stat=Never married"]}


def trials(seed: int, toy: bool) -> Iterator[Trial]:
    for dataset in [] if seed else ["census"] if toy else _LABELS:
        for kind in ("example", "draft"):
            yield Trial(f"`init` on {dataset}, test AUC", kind, seed, partial(_trial, dataset, kind, toy))


def _trial(dataset: str, kind: str, toy: bool, folder: Path, seed: int) -> Result:
    logs = runs.real_logs(dataset, folder, toy)
    if kind == "example":
        job = runs.on(example(f"{dataset}/job"), logs, folder, seed)
    else:
        job = syntax.parse(funnelrank.init(logs["train"], labels=_LABELS[dataset]))
        features = {name: each for name, each in job["features"].items() if name != "education"}  # as the paper does
        job |= {"run": {"dir": str(folder / "run")}, "features": features}
    tasks = funnelrank.evaluate(runs.train(job), logs["test"])["tasks"].values()
    aucs = [each.get("joint_auc", each["auc"]) for each in tasks if "auc" in each]
    return {kind: dict(zip(_LABELS[dataset], aucs, strict=True))}
