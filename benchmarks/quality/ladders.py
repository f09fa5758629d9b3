"""Each rung of examples/feed and examples/sales, for two epochs, and then the last one fused. Scores are as served."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

import funnelrank
from benchmarks.quality import runs
from benchmarks.quality.trials import Result, Trial
from benchmarks.workloads import EXAMPLES, example

_ROWS = (100_000, 15_000, 40_000)
_LABELS = {"feed": ("click", "watch_ms", "duration_ms"), "sales": ("connect", "handover", "relevance_handover")}
_FUSION = {
    "feed": "score={kind: product, powers: {pred_click: 1, pred_watch: 1, pred_completion: 1}}",
    "sales": "score={}",
}


def trials(seed: int, toy: bool) -> Iterator[Trial]:
    for ladder in _LABELS:
        rungs = sorted(file.stem for file in (EXAMPLES / ladder).glob("*.yaml"))
        for rung in rungs[-1:] if toy else rungs:
            run = partial(_trial, ladder, rung, rung == rungs[-1], toy)
            yield Trial(f"Simulated {ladder}", rung, seed, run)


def _trial(ladder: str, rung: str, is_last: bool, toy: bool, folder: Path, seed: int) -> Result:
    logs = runs.simulated_logs(ladder, folder, [1000] * 3 if toy else _ROWS, seed)
    job, name = runs.on(example(f"{ladder}/{rung}"), logs, folder, seed), f"`{rung}`"
    if rung.endswith("xgboost"):
        connect, handover = funnelrank.baseline(job, data=logs["test"])["tasks"].values()
        return {
            name: {"connect AUC": connect["auc"], "hand-over AUC": handover["auc"], "joint AUC": handover["joint_auc"]}
        }
    run = runs.train(job, "train.epochs=2", runs.NO_COUNTS)
    if is_last:
        funnelrank.fuse(run, logs["valid"], [_FUSION[ladder]])
    rows = runs.predict(run, logs["test"], *_LABELS[ladder])
    if ladder == "feed":
        return {name: _feed(rows)} | ({"fused": _top_tenth(rows, rows["score"])} if is_last else {})
    connect = {"connect AUC": roc_auc_score(rows["connect"], rows["pred_connect"])}
    result = {name: connect | _handover(rows, rows["pred_handover"], rows["pred_handover_joint"])}
    return result | ({"fused": _handover(rows, rows["score"], rows["score"])} if is_last else {})


def _feed(rows: runs.Columns) -> dict[str, float]:
    clicked, completion = rows["click"] == 1, (rows["watch_ms"] / rows["duration_ms"]).clip(0, 1)
    return {
        "click AUC": roc_auc_score(clicked, rows["pred_click"]),
        "watch MAE, s": float(np.abs(rows["pred_watch"] - rows["watch_ms"])[clicked].mean() / 1000),
        "completion MAE": float(np.abs(rows["pred_completion"] - completion)[clicked].mean()),
    } | _top_tenth(rows, rows["pred_click"])


def _top_tenth(rows: runs.Columns, score: np.ndarray) -> dict[str, float]:
    top = score >= np.quantile(score, 0.9)
    return {"top tenth: clicks": rows["click"][top].mean(), "top tenth: s watched": rows["watch_ms"][top].mean() / 1000}


def _handover(rows: runs.Columns, own: np.ndarray, joint: np.ndarray) -> dict[str, float]:
    connected = rows["connect"] == 1
    return {
        "hand-over AUC": roc_auc_score(rows["handover"][connected], own[connected]),
        "joint AUC": roc_auc_score(rows["handover"], joint),
        "Spearman with relevance": float(spearmanr(own, rows["relevance_handover"]).statistic),
    }
