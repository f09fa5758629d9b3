"""Whole cycles over a recipe that also serves from ids, over a table, and over unusual periods."""

import sys
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest

import funnelrank
from funnelrank.workflows import verdict
from tests.logs import funnel, write
from tests.releases.cycles import JOB, add_day, add_days, bundle_id, day, statuses
from tests.server.client import serving
from tests.tables import Delta


def add_raw_day(folder, number):
    shown_at = [datetime(2026, 1, number) + timedelta(seconds=57.6 * row) for row in range(1500)]
    rows = funnel(1500, number).drop_columns(["row", "spend"]).append_column("shown_at", pa.array(shown_at))
    write(rows, folder / f"events/{number}.parquet")


@pytest.mark.slow
def test_a_server_of_ids_follows_a_recipes_cycle_and_a_rollback_outlasts_the_moving_split(tmp_path):
    recipe = {
        "events": str(tmp_path / "events"),
        "time": "shown_at",
        "item": "colour",
        "outcomes": {"click": {"column": "click"}, "buy": {"column": "buy"}},
        "out": str(tmp_path / "log"),
    }
    job = JOB | {"features": JOB["features"] | {"colour_count_1h": "number"}}
    out, state = tmp_path / "out", tmp_path / "log/state"
    request = {"candidates": [{"user": 1, "colour": "red", "price": 0.5}], "time": f"{day(10)}T00:00:00Z"}
    for number in range(1, 9):
        add_raw_day(tmp_path, number)
    assert statuses(funnelrank.cycle(job, recipe, out=out, since=day(7))) == ["released"]
    with serving(out / "current", tmp_path, "--state", state) as server:
        server.until(lambda: server.call("/score", request)[0] == 200)
        add_raw_day(tmp_path, 9)
        assert statuses(funnelrank.cycle(job, recipe, out=out)) == ["released"]
        scorer = funnelrank.Scorer.load(out / "current", state=state, store=tmp_path / "store")
        assert scorer.explain(**request)["candidates"][0]["colour_count_1h"] > 5
        expected = scorer.score(**request)["pred_click"].to_pylist()
        server.until_serving(bundle_id(out / day(8) / "bundle"))
        server.until(lambda: np.allclose(server.call("/score", request)[1]["results"][0]["pred_click"], expected))
    assert funnelrank.rollback(out)["withdrawn"] == day(8) and len(list(tmp_path.glob(f"log/*/dt={day(8)}"))) == 2
    add_raw_day(tmp_path, 10)
    assert funnelrank.cycle(job, recipe, out=out)["decisions"][0]["learnt"]["click"] == [day(9)]
    assert len(list(tmp_path.glob(f"log/*/dt={day(8)}"))) == 1


def test_it_runs_over_a_delta_table_whose_late_labels_are_rewritten(tmp_path):
    def rows_of(number, has_buys):
        rows = funnel(1500, number).append_column("dt", [[day(number)] * 1500])
        return rows if has_buys else rows.set_column(5, "buy", [[0] * 1500])

    table = Delta(tmp_path / "table", pa.concat_tables([rows_of(1, True), rows_of(2, False)]), partition=["dt"])
    made = []
    for today in (3, 4):
        table.append(rows_of(today, False))
        table.overwrite(rows_of(today - 1, True), dt=day(today - 1))
        made += funnelrank.cycle(JOB, table.path, ["cycle.windows.buy=1d"], out=tmp_path / "out")["decisions"]
    assert [decision["passed"] for decision in made] == [True] * 3
    assert made[-1]["learnt"] == {"click": [day(3)], "buy": [day(2)]}
    on_final_labels = funnelrank.evaluate(tmp_path / "out/current", funnel(1500, 3))["tasks"]["buy"]["logloss"]
    assert made[-1]["metrics"]["buy"]["logloss"] == pytest.approx(on_final_labels, abs=1e-5)


def test_the_gate_reads_only_some_files_of_a_large_period(tmp_path, monkeypatch):
    monkeypatch.setattr(verdict, "_MOST_ROWS", 1500)
    add_days(tmp_path / "logs", 1, 3)
    for part in range(3):
        write(funnel(1500, 50 + part), tmp_path / f"logs/dt={day(3)}/{part}.parquet")
    assert statuses(funnelrank.cycle(JOB, tmp_path / "logs", out=tmp_path / "out")) == ["released"] * 2
    assert '"rows": 1500' in (tmp_path / "out" / day(2) / "comparison.json").read_text()


def test_its_launches_leave_no_prefixes_on_a_later_traceback(tmp_path):
    add_days(tmp_path / "logs", 1, 2)
    before = sys.excepthook
    assert statuses(funnelrank.cycle(JOB, tmp_path / "logs", out=tmp_path / "out")) == ["released"]
    assert sys.excepthook is before


def test_clicks_are_still_released_when_a_known_task_has_had_no_labels_for_months(tmp_path):
    add_days(tmp_path / "logs", 1, 2)
    for number in (90, 91):
        add_day(tmp_path / "logs", number, buy=0)
    last = funnelrank.cycle(JOB, tmp_path / "logs", out=tmp_path / "out")["decisions"][-1]
    assert last["passed"] and last["judged_on"] == {"click": [day(91)]}
    assert funnelrank.Scorer.load(tmp_path / "out/current").score(funnel(5))["pred_buy"].null_count == 0
