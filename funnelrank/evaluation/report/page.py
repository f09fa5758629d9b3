"""What the page says of a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
from rich.filesize import decimal

from funnelrank.evaluation.report.charts import Bars, Chart, Point, RankedBars, TableFigure, chart, table
from funnelrank.job import syntax
from funnelrank.job.schema import Job

Line = Mapping[str, Any]
"""One line of the run's journal."""
_HEADLINE_METRIC = {"binary": "auc", "rate": "logloss", "amount": "rmse"}
_NEEDS_VALID = "These charts come from a validation, and the run has had none. Validation needs data.valid."
_NOT_LOGGED = "Nothing has been logged yet."
_MOST_FEATURES = 20
_SEEN_METRICS = ("rows", "auc", "gauc", "ndcg@10", "logloss", "rmse", "calibration")


@dataclass(frozen=True)
class RunFacts:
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
    figures: list[Chart] | list[Bars] | list[RankedBars] | list[TableFigure]
    about: str
    when_empty: str


@cache
def page_template(package: str) -> jinja2.Template:
    """Returns a package's `page.html`, which may import the macros of `shared.html`."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name, "") for name in (package, __package__)])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template("page.html")


def render(facts: RunFacts) -> str:
    """Returns the report as HTML."""
    shown = _shown_validation(facts)
    return page_template(__package__).render(
        facts=facts,
        last=facts.lines[-1] if facts.lines else {},
        shown=shown,
        job_text=syntax.dump(facts.job.resolved()),
        sections=_sections(facts, shown),
    )


def _shown_validation(facts: RunFacts) -> Line:
    """Returns the line of the best checkpoint's validation, or else of the last one, or else an empty line."""
    validated = [line for line in facts.lines if "valid" in line]
    for line in validated:
        if line["step"] == facts.best_step:
            return line
    return validated[-1] if validated else {}


def _sections(facts: RunFacts, shown: Line) -> list[_Section]:
    job, lines = facts.job, facts.lines
    at_step = f"On data.valid at step {shown.get('step', 0):,}."
    weights = {name: _over_steps(lines, "weight", name) for name in job.tasks}
    return [
        _Section(
            "Learning curves", _learning_charts(job, lines), "Training loss, and data.valid's metrics.", _NOT_LOGGED
        ),
        _Section("ROC and calibration", _roc_and_calibration_charts(shown.get("curves", {})), at_step, _NEEDS_VALID),
        _Section(
            "Users and items that training did and did not see",
            _seen_tables(shown.get("valid", {}).get("seen", {})),
            at_step,
            "These tables come from a validation. They need data.valid, and either data.group or an item id.",
        ),
        _importance_section(job, facts.importance),
        _Section(
            "Loss weights and gradient conflict",
            [*chart("Loss weights", "step", "weight", weights), *_conflict_chart(lines)],
            "A negative cosine means that two tasks pull the embeddings in opposite directions.",
            _NOT_LOGGED,
        ),
        _Section(
            "Gate use",
            _gate_bars(lines),
            "Each gate's mean weights on the last batch that was logged.",
            "This structure has no gates." if lines else _NOT_LOGGED,
        ),
        _score_section(facts.fused),
        _score_weights_section(facts.fused),
        _Section(
            "Where the time went", _time_bars(lines), "Measured on the first worker, excluding start-up.", _NOT_LOGGED
        ),
    ]


def _score_section(fused: Mapping[str, Any] | None) -> _Section:
    title = "The score"
    when_empty = "This run has no score. Run funnelrank fuse to make one."
    if not fused:
        return _Section(title, [], "", when_empty)
    figure = table("The score, and each prediction alone", fused["measured"])
    about = f"Measured on {fused['measured_rows']:,} rows that the score was not fitted on."
    return _Section(title, [figure], about, when_empty)


def _score_weights_section(fused: Mapping[str, Any] | None) -> _Section:
    title = "The score's weights"
    when_empty = (
        "No weights have been searched for. funnelrank fuse searches for them when score.kind is blend or product."
    )
    if not (fused and fused["curve"]):
        return _Section(title, [], "", when_empty)
    weights = ", ".join(f"{name} {weight:.3g}" for name, weight in (fused["weights"] or {}).items())
    about = f"Searched on {fused['fitted_rows']:,} rows, at step {fused['checkpoint']['step']:,}. Chosen: {weights}."
    return _Section(title, _weight_search_charts(fused["curve"]), about, when_empty)


def _over_steps(lines: list[dict[str, Any]], *path: str) -> list[Point]:
    """Returns each line's step, and its value under these nested keys, which is None where it has none."""

    def find(value: Any) -> Any:
        for key in path:
            value = (value or {}).get(key)
        return value

    return [(line["step"], find(line)) for line in lines]


