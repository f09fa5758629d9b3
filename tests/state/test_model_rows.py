"""Posted rows against the model that will read them, for a recipe with a vector, ids as floats and local times."""

from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

import funnelrank
from funnelrank import Scorer, UserError
from tests.recipe.recipes import at
from tests.state.replay import RawTables

RECIPE = {
    "events": {"path": "shown", "zone": "America/New_York"},
    "time": "at",
    "user": "user",
    "item": "item",
    "join": {"table": "items", "by": "item"},
    "outcomes": {"click": {"column": "click"}},
    "histories": {"seen": {"of": "item", "by": "user"}},
    "split": {},
}
FEATURES = {"embedding": "vector", "maker": "category", "price": "number", "seen": "sequence", "item": "id"}
EVENT = {"at": "2026-05-02T10:00:00", "user": 1, "item": 3, "click": 1}
ITEM = {"item": 50, "embedding": [0.5, 1, 2], "maker": 2, "price": 3}
REQUEST = {"candidates": [{"item": 50}], "context": {"user": 1}, "time": "2026-05-02T14:05:00Z"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    random = np.random.default_rng(0)
    shown = {"at": [at() + timedelta(seconds=37 * row) for row in range(600)], "user": random.integers(20, size=600)}
    shown |= {"item": random.integers(10, size=600) * 1.0, "click": random.integers(2, size=600)}
    items = {"item": np.arange(10.0), "embedding": random.random((10, 3)).tolist(), "price": random.random(10)}
    tables = {"shown": pa.table(shown), "items": pa.table(items | {"maker": np.arange(10.0) % 3})}
    log = RawTables(RECIPE, tables, {}).prepare(folder)
    job = {"data": {"train": str(log / "train")}, "features": FEATURES, "tasks": {"click": {"label": "click"}}}
    funnelrank.train(job | {"run": {"dir": str(folder / "run")}}, {"train.epochs": 1})
    funnelrank.export(folder / "run", out=folder / "bundle")
    return folder


@pytest.fixture
def scorer(folder):
    return Scorer.load(folder / "bundle", state=folder / "logs/state")


def test_a_row_that_the_model_could_not_read_is_refused_when_it_is_posted(scorer):
    before = scorer.explain(**REQUEST)
    others = [ITEM | {"item": 100 + row} for row in range(700)]
    for events, items, message in [
        ([EVENT], [*others, ITEM | {"embedding": [1, 2]}], r'tables.items\[700]: .*"embedding" .* length 2'),
        ([EVENT], [ITEM | {"maker": 2.5}], r'tables.items\[0]: .*"maker" holds 2.5'),
        ([EVENT, EVENT | {"item": 3.5}], [ITEM], r'events\[1]: .*"seen"'),
    ]:
        with pytest.raises(UserError, match=message):
            scorer.record(events, tables={"items": items})
    assert scorer.explain(**REQUEST) == before


@pytest.mark.parametrize("value", [None, 1e300, float("inf")])
def test_a_row_that_is_accepted_can_be_scored(scorer, value):
    row = ITEM | {"embedding": value and [value, None, 0], "price": value, "maker": None}
    assert scorer.record([EVENT | {"item": None}], tables={"items": [row]})["new"] == 2
    assert 0 < scorer.score(**REQUEST)["pred_click"][0].as_py() < 1


def test_a_requests_time_with_no_zone_is_in_that_of_the_events(scorer):
    scorer.record([EVENT | {"item": 77}])
    local = scorer.explain(**REQUEST | {"time": "2026-05-02T10:05:00"})
    assert local == scorer.explain(**REQUEST) and local["candidates"][0]["seen"][-1] == 77
