"""A cycle's state in Prometheus's text format. It holds times and not ages, so it stays true between two calls."""

from collections.abc import Mapping
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from funnelrank.releases.periods import end_of, pace_of
from funnelrank.releases.state import CycleState, Decision, Status
from funnelrank.scorer.compatibility import CYCLE_PREFIX
from funnelrank.server.metrics import FixedCollector

# Each metric's labels, and its help. A name that ends in _total is a counter's.
METRICS = {
    "period_seconds": ((), "The length of a period."),
    "lag_seconds": ((), "How long each decision waits for labels: the shortest window, in whole periods."),
    "decided_timestamp_seconds": ((), "The end of the newest period that has a decision."),
    "served_timestamp_seconds": ((), "The end of the period whose model is served."),
    "learnt_timestamp_seconds": (("task",), "The end of the newest period that the served model learnt the task from."),
    "decision": (("status",), "1 for the last decision's status, or for rolled_back, and 0 for the others."),
    "decisions_total": (("status",), "Decisions that have been made."),
    "set_aside": (("task",), "Periods that the last decision set aside for the task."),
    "metric": (("task", "metric", "model"), "A metric at the last gate, of the new or the served model."),
    "duration_seconds": ((), "How long the last period took."),
}
Samples = Mapping[tuple[str, ...], float]


def metrics_text(state: CycleState) -> str:
    """Returns the metrics of a state that has a decision."""
    metrics: list[Metric] = []
    for name, samples in _samples(state).items():
        labels, help_text = METRICS[name]
        family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        metric = family(CYCLE_PREFIX + name, help_text, labels=labels)
        for label_values, value in samples.items():
            metric.add_metric(label_values, value)
        metrics.append(metric)
    return generate_latest(FixedCollector(metrics)).decode()


def _samples(state: CycleState) -> dict[str, Samples]:
    assert state.newest
    last = state.decisions[-1]
    last_status = "rolled_back" if _is_undone(last, state) else last.status
    served = state.served
    learnt_until = served.learnt_until if served else {}
    spoilt = [task for entry in last.set_aside for task in entry.tasks]
    period_seconds = pace_of(state.newest).length.total_seconds()
    return {
        "period_seconds": {(): period_seconds},
        "lag_seconds": {(): state.lag * period_seconds},
        "decided_timestamp_seconds": {(): end_of(state.newest).timestamp()},
        "served_timestamp_seconds": {(): end_of(served.period).timestamp()} if served else {},
        "learnt_timestamp_seconds": {(task,): end_of(period).timestamp() for task, period in learnt_until.items()},
        "decision": {(status,): float(status == last_status) for status in (*get_args(Status), "rolled_back")},
        "decisions_total": {(status,): state.totals.get(status, 0) for status in get_args(Status)},
        "set_aside": {(task,): spoilt.count(task) for task in [*learnt_until, *spoilt]},
        "metric": _last_gates_metrics(state),
        "duration_seconds": {(): state.seconds},
    }


def _is_undone(decision: Decision, state: CycleState) -> bool:
    """Returns whether a rollback has withdrawn the decision's model, or the one that it was compared with."""
    return decision.period in state.rolled_back or decision.compared_with in state.rolled_back


def _last_gates_metrics(state: CycleState) -> Samples:
    samples: dict[tuple[str, ...], float] = {}
    judged = [decision for decision in state.decisions if decision.metrics and not _is_undone(decision, state)]
    for decision in judged[-1:]:
        for model, by_task in {"new": decision.metrics, "served": decision.served_metrics}.items():
            for task, metrics in by_task.items():
                samples |= {(task, metric, model): value for metric, value in metrics.items()}
    return samples
