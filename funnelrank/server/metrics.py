"""The Prometheus metrics that `/metrics` serves.

Each worker keeps its counters in files of the stage, and the worker that is scraped adds up all the files.
"""

import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, get_args

import numpy as np
from prometheus_client import Counter, Histogram, Metric, generate_latest
from prometheus_client import values as prometheus_values
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

from funnelrank.features.batch import Batch
from funnelrank.features.coverage import COUNTS, Coverage
from funnelrank.features.encoding import CoverageShares
from funnelrank.scorer.compatibility import CYCLE_PREFIX
from funnelrank.scorer.model import ServedModel
from funnelrank.scorer.scorer import Observer
from funnelrank.server.drift import DRIFT_METRICS, DriftSampler
from funnelrank.server.stage import Reason

PREFIX = "funnelrank_serving_"
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)  # seconds
# Each metric's label, if it has one, and its help. A name that ends in _total is a counter's.
METRICS = {
    "requests_total": ("code", "Requests to /score, by HTTP status. 499 is for a caller that left."),
    "worker_starts_total": ("", "Workers that have started, the first ones included."),
    "predictions_total": ("output", "Candidates that have been scored."),
    "prediction_sum_total": ("output", "The sum of the output's positive values."),
    "prediction_negative_sum_total": ("output", "The absolute sum of the output's negative values (score only)."),
    "prediction_mean": ("output", "The output's mean since the server started."),
    "feature_rows_total": ("feature", "Candidates that the feature was read for."),
    "feature_missing_total": ("feature", "Candidates that had no value for the feature."),
    "feature_values_total": ("feature", "Values that were looked up in the feature's vocabulary."),
    "feature_unknown_total": ("feature", "Values that were not in the feature's vocabulary."),
    "feature_missing_ratio": ("feature", "The share of candidates with no value, since the server started."),
    "feature_unknown_ratio": ("feature", "The share of values not in the vocabulary, since the server started."),
    "feature_training_missing_ratio": ("feature", "The share of training rows with no value."),
    "feature_training_unknown_ratio": ("feature", "The share of training values not in the vocabulary."),
    **DRIFT_METRICS,
    "bundle_info": ("bundle", "Always 1. The label is the id of the bundle being served."),
    "bundle_age_seconds": ("", "The time since the bundle being served was exported."),
    "bundle_refused": ("reason", "1 while the bundle's folder holds a bundle that the server has rejected."),
}
_STATUSES = (200, 400, 413, 499, 500, 503)
_OUTPUT_COUNTERS = ("predictions_total", "prediction_sum_total", "prediction_negative_sum_total")
_COUNTS_OF_ANY_FEATURE = ("rows", "missing")  # the other `COUNTS` need a vocabulary
SeriesKey = tuple[str, str]
"""A counter's name, and its label's value."""


class ServerMetrics:
    """One worker's counters, and the page that reports those of all the workers."""

    def __init__(self, slot: int) -> None:
        """A worker counts in its slot's files, and so carries on from the worker that it replaces."""
        prometheus_values.ValueClass = prometheus_values.MultiProcessValue(lambda: slot)
        self._counters = {
            name: Counter(PREFIX + name, help_text, [label] if label else [], registry=None)
            for name, (label, help_text) in METRICS.items()
            if name.endswith("_total")
        }
        help_text = "The time from receiving a request's headers to answering it, for requests that were scored."
        self._latency = Histogram(PREFIX + "request_seconds", help_text, registry=None, buckets=_LATENCY_BUCKETS)
        self._counters["worker_starts_total"].inc()
        for status in _STATUSES:  # `rate` misses a series' first step unless it starts at 0
            self._counters["requests_total"].labels(status)
        # A request adds one array here. Incrementing a counter for each feature would take as long as scoring.
        self._pending: dict[tuple[SeriesKey | None, ...], np.ndarray] = {}
        self._lock = threading.Lock()
        self._drift = DriftSampler()

    def record_request(self, status: int, seconds: float) -> None:
        self._counters["requests_total"].labels(status).inc()
        if status == 200:
            self._latency.observe(seconds)

    def observer(self, model: ServedModel) -> Observer:
        """Returns a `Scorer`'s callback, which tallies each batch's features and predictions until the next `flush`."""
        coverage = Coverage(model.description.encoding)
        keys = _series_keys(coverage, model.schema.names)
        distributions = model.description.encoding.distributions

        def observe(batch: Batch, outputs: list[np.ndarray]) -> None:
            self._drift.offer(distributions, batch.source)
            values = np.array(outputs, np.float64)  # [outputs, rows]
            rows = np.full(len(values), len(batch))
            positive_sums = np.maximum(values, 0).sum(1)
            negative_sums = np.maximum(-values, 0).sum(1)
            amounts = np.concatenate([coverage.count(batch).ravel(), rows, positive_sums, negative_sums])
            with self._lock:
                self._pending[keys] = self._pending.get(keys, 0) + amounts

        return observe

    def flush(self) -> None:
        """Adds the pending tallies to the counters, where other workers can read them."""
        for name, feature, amount in self._drift.take_tallies():
            self._counters[name].labels(feature).inc(amount)
        with self._lock:
            for keys, amounts in self._pending.items():
                for key, amount in zip(keys, amounts.tolist(), strict=True):
                    if key:
                        name, label_value = key
                        self._counters[name].labels(label_value).inc(amount)
            self._pending.clear()

    def page(
        self,
        info: Mapping[str, Any] | None,
        training_shares: Mapping[str, CoverageShares],
        refused: Reason | None,
        other_gauges: Iterable[Metric],
    ) -> bytes:
        """Returns all the workers' counters, and the gauges, in Prometheus's text format. `info` is the bundle's."""
        self.flush()
        counters = list(MultiProcessCollector(None).collect())
        gauge_values: dict[str, Mapping[str, float | None]] = {
            **_means_since_start(counters),
            "feature_training_missing_ratio": {name: shares.missing for name, shares in training_shares.items()},
            "feature_training_unknown_ratio": {name: shares.unknown for name, shares in training_shares.items()},
            "bundle_info": {info["id"]: 1} if info else {},
            "bundle_age_seconds": {"": _seconds_since(info["time"])} if info and info["time"] else {},
            "bundle_refused": {reason: float(reason == refused) for reason in get_args(Reason)},
        }
        gauges = [_gauge(name, values) for name, values in gauge_values.items()]
        return generate_latest(FixedCollector([*counters, *gauges, *other_gauges]))


