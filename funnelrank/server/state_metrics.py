"""The metrics of a server that has a state: its store's latency, the posted rows, and how fresh the feed is."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

from prometheus_client import Counter, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily

from funnelrank.recipe.state.live import LiveState
from funnelrank.recipe.state.posting import RESULTS
from funnelrank.recipe.state.store import Store, StoreUnavailable
from funnelrank.server.metrics import PREFIX

_LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5)  # seconds
_STATUSES = (200, 400, 401, 413, 500, 503)
STATE_METRICS = {
    "store_up": "1 if the store answers and holds a state.",
    "store_seconds": "The time of one round trip to the store, whether or not it succeeded.",
    "newest_event_age_seconds": "The time since the newest row that the store has of the table.",
    "state_age_seconds": "The time since the last event of the state that `prepare` wrote.",
    "event_requests_total": "Requests to /events, by HTTP status.",
    "posted_rows_total": "Rows of the bodies that /events accepted, by what became of them.",
}


class StateMetrics:
    """Counts in the files that `ServerMetrics` has chosen, so make that first."""

    def __init__(self) -> None:
        def counter(name: str, label: str, values: Sequence[object]) -> Counter:
            made = Counter(PREFIX + name, STATE_METRICS[name], [label], registry=None)
            for value in values:  # `rate` misses a series' first step unless it starts at 0
                made.labels(value)
            return made

        self._requests = counter("event_requests_total", "code", _STATUSES)
        self._rows = counter("posted_rows_total", "result", RESULTS)
        name = "store_seconds"
        self.latency = Histogram(
            PREFIX + name, STATE_METRICS[name], ["operation"], registry=None, buckets=_LATENCY_BUCKETS
        )

    def record_request(self, status: int, _seconds: float) -> None:
        self._requests.labels(status).inc()

    def record_rows(self, counts: Mapping[str, int]) -> None:
        for result, count in counts.items():
            self._rows.labels(result).inc(count)


def state_gauges(state: LiveState) -> Iterator[Metric]:
    """Yields the gauges that the store's head gives. They are the same on every server of the store."""

    def gauge(name: str, value: float | None = None, labels: list[str] | None = None) -> GaugeMetricFamily:
        return GaugeMetricFamily(PREFIX + name, STATE_METRICS[name], value, labels)

    try:
        head = state.head()
    except StoreUnavailable:
        yield gauge("store_up", 0)
        return
    yield gauge("store_up", 1)
    yield gauge("state_age_seconds", time.time() - head.state_end / 1e6)
    ages = gauge("newest_event_age_seconds", labels=["table"])
    for table, newest in head.newest_by_table.items():
        ages.add_metric([table], time.time() - newest / 1e6)
    yield ages


class TimedStore:
    """A `Store` that records how long another's reads and writes take."""

    def __init__(self, store: Store, latency: Histogram) -> None:
        self.name = store.name
        self._store = store
        self._reads = latency.labels("read")
        self._writes = latency.labels("write")

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._reads.time():
            return self._store.read(keys)

    def write(self, changes: Mapping[bytes, bytes | None], expected: Mapping[bytes, bytes | None]) -> bool:
        with self._writes.time():
            return self._store.write(changes, expected)

    def scan(self, cursor: bytes, count: int) -> tuple[bytes, list[bytes]]:
        return self._store.scan(cursor, count)

    def turn(self) -> AbstractContextManager[None]:
        return self._store.turn()

    def keeps_a_log(self) -> bool:
        return self._store.keeps_a_log()
