"""Tables of metrics."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from funnelrank.cli.printing import as_line, as_table, cell

Line = tuple[list[str], dict[str, Any]]
_ERRORS = ("logloss", "mae", "rmse", "calibration")


def each_slice(result: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yields the overall result and then each slice, after printing the slice's heading."""
    yield result
    for part in result.get("slices", ()):
        as_line(f"\n{result['by']} = {json.dumps(part['value'], ensure_ascii=False)}: {part['rows']:,} rows")
        yield part


def as_metrics(result: Mapping[str, Any], at: Sequence[int] = ()) -> None:
    """Recall and the hit rate are shown for a K that was asked for."""
    top = [f"{name}@{each}" for name in ("ndcg", "recall", "hit") for each in sorted(set(at))] or ["ndcg@10"]
    columns = ["rows", "auc", "gauc", *top, "mrr", *_ERRORS]
    for part in each_slice(result):
        _as_lines(["task"], list(_lines(part)), columns)
    for column, parts in result.get("seen", {}).items():
        if not (rows := parts["seen"]["rows"] + parts["unseen"]["rows"]):
            continue
        sample = f", in a sample of {rows:,}" if parts["sampled"] < 1 else ""
        unseen = parts["unseen"]["rows"] / rows
        as_line(f"\n{unseen:.1%} of the rows have a value of {column} that training did not see{sample}.")
        if parts["seen"]["rows"] and parts["unseen"]["rows"]:
            pairs = zip(_lines(parts["seen"], "seen"), _lines(parts["unseen"], "unseen"), strict=True)
            _as_lines(["task", column], [line for pair in pairs for line in pair], columns)


def _lines(result: Mapping[str, Any], *more: str) -> Iterator[Line]:
    for section, title in (("tasks", "{}"), ("score", "score for {}")):
        for name, metrics in result.get(section, {}).items():
            for prefix, suffix in (("", ""), ("joint_", " (joint)")):
                if prefix + "rows" in metrics:
                    found = {key.removeprefix(prefix): each for key, each in metrics.items() if key.startswith(prefix)}
                    yield [title.format(name) + suffix, *more], found


def _as_lines(headings: list[str], lines: list[Line], columns: list[str]) -> None:
    shown = [
        key for key in columns if any(line.get(key) is not None or (key == "auc" and key in line) for _, line in lines)
    ]
    cells = [[*names, *(cell(line[key]) if key in line else "" for key in shown)] for names, line in lines]
    as_table([*headings, *shown], cells, names=len(headings))


def as_baseline(result: Mapping[str, Any], at: Sequence[int]) -> None:
    if "item" in result:
        as_line(f"The smoothed mean of each {result['item']}:")
    as_metrics(result, at)
    if not (funnel := result.get("funnel")):
        return
    task = funnel["task"]
    as_line(f"\nA single model for {task}. Sampled negatives per positive, and AUCs on the validation rows:")
    lines = []
    for point in funnel["grid"]:
        ratios = (f"{ratio:,.1f}" for ratio in point["ratios"].values())
        mark = "chosen" if point["ratios"] == funnel["ratios"] else ""
        lines.append([*ratios, cell(point["auc"]), cell(point["joint_auc"]), mark])
    as_table([*funnel["ratios"], "auc", "joint_auc", ""], lines, names=0)
    as_line("\nThe chosen model, on the same rows as the first table:")
    rows = {key: result["tasks"][task][key] for key in ("rows", "joint_rows")}
    as_metrics({"tasks": {task: rows | funnel}})


def as_fusion(result: Mapping[str, Any]) -> None:
    score, weights = result["score"], result["weights"]
    if curve := result["curve"]:
        as_line(f"The best of {len(curve)} sets of weights, on {result['fitted_rows']:,} rows:")
        points = [
            [
                *(f"{weight:.3f}" for weight in point["weights"].values()),
                *map(cell, [*point["metrics"].values(), point["mean"]]),
                "chosen" if point["weights"] == weights else "",
            ]
            for point in sorted(curve, key=lambda point: (point["weights"] != weights, -point["mean"]))[:5]
        ]
        as_table([*weights, *score["metrics"], "mean", ""], points)
        as_line("")
    as_line(f"score = {_formula(score, weights)}\n\nOn the {result['measured_rows']:,} rows that it was not fitted on:")
    as_table(["", *score["metrics"]], [[name, *map(cell, aucs.values())] for name, aucs in result["measured"].items()])
    if calibration := result["calibration"]:
        as_line("\nCalibration (mean prediction / mean label) on those rows:")
        as_table(["task", "before", "after"], [[name, *map(cell, each.values())] for name, each in calibration.items()])


def _formula(score: Mapping[str, Any], weights: Mapping[str, float]) -> str:
    if score["kind"] == "model":
        label = " + ".join(f"{grade:g} * {task}" for task, grade in score["label"].items())
        return f"trees over {', '.join([*score['predictions'], *score.get('side', [])])}, fitted to {label}"
    if score["kind"] == "blend":
        return " + ".join(f"{weight:.3g} * {name}" for name, weight in weights.items())
    return " * ".join(f"{name}^{power:.3g}" for name, power in weights.items())