def _learning_charts(job: Job, lines: list[dict[str, Any]]) -> list[Chart]:
    charts = []
    for name, task in job.tasks.items():
        metric = _HEADLINE_METRIC[task.kind]
        keys = [metric, f"joint_{metric}"]
        if task.kind == "binary":
            keys += ["gauc", "ndcg@10"]
        valid = {key: _over_steps(lines, "valid", "tasks", name, key) for key in keys}
        charts += chart(f"{name}: training", "step", "loss", {"loss": _over_steps(lines, "loss", name)})
        charts += chart(f"{name}: validation", "step", metric, valid)
    return charts


def _roc_and_calibration_charts(curves: Mapping[str, Mapping[str, list[Point]]]) -> list[Chart]:
    roc = {name: task_curves.get("roc", []) for name, task_curves in curves.items()}
    charts = chart("ROC", "false positive rate", "true positive rate", roc, diagonal=True)
    for name, task_curves in curves.items():
        tenths = {"tenths of the rows": task_curves["calibration"]}
        charts += chart(f"{name}: calibration", "mean prediction", "mean label", tenths, diagonal=True)
    return charts


def _seen_tables(by_column: Mapping[str, Any]) -> list[TableFigure]:
    tables = []
    for column, parts in by_column.items():
        seen, unseen = parts["seen"], parts["unseen"]
        lines = {}
        for name in seen["tasks"]:
            for part in ("seen", "unseen"):
                metrics = parts[part]["tasks"][name]
                lines[f"{name}, {part}"] = {key: metrics.get(key) for key in _SEEN_METRICS}
        share = unseen["rows"] / max(seen["rows"] + unseen["rows"], 1)
        tables.append(table(f"{column}: new in {share:.1%} of the rows", lines))
    return tables


def _importance_section(job: Job, measured: Mapping[str, Any] | None) -> _Section:
    title = "Feature importance"
    if not measured:
        return _Section(title, [], "", "Importance has not been measured. Run funnelrank importance to measure it.")
    figures = []
    for name, task in job.tasks.items():
        metric = _HEADLINE_METRIC[task.kind]
        entries = _importance_entries(measured["features"], name, metric)
        if entries:
            figures.append(RankedBars(f"{name}: {metric} lost", entries[:_MOST_FEATURES]))
    about = (
        f"How much worse each metric gets when one feature is shuffled among {measured['rows']:,} rows, at step "
        f"{measured['step']:,}, with a 95% interval. Up to {_MOST_FEATURES} features are shown, each with the size of "
        "its table."
    )
    return _Section(title, figures, about, "No task had a labelled row in the data.")


def _importance_entries(features: Mapping[str, Any], task: str, metric: str) -> list[tuple[str, str, float]]:
    """Returns a bar for what each feature's shuffling costs the task's metric, the longest first."""
    entries = []
    for name, feature in features.items():
        change = feature["tasks"].get(task, {}).get(metric)
        if change:
            half_width = f" ± {change['interval'][1] - change['loss']:,.4f}" if change["interval"] else ""
            size = f" ({decimal(feature['table_bytes'])})" if feature["table"] else ""
            entries.append((name + size, f"{change['loss']:,.4f}{half_width}", change["loss"]))
    return sorted(entries, key=lambda entry: -entry[2])


def _conflict_chart(lines: list[dict[str, Any]]) -> list[Chart]:
    series: dict[str, list[Point]] = {}
    for line in lines:
        for pair in line.get("cosines", []):
            series.setdefault(" and ".join(pair["tasks"]), []).append((line["step"], pair["cosine"]))
    return chart("Gradient conflict", "step", "cosine", series)


def _weight_search_charts(curve: list[dict[str, Any]] | None) -> list[Chart]:
    """Plots the metrics against each prediction's share of the weights.

    Of points with equal shares, the best is shown.
    """
    if not curve:
        return []
    names = list(curve[0]["weights"])
    if len(names) == 2:  # the second chart would mirror the first
        names = names[:1]
    charts = []
    for name in names:
        best_by_share = {}
        for point in sorted(curve, key=lambda point: point["mean"]):
            share = round(point["weights"][name] / sum(point["weights"].values()), 6)
            best_by_share[share] = point["metrics"] | {"mean": point["mean"]}
        series = {}
        for key in [*curve[0]["metrics"], "mean"]:
            series[key] = [(share, best_by_share[share][key]) for share in sorted(best_by_share)]
        charts += chart(name, "share of the weights", "metric", series)
    return charts


def _latest(lines: list[dict[str, Any]], key: str) -> Any:
    """Returns the last value that was logged under the key, or None."""
    return next((line[key] for line in reversed(lines) if line.get(key)), None)


def _gate_bars(lines: list[dict[str, Any]]) -> list[Bars]:
    return [Bars(label, gate["weights"]) for label, gate in (_latest(lines, "gates") or {}).items()]


def _time_bars(lines: list[dict[str, Any]]) -> list[Bars]:
    parts = (_latest(lines, "phase_seconds") or {}) | (_latest(lines, "pause_seconds") or {})
    return [Bars(f"Up to step {lines[-1]['step']:,}", parts, " s")] if parts else []
