"""Tables of metrics."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from funnelrank.cli.printing import as_line, as_table, cell

_COLUMNS = ("rows", "auc", "gauc", "logloss", "mae", "rmse", "calibration")


def each_slice(result: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The whole, and then each slice, whose heading it prints."""
    yield result
    for part in result.get("slices", ()):
        as_line(f"\n{result['by']} = {json.dumps(part['value'], ensure_ascii=False)}: {part['rows']:,} rows")
        yield part


def as_metrics(result: Mapping[str, Any]) -> None:
    for part in each_slice(result):
        _as_tasks(part)


def _as_tasks(result: Mapping[str, Any]) -> None:
    lines = [
        (name + suffix, {key: metrics[prefix + key] for key in _COLUMNS if prefix + key in metrics})
        for name, metrics in result["tasks"].items()
        for prefix, suffix in (("", ""), ("joint_", " (joint)"))
        if prefix + "rows" in metrics
    ]
    shown = [
        key for key in _COLUMNS if any(line.get(key) is not None or (key == "auc" and key in line) for _, line in lines)
    ]
    cells = [[name, *(cell(line[key]) if key in line else "" for key in shown)] for name, line in lines]
    as_table(["task", *shown], cells)


def as_baseline(result: Mapping[str, Any]) -> None:
    as_metrics(result)
    if not (funnel := result.get("funnel")):
        return
    task = funnel["task"]
    as_line(f"\nOne model for {task}. Negatives for each positive, and AUCs on the rows that chose:")
    lines = []
    for point in funnel["grid"]:
        ratios = (f"{ratio:,.1f}" for ratio in point["ratios"].values())
        mark = "chosen" if point["ratios"] == funnel["ratios"] else ""
        lines.append([*ratios, cell(point["auc"]), cell(point["joint_auc"]), mark])
    as_table([*funnel["ratios"], "auc", "joint_auc", ""], lines, names=0)
    as_line("\nThe chosen model, on the measured rows:")
    rows = {key: result["tasks"][task][key] for key in ("rows", "joint_rows")}
    as_metrics({"tasks": {task: rows | funnel}})


def as_fusion(result: Mapping[str, Any]) -> None:
    score, weights = result["score"], result["weights"]
    if result["curve"]:
        as_line(f"The search, on {result['fitted_rows']:,} rows:")
        points = [
            [
                *(f"{weight:.3f}" for weight in point["weights"].values()),
                *map(cell, [*point["metrics"].values(), point["mean"]]),
                "chosen" if point["weights"] == weights else "",
            ]
            for point in result["curve"]
        ]
        as_table([*weights, *score["metrics"], "mean", ""], points)
        as_line("")
    as_line(f"score = {_formula(score, weights)}\n\nOn the {result['measured_rows']:,} rows that it was not fitted on:")
    as_table(["", *score["metrics"]], [[name, *map(cell, aucs.values())] for name, aucs in result["measured"].items()])
    if calibration := result["calibration"]:
        as_line("\nMean prediction over mean label, on those rows:")
        as_table(["task", "before", "after"], [[name, *map(cell, each.values())] for name, each in calibration.items()])


def _formula(score: Mapping[str, Any], weights: Mapping[str, float]) -> str:
    if score["kind"] == "model":
        label = " + ".join(f"{grade:g} * {task}" for task, grade in score["label"].items())
        return f"trees over {', '.join([*score['predictions'], *score.get('side', [])])}, fitted to {label}"
    if score["kind"] == "blend":
        return " + ".join(f"{weight:.3g} * {name}" for name, weight in weights.items())
    return " * ".join(f"{name}^{power:.3g}" for name, power in weights.items())
