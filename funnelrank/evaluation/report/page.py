"""What the page says of a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2
from rich.filesize import decimal

from funnelrank.evaluation.report.charts import Bars, Chart, Point, Ranking, Table, chart, table
from funnelrank.job import syntax
from funnelrank.job.schema import Job

Line = Mapping[str, Any]
_HEADLINE = {"binary": "auc", "rate": "logloss", "amount": "rmse"}
_NEEDS_VALID = "These charts come from a validation, and the run has had none. Validation needs data.valid."
_NOT_LOGGED = "Nothing has been logged yet."
_MOST_FEATURES = 20
_BY_PART = ("rows", "auc", "gauc", "ndcg@10", "logloss", "rmse", "calibration")


@dataclass(frozen=True)
class Facts:
    """What a run folder holds, so far."""

    name: str
    job: Job
    lines: list[dict[str, Any]]
    summary: Mapping[str, Any] | None
    best_step: int | None
    fused: Mapping[str, Any] | None
    """What `fuse` stored."""
    importance: Mapping[str, Any] | None


@dataclass(frozen=True)
class _Section:
    title: str
    figures: list[Chart] | list[Bars] | list[Ranking] | list[Table]
    about: str
    when_empty: str


def render(facts: Facts) -> str:
    validated = [line for line in facts.lines if "valid" in line]
    shown = next((line for line in validated if line["step"] == facts.best_step), validated[-1] if validated else {})
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return template.render(
        facts=facts,
        last=facts.lines[-1] if facts.lines else {},
        shown=shown,
        job_text=syntax.dump(facts.job.resolved()),
        sections=_sections(facts, shown),
    )


def _sections(facts: Facts, shown: Line) -> list[_Section]:
    job, lines = facts.job, facts.lines
    curves, at_step = shown.get("curves", {}), f"On data.valid at step {shown.get('step', 0):,}."
    weights = {name: _over_steps(lines, "weight", name) for name in job.tasks}
    return [
        _Section("Learning curves", _learning(job, lines), "Training loss, and data.valid's metrics.", _NOT_LOGGED),
        _Section("ROC and calibration", _ranking(curves), at_step, _NEEDS_VALID),
        _Section(
            "Users and items that training did and did not see",
            _seen(shown.get("valid", {}).get("seen", {})),
            at_step,
            "These tables come from a validation. They need data.valid, and either data.group or an item id.",
        ),
        _importance(job, facts.importance),
        _Section(
            "Loss weights and gradient conflict",
            [*chart("Loss weights", "step", "weight", weights), *_conflict(lines)],
            "A negative cosine means that two tasks pull the embeddings in opposite directions.",
            _NOT_LOGGED,
        ),
        _Section(
            "Gate use",
            _gates(lines),
            "Each gate's mean weights on the last batch that was logged.",
            "This structure has no gates." if lines else _NOT_LOGGED,
        ),
        _Section(
            "The score",
            [table("The score, and each prediction alone", facts.fused["measured"])] if facts.fused else [],
            f"Measured on {facts.fused['measured_rows']:,} rows that the score was not fitted on."
            if facts.fused
            else "",
            "This run has no score. Run funnelrank fuse to make one.",
        ),
        _Section(
            "The score's weights",
            _search(facts.fused["curve"] or []) if facts.fused else [],
            _chosen(facts.fused) if facts.fused else "",
            "No weights have been searched for. funnelrank fuse searches for them when the score is a blend or a "
            "product.",
        ),
        _Section("Where the time went", _time(lines), "Measured on the first worker, excluding start-up.", _NOT_LOGGED),
    ]


def _over_steps(lines: list[dict[str, Any]], *path: str) -> list[Point]:
    def find(value: Any) -> Any:
        for key in path:
            value = (value or {}).get(key)
        return value

    return [(line["step"], find(line)) for line in lines]


def _learning(job: Job, lines: list[dict[str, Any]]) -> list[Chart]:
    charts = []
    for name, task in job.tasks.items():
        metric = _HEADLINE[task.kind]
        keys = [metric, f"joint_{metric}", *(("gauc", "ndcg@10") if task.kind == "binary" else ())]
        valid = {key: _over_steps(lines, "valid", "tasks", name, key) for key in keys}
        charts += chart(f"{name}: training", "step", "loss", {"loss": _over_steps(lines, "loss", name)})
        charts += chart(f"{name}: validation", "step", metric, valid)
    return charts


def _ranking(curves: Mapping[str, Mapping[str, list[Point]]]) -> list[Chart]:
    roc = {name: each.get("roc", []) for name, each in curves.items()}
    charts = chart("ROC", "false positive rate", "true positive rate", roc, diagonal=True)
    for name, each in curves.items():
        tenths = {"tenths of the rows": each["calibration"]}
        charts += chart(f"{name}: calibration", "mean prediction", "mean label", tenths, diagonal=True)
    return charts


def _seen(by_column: Mapping[str, Any]) -> list[Table]:
    tables = []
    for column, parts in by_column.items():
        seen, unseen = parts["seen"], parts["unseen"]
        lines = {
            f"{name}, {which}": {key: part["tasks"][name].get(key) for key in _BY_PART}
            for name in seen["tasks"]
            for which, part in (("seen", seen), ("unseen", unseen))
        }
        share = unseen["rows"] / max(seen["rows"] + unseen["rows"], 1)
        tables.append(table(f"{column}: new in {share:.1%} of the rows", lines))
    return tables


def _importance(job: Job, measured: Mapping[str, Any] | None) -> _Section:
    title = "Feature importance"
    if not measured:
        return _Section(title, [], "", "Importance has not been measured. Run funnelrank importance to measure it.")
    figures = []
    for name, task in job.tasks.items():
        metric, entries = _HEADLINE[task.kind], []
        for feature, each in measured["features"].items():
            if found := each["tasks"].get(name, {}).get(metric):
                reach = f" ± {found['interval'][1] - found['loss']:,.4f}" if found["interval"] else ""
                size = f" ({decimal(each['table_bytes'])})" if each["table"] else ""
                entries.append((feature + size, f"{found['loss']:,.4f}{reach}", found["loss"]))
        entries.sort(key=lambda entry: -entry[2])
        figures += [Ranking(f"{name}: {metric} lost", entries[:_MOST_FEATURES])] if entries else []
    about = (
        f"How much worse each metric gets when one feature is shuffled among {measured['rows']:,} rows, at step "
        f"{measured['step']:,}, with a 95% interval. Up to {_MOST_FEATURES} features are shown, each with the size of "
        "its table."
    )
    return _Section(title, figures, about, "No task had a labelled row in the data.")


def _conflict(lines: list[dict[str, Any]]) -> list[Chart]:
    series: dict[str, list[Point]] = {}
    for line in lines:
        for pair in line.get("cosines", []):
            series.setdefault(" and ".join(pair["tasks"]), []).append((line["step"], pair["cosine"]))
    return chart("Gradient conflict", "step", "cosine", series)


def _search(curve: list[dict[str, Any]]) -> list[Chart]:
    """Plots the metrics against each prediction's share of the weights.

    Of points with equal shares, the best is shown.
    """
    names, charts = list(curve[0]["weights"]) if curve else [], []
    for name in names[:1] if len(names) == 2 else names:
        best = {
            round(point["weights"][name] / sum(point["weights"].values()), 6): point["metrics"]
            | {"mean": point["mean"]}
            for point in sorted(curve, key=lambda point: point["mean"])
        }
        series = {key: [(share, best[share][key]) for share in sorted(best)] for key in [*curve[0]["metrics"], "mean"]}
        charts += chart(name, "share of the weights", "metric", series)
    return charts


def _chosen(fused: Mapping[str, Any]) -> str:
    weights = ", ".join(f"{name} {weight:.3g}" for name, weight in (fused["weights"] or {}).items())
    return f"Searched on {fused['fitted_rows']:,} rows, at step {fused['checkpoint']['step']:,}. Chosen: {weights}."


def _latest(lines: list[dict[str, Any]], key: str) -> Any:
    return next((line[key] for line in reversed(lines) if line.get(key)), None)


def _gates(lines: list[dict[str, Any]]) -> list[Bars]:
    return [Bars(label, gate["weights"]) for label, gate in (_latest(lines, "gates") or {}).items()]


def _time(lines: list[dict[str, Any]]) -> list[Bars]:
    parts = (_latest(lines, "phase_seconds") or {}) | (_latest(lines, "pause_seconds") or {})
    return [Bars(f"Up to step {lines[-1]['step']:,}", parts, " s")] if parts else []
