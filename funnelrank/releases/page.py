"""The page about a cycle: what is served, and each recent period's decision and metrics."""

import base64
import hashlib

from funnelrank.evaluation.report.charts import Chart, chart
from funnelrank.evaluation.report.page import page_template
from funnelrank.releases.periods import end_of, pace_of, unit_of
from funnelrank.releases.state import CycleState, Decision

_CHARTED = ("auc", "gauc", "logloss", "rmse", "calibration")
# The page is a file, so the browser works out the age. That still holds when the cycle has stopped running.
_AGE_SCRIPT = (
    'const age = document.getElementById("age"), hours = (Date.now() / 1000 - age.dataset.end) / 3600;'
    "age.textContent = hours < 48 ? `, ${hours.toFixed(1)} hours ago` : `, ${(hours / 24).toFixed(1)} days ago`;"
)


def render_page(name: str, state: CycleState) -> str:
    """Returns the page of a state that has a decision."""
    decisions = sorted(state.decisions, key=lambda decision: decision.period)
    tasks = list(dict.fromkeys(task for decision in decisions for task in decision.metrics))
    return page_template(__package__).render(
        name=name,
        state=state,
        served_end=end_of(state.served.period) if state.served else None,
        decisions=decisions,
        tasks=tasks,
        charts=[figure for task in tasks for metric in _CHARTED for figure in _chart(decisions, task, metric)],
        script=_AGE_SCRIPT,
        script_hash=base64.b64encode(hashlib.sha256(_AGE_SCRIPT.encode()).digest()).decode(),
    )


def _chart(decisions: list[Decision], task: str, metric: str) -> list[Chart]:
    newest = decisions[-1].period
    series: dict[str, list[tuple[float, float]]] = {"new": [], "served": []}
    for decision in decisions:
        place = (end_of(decision.period) - end_of(newest)) / pace_of(newest).length
        for model, by_task in {"new": decision.metrics, "served": decision.served_metrics}.items():
            if metric in by_task.get(task, {}):
                series[model].append((place, by_task[task][metric]))
    return chart(f"{task}: {metric}", f"{unit_of(newest)}s from {newest}", metric, series)