def cycle_page(text: str) -> bytes:
    """Returns a cycle's own metrics among the text. Damaged text gives none, since it would spoil the whole page."""
    try:
        metrics = list(text_string_to_metric_families(text))
    except ValueError:
        return b""
    return generate_latest(FixedCollector([metric for metric in metrics if metric.name.startswith(CYCLE_PREFIX)]))


@dataclass
class FixedCollector:
    """Presents a list of metrics as the collector that `generate_latest` takes."""

    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def _series_keys(coverage: Coverage, outputs: list[str]) -> tuple[SeriesKey | None, ...]:
    """Returns the series of each amount that an observer tallies, in order. None marks one that is not reported."""
    keys: list[SeriesKey | None] = []
    for feature in coverage.features:
        for count in COUNTS:
            is_reported = feature in coverage.with_vocabulary or count in _COUNTS_OF_ANY_FEATURE
            keys.append((f"feature_{count}_total", feature) if is_reported else None)
    for counter in _OUTPUT_COUNTERS:
        keys += [(counter, output) for output in outputs]
    return tuple(keys)


def _means_since_start(counters: list[Metric]) -> dict[str, Mapping[str, float | None]]:
    """Returns the gauges that are ratios of counters, each by its label's value."""
    totals: dict[str, dict[str, float]] = {name: {} for name in METRICS}
    for counter in counters:
        for sample in counter.samples:
            name = sample.name.removeprefix(PREFIX)
            label, _ = METRICS.get(name, ("", ""))
            if label:
                totals[name][sample.labels[label]] = sample.value

    def ratios(numerator: str, denominator: str) -> dict[str, float]:
        return {key: totals[numerator].get(key, 0) / total for key, total in totals[denominator].items() if total}

    positive_means = ratios("prediction_sum_total", "predictions_total")
    negative_means = ratios("prediction_negative_sum_total", "predictions_total")
    return {
        "prediction_mean": {output: mean - negative_means[output] for output, mean in positive_means.items()},
        "feature_missing_ratio": ratios("feature_missing_total", "feature_rows_total"),
        "feature_unknown_ratio": ratios("feature_unknown_total", "feature_values_total"),
        "number_rank_mean": ratios("number_rank_sum_total", "number_values_total"),
        "number_outlying_ratio": ratios("number_outlying_total", "number_values_total"),
    }


def _gauge(name: str, values: Mapping[str, float | None]) -> Metric:
    """Returns a gauge with a series for each value that is not None. The keys are its label's values."""
    label, help_text = METRICS[name]
    gauge = GaugeMetricFamily(PREFIX + name, help_text, labels=[label] if label else [])
    for label_value, value in values.items():
        if value is not None:
            gauge.add_metric([label_value] if label else [], value)
    return gauge


def _seconds_since(iso_time: str) -> float:
    return time.time() - datetime.fromisoformat(iso_time).timestamp()
