"""Prepares the first part of some raw tables, and replays the rest as a service would see it."""

from bisect import bisect_right
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

import funnelrank
from funnelrank.recipe.state.live import LiveState
from funnelrank.recipe.state.request import RequestPlan
from funnelrank.recipe.state.source import open_store
from funnelrank.recipe.state.value_types import microseconds
from funnelrank.scorer.sent import SentRequest
from tests.server.client import call

AHEAD = timedelta(seconds=40)
"""Rows are posted this long before their time, so the store must hold them back."""


@dataclass
class RawTables:
    """Each table's name in a body is its file's, too."""

    recipe: dict
    tables: dict[str, pa.Table]
    times: dict[str, str]
    """The column by which a table's rows arrive. A table with none is there from the start."""
    places: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Where a table's rows go in a body, unless that is under `tables`."""

    def prepare(self, folder, before=datetime.max, **keys):
        """Prepares the rows that arrive before a time, and returns the output's folder."""
        (folder / "raw").mkdir(parents=True, exist_ok=True)
        for name, table in self.tables.items():
            rows = table.filter(pc.field(self.times[name]) < before) if name in self.times else table
            pq.write_table(rows, folder / "raw" / f"{name}.parquet")
        funnelrank.prepare(self._with_paths(self.recipe, folder) | {"out": str(folder / "logs")} | keys)
        return folder / "logs"

    def _with_paths(self, value, folder, key=None):
        if isinstance(value, dict):
            return {name: self._with_paths(inner, folder, name) for name, inner in value.items()}
        if isinstance(value, list):
            return [self._with_paths(inner, folder) for inner in value]
        return str(folder / "raw" / f"{value}.parquet") if key in ("events", "table", "path") else value

    def arrivals(self, start, stop=datetime.max):
        """Returns the time, the table and the contents of each row that arrives in a period, in order."""
        rows = [(row[time], name, row) for name, time in self.times.items() for row in self.tables[name].to_pylist()]
        return sorted((row for row in rows if start <= row[0] < stop), key=itemgetter(0))

    def body(self, arrivals):
        body = {}
        for _, name, row in arrivals:
            *sections, last = self.places.get(name, ("tables", name))
            (body.setdefault(sections[0], {}) if sections else body).setdefault(last, []).append(row)
        return body

    def replay(self, start, requests, post, score):
        """Posts the rows from `start` on, and scores each (time, context, candidates) between them."""
        arrivals = self.arrivals(start)
        times = [time for time, *_ in arrivals]
        posted = 0
        for time, context, candidates in requests:
            if bisect_right(times, time) > posted:
                stop = bisect_right(times, time + AHEAD)
                post(self.body(arrivals[posted:stop]))
                posted = stop
            yield score(time, context, candidates)


def whole_log(out):
    """Returns the log's rows in the order in which `predict` gives them."""
    return ds.dataset([str(file) for file in sorted(Path(out, "train").rglob("*.parquet"))]).to_table()


def requests_in(rows, time, request, context, candidate):
    """Returns the requests of a log's rows, with only the named columns."""
    found = []
    for _, group in groupby(enumerate(rows), lambda pair: pair[1][request] if request else pair[0]):
        own = [row for _, row in group]
        candidates = [{name: row[name] for name in candidate} for row in own]
        found.append((own[0][time], {name: own[0][name] for name in context}, candidates))
    return found


class Features:
    """Every feature that a store's state has, with no model."""

    def __init__(self, store):
        self.state = LiveState(open_store(store))

    def __call__(self, time, context, candidates):
        sent = SentRequest(candidates, context)

        def compute(recipe, read):
            plan = RequestPlan.of(recipe, recipe.sources, sent.everywhere(recipe.sources))
            return plan.run(sent, microseconds(time), read)

        columns = {name: column.to_pylist() for name, column in self.state.compute(compute).items()}
        return [{name: values[at % len(values)] for name, values in columns.items()} for at in range(len(candidates))]


def assert_same_features(found, expected):
    assert len(found) == len(expected) > 0
    for name in found[0]:
        values, wanted = ([row[name] for row in rows] for rows in (found, expected))
        if any(isinstance(value, float) for value in values):
            np.testing.assert_allclose(np.array(values, float), np.array(wanted, float), 1e-5, 1e-9, err_msg=name)
        else:
            assert values == wanted, name


def ok(connection, path, body, **headers):
    status, answer = call(connection, path, orjson.dumps(body), **headers)
    assert status == 200, answer
    return answer


def largest_difference(server, raw, start, requests, expected):
    """Replays through a server of two workers, and compares each prediction with the table `expected`."""
    server.until_all_work(2)
    with server.connect() as first, server.connect() as second:
        connections = [first, second]

        def next_connection():
            connections.reverse()
            return connections[0]

        def score(time, context, candidates):
            body = {"time": time, "context": context, "candidates": candidates}
            return ok(next_connection(), "/score", body)["results"]

        answers = raw.replay(start, requests, lambda body: ok(next_connection(), "/events", body), score)
        found = pa.Table.from_pylist([result for results in answers for result in results])
    assert len(found) == len(expected) > 0
    return max(np.abs(found[name].to_numpy() - expected[name].to_numpy()).max() for name in expected.column_names)
