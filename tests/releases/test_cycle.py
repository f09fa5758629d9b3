"""Whole cycles, on small days."""

import os
import shutil
import signal
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest
from prometheus_client.parser import text_string_to_metric_families

import funnelrank
from funnelrank import Stopped, UserError
from funnelrank.job.load import load_job
from funnelrank.releases.folder import CycleFolder
from funnelrank.server.metrics import cycle_page
from funnelrank.server.stage import new_stage
from funnelrank.server.watcher import Watcher
from funnelrank.storage import locate
from funnelrank.workflows import candidate
from tests.logs import funnel, snapshot, write
from tests.releases.cycles import JOB, add_day, add_days, bundle_id, day, decisions, mixed_up, statuses
from tests.server.client import serving
from tests.servers.prometheus import promtool
from tests.tables import read_rows


def cycle(folder, *overrides, job=JOB, **options):
    return funnelrank.cycle(job, folder / "logs", overrides, out=folder / "out", **options)


def metrics_of(out):
    families = text_string_to_metric_families((out / "metrics.prom").read_text())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


@pytest.fixture(scope="module")
def four_days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four_days")
    add_days(folder / "logs", 1, 4)
    assert statuses(cycle(folder)) == ["released"] * 3
    return folder


@pytest.fixture
def begun(four_days, tmp_path):
    """A cycle that has released days 1 to 3, and has since been moved."""
    return shutil.copytree(four_days, tmp_path / "moved")


def test_each_day_starts_from_the_last_and_a_second_call_changes_nothing(four_days):
    out = four_days / "out"
    last = decisions(out)[day(3)]
    assert last["passed"] and last["reasons"] == [] and last["warm_start"] == last["compared_with"] == day(2)
    assert last["learnt"] == {"click": [day(3)], "buy": [day(3)]} and last["judged_on"]["buy"] == [day(4)]
    measured = funnelrank.evaluate(out / "current", four_days / f"logs/dt={day(4)}")["tasks"]["click"]["auc"]
    assert last["metrics"]["click"]["auc"] == pytest.approx(measured, abs=1e-5) and measured > 0.7
    run = load_job(out / day(3) / "run/job.yaml")
    assert run.run.warm_start == str(out / day(2) / "run") and run.run.forget_after == timedelta(days=30)
    assert bundle_id(out / "current") == bundle_id(out / day(3) / "bundle")
    before = snapshot(out)
    assert cycle(four_days) == {"decisions": [], "served": day(3), "undecided": [day(4)]}
    assert snapshot(out) == before


def test_a_day_without_buys_still_teaches_clicks_and_is_taken_up_when_rewritten(begun):
    add_day(begun / "logs", 5, buy=0)
    add_days(begun / "logs", 6, 7)
    result = cycle(begun)
    assert statuses(result) == ["released"] * 3
    broken = result["decisions"][1]
    assert broken["learnt"] == {"click": [day(5)], "buy": [day(4)]}
    assert [(entry["period"], entry["tasks"]) for entry in broken["set_aside"]] == [(day(5), ["buy"])]
    assert 0.8 < result["decisions"][-1]["metrics"]["buy"]["calibration"] < 1.25
    add_day(begun / "logs", 5)
    add_day(begun / "logs", 8)
    assert cycle(begun)["decisions"][0]["learnt"] == {"click": [day(7)], "buy": [day(5), day(7)]}
    assert [folder.parent.name for folder in sorted(begun.glob("out/*/run"))] == [day(5), day(6), day(7)]


def test_a_refused_model_is_not_served_and_its_rows_are_not_learnt_again(begun):
    add_day(begun / "logs", 5, mixed_up(5))
    add_days(begun / "logs", 6, 7)
    result = cycle(begun)
    refused, after = result["decisions"][1:]
    assert (refused["status"], refused["passed"]) == ("refused", False) and "click's auc" in str(refused["reasons"])
    assert after["passed"] and after["warm_start"] < day(5) and after["learnt"]["click"] == [day(6)]


def test_unreadable_late_and_unlearnable_days_do_not_stop_it(begun):
    logs = begun / "logs"
    add_days(logs, 5, 10)
    (logs / f"dt={day(5)}/a.parquet").write_bytes(b"half a file")
    add_day(logs, 6, funnel(1500, 6).drop_columns("price"))
    (logs / f"dt={day(7)}/_SUCCESS").unlink()
    add_day(logs, 8, price=[[1.0]] * 1500)
    result = cycle(begun)
    assert statuses(result) == ["released", "set_aside", "set_aside", "set_aside", "released"]
    assert result["undecided"] == [day(7), day(10)]
    reasons = [decision["reasons"][0] for decision in result["decisions"][1:4]]
    assert "cannot be read as Parquet" in reasons[0] and '"price" is missing on 100%' in reasons[1]
    assert f"dt={day(8)}/a.parquet" in reasons[2]
    add_day(logs, 7)
    add_day(logs, 11)
    late, latest = cycle(begun)["decisions"]
    assert (late["period"], late["status"], latest["learnt"]["click"]) == (day(7), "waiting", [day(7), day(10)])


@pytest.mark.parametrize("open_label", [0, None])
def test_a_late_label_is_learnt_only_once_it_is_final(tmp_path, open_label):
    """A log that writes zeros needs the window to be stated. One that writes nulls does not."""
    window = ["cycle.windows.buy=2d"] if open_label == 0 else []
    for today in range(1, 7):
        add_day(tmp_path / "logs", today, buy=open_label)
        if today > 2:
            add_day(tmp_path / "logs", today - 2)
        cycle(tmp_path, *window)
    made = decisions(tmp_path / "out")
    assert [decision["passed"] for decision in made.values()] == [True] * 5
    assert [decision["left_out"] for decision in made.values()] == [["buy"]] * 2 + [[]] * 3
    assert made[day(5)]["learnt"] == {"click": [day(5)], "buy": [day(3)]}
    assert made[day(5)]["judged_on"] == {"click": [day(6)], "buy": [day(4)]}
    assert 0.8 < funnelrank.evaluate(tmp_path / "out/current", funnel(5000, 99))["tasks"]["buy"]["calibration"] < 1.25


def test_the_first_model_must_beat_a_constant(tmp_path):
    for number in (1, 2):
        labels = funnel(1500, 50 + number)
        add_day(tmp_path / "logs", number, click=labels["click"].to_numpy(), buy=labels["buy"].to_numpy())
    (first,) = cycle(tmp_path)["decisions"]
    assert first["status"] == "held" and "does not beat a constant" in first["reasons"][0]
    assert not (tmp_path / "out/current").exists()


def test_a_new_column_is_released_only_when_named_and_running_servers_follow(begun):
    for number in (4, 5, 6):
        add_day(begun / "logs", number, age=np.random.default_rng(number).random(1500))
    job = JOB | {"features": JOB["features"] | {"age": "number"}}
    current = begun / "out/current"
    with new_stage(1) as stage:
        watcher = Watcher(locate(current), stage)
        watcher.poll()
        result = cycle(begun, job=job)
        assert statuses(result) == ["held", "held"] and result["served"] == day(3)
        assert "needs the columns age" in result["decisions"][0]["reasons"][0]
        assert "age" not in funnelrank.describe(current)["inputs"]
        result = cycle(begun, job=job, allow_column="age")
        assert statuses(result) == ["released"] and decisions(begun / "out")[day(5)]["passed"]
        watcher.poll()
        assert stage.state().bundle == bundle_id(begun / "out" / day(5) / "bundle")


def test_export_does_not_replace_a_bundle_with_one_that_its_clients_would_fail_on(four_days, tmp_path):
    run = {"run.dir": tmp_path / "run", "data.train": four_days / f"logs/dt={day(1)}", "train.epochs": 1}
    funnelrank.train(JOB, run | {"features.price": None})
    funnelrank.export(tmp_path / "run", out=tmp_path / "served")
    before = snapshot(tmp_path / "served")
    with pytest.raises(UserError, match=r"needs the columns price\. .* --allow-column"):
        funnelrank.export(four_days / "out" / day(3) / "run", out=tmp_path / "served")
    assert snapshot(tmp_path / "served") == before
    funnelrank.export(four_days / "out" / day(3) / "run", out=tmp_path / "served", allow_column="price")
    assert "price" in funnelrank.describe(tmp_path / "served")["inputs"]


def test_a_rollback_lasts_and_later_models_leave_the_withdrawn_one_out(begun):
    out = begun / "out"
    assert funnelrank.rollback(out) == {"served": day(2), "withdrawn": day(3)}
    assert cycle(begun)["served"] == day(2) and bundle_id(out / "current") == bundle_id(out / day(2) / "bundle")
    values = metrics_of(out)
    assert [values["funnelrank_cycle_decision", status] for status in ("released", "rolled_back")] == [0, 1]
    assert values["funnelrank_cycle_metric", "auc", "new", "click"] == decisions(out)[day(2)]["metrics"]["click"]["auc"]
    add_day(begun / "logs", 5)
    (after,) = cycle(begun)["decisions"]
    assert metrics_of(out)["funnelrank_cycle_decision", "released"] == 1
    assert after["warm_start"] == after["compared_with"] == day(2) and after["learnt"]["click"] == [day(4)]
    assert [funnelrank.rollback(out)["served"] for _ in range(2)] == [day(2), day(1)]
    with pytest.raises(UserError, match="has no earlier release"):
        funnelrank.rollback(out)


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["features.prize=number"], {}, 'features.prize: the newest periods of LOGS have no column "prize"'),
        (["tasks.buy.label=bought"], {}, 'tasks.buy.label: the newest periods of LOGS have no column "bought"'),
        (["tasks.buy.label=spend"], {}, 'but task "buy" is binary'),
        (["features.colour=number"], {}, '"colour"'),
        (["model.tower_layers=[4]"], {}, "its weights cannot be kept"),
        (["cycle.windows.bay=1d"], {}, 'Did you mean "buy"'),
        (["cycle.period=hour"], {}, "has a model for each day"),
        ([], {"since": "yesterday"}, '--since: "yesterday" is not a period'),
    ],
)
def test_a_mistake_in_the_job_is_an_error_and_no_bad_day(begun, overrides, options, message):
    add_day(begun / "logs", 5)
    with pytest.raises(UserError, match=message):
        cycle(begun, *overrides, **options)
    assert day(4) not in decisions(begun / "out")


def test_a_folder_of_other_files_and_a_running_cycle_are_left_alone(begun, monkeypatch):
    with pytest.raises(UserError, match="is not the folder of a cycle, and holds"):
        funnelrank.cycle(JOB, begun / "logs", out=begun)
    with pytest.raises(UserError, match="is not the folder of a cycle"):
        funnelrank.rollback(begun)
    add_day(begun / "logs", 5)
    monkeypatch.setattr(candidate, "report", lambda *_, **__: funnelrank.rollback(begun / "out"))
    with pytest.raises(UserError, match="another cycle or rollback is running"):
        cycle(begun)


def test_a_signal_that_a_launch_takes_still_stops_it_and_the_next_call_goes_on(begun, monkeypatch):
    from funnelrank.network import exporting

    export = exporting.export
    add_days(begun / "logs", 5, 6)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(exporting, "export", lambda *given: (os.kill(os.getpid(), signal.SIGTERM), export(*given))[1])
        cycle(begun)
    assert day(4) not in decisions(begun / "out")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(CycleFolder, "_serve", lambda _, bundle: 1 / (day(4) not in bundle.path))
        cycle(begun)
    assert day(4) not in decisions(begun / "out")
    assert statuses(cycle(begun)) == ["released"] and decisions(begun / "out")[day(4)]["passed"]


def test_a_fitted_score_outlasts_a_day_that_teaches_nothing_of_its_goal(begun):
    add_day(begun / "logs", 5)
    add_day(begun / "logs", 6, buy=0)
    add_day(begun / "logs", 7, buy=0)
    result = cycle(begun, "score={metrics: buy.joint_auc, calibrate: true}")
    assert statuses(result) == ["released"] * 3 and list(result["decisions"][-1]["learnt"]) == ["click"]
    untaught = result["decisions"][-1]
    assert untaught["metrics"]["buy"]["logloss"] == pytest.approx(
        untaught["served_metrics"]["buy"]["logloss"], rel=0.02
    )
    assert np.isfinite(funnelrank.Scorer.load(begun / "out/current").score(funnel(5))["score"]).all()


def test_the_page_and_the_metrics_show_the_decisions_and_a_server_repeats_the_metrics(four_days, tmp_path):
    text = (four_days / "out/metrics.prom").read_text()
    assert promtool("check", "metrics", text=text) == (0, "")
    values = metrics_of(four_days / "out")
    assert values["funnelrank_cycle_served_timestamp_seconds",] == 1767484800  # 4 January, at midnight
    assert values["funnelrank_cycle_decisions_total", "released"] == 3
    auc = decisions(four_days / "out")[day(3)]["metrics"]["click"]["auc"]
    assert values["funnelrank_cycle_metric", "auc", "new", "click"] == auc
    page = (four_days / "out/index.html").read_text()
    assert f"Serving the model of <b>{day(3)}</b>" in page and f"auc {auc:.3f}" in page
    with serving(four_days / "out/current", tmp_path) as server:
        server.until(lambda: server.metrics().items() >= values.items())
    assert cycle_page('up 1\nfunnelrank_cycle_x{a="') == b"" == cycle_page("up 1\n")


def test_the_metrics_tell_waiting_for_labels_from_being_late(tmp_path):
    add_days(tmp_path / "logs", 1, 4)
    cycle(tmp_path, "cycle.windows.click=2d")
    values = metrics_of(tmp_path / "out")
    assert values["funnelrank_cycle_decided_timestamp_seconds",] == 1767312000  # 2 January, at midnight
    assert values["funnelrank_cycle_lag_seconds",] == 2 * 86400


def test_it_runs_on_s3(s3, four_days):
    logs, out = f"s3://{s3.bucket}/cycle/logs", f"s3://{s3.bucket}/cycle/out"
    for file in sorted(four_days.glob("logs/*/*")):
        (locate(logs) / file.parent.name / file.name).write_bytes(file.read_bytes())
    result = funnelrank.cycle(JOB, logs, ["cycle.keep=2"], out=out)
    on_disk = decisions(four_days / "out")
    assert [decision["metrics"] for decision in result["decisions"]] == [made["metrics"] for made in on_disk.values()]
    assert [entry.base_name for entry in (locate(out) / day(1)).entries()] == ["decision.json"]
    funnelrank.rollback(out)
    assert bundle_id(f"{out}/current") == bundle_id(f"{out}/{day(2)}/bundle")


def test_a_recipe_is_prepared_by_the_hour_and_gives_its_windows(tmp_path):
    hours, start = 6, datetime(2026, 1, 1, 21)
    rows = funnel(1500 * hours)
    shown_at = pa.array([start + timedelta(seconds=2.4 * row) for row in range(len(rows))])
    rows = rows.append_column("shown_at", shown_at)
    write(rows.drop_columns(["buy", "spend"]), tmp_path / "events.parquet")
    write(rows.filter(rows["buy"].to_numpy() > 0).select(["row", "shown_at"]), tmp_path / "buys.parquet")
    buy = {"table": str(tmp_path / "buys.parquet"), "by": "row", "time": "shown_at", "within": "2h"}
    recipe = {
        "events": str(tmp_path / "events.parquet"),
        "time": "shown_at",
        "outcomes": {"click": {"column": "click"}, "buy": buy},
        "period": "hour",
        "out": str(tmp_path / "log"),
    }
    result = funnelrank.cycle(JOB, recipe, out=tmp_path / "out", since="2026-01-01T22")
    assert statuses(result) == ["released"] * 4 and result["undecided"] == ["2026-01-02T02"]
    assert result["decisions"][-1]["learnt"] == {"click": ["2026-01-02T01"], "buy": ["2026-01-01T23"]}
    assert load_job(tmp_path / "out/2026-01-02T01/run/job.yaml").run.period == timedelta(hours=1)
    assert funnelrank.cycle(JOB, tmp_path / "log", out=tmp_path / "out")["decisions"] == []


def test_a_continued_hourly_recipe_has_the_daily_rows_and_a_day_without_buys_does_not_stop_it(tmp_path):
    rows = funnel(1500 * 8)
    seconds = 57.6 * np.arange(len(rows))
    rows = rows.append_column("shown_at", pa.array([datetime(2026, 1, 1) + timedelta(seconds=at) for at in seconds]))
    days = seconds // 86_400 + 1
    buy = {"table": str(tmp_path / "buys"), "by": "row", "time": "shown_at", "within": "10m"}
    outcomes = {"click": {"column": "click"}, "buy": buy}
    recipe = {"events": str(tmp_path / "events"), "time": "shown_at", "item": "colour", "outcomes": outcomes}
    hourly = recipe | {"period": "hour", "out": str(tmp_path / "hourly")}
    for today in (4, 8):
        is_new = (days <= today) & (days > today - 4)
        write(rows.filter(is_new).drop_columns(["buy", "spend"]), tmp_path / f"events/{today}.parquet")
        bought = is_new & (rows["buy"].to_numpy() > 0) & (days != 6)
        write(rows.filter(bought).select(["row", "shown_at"]), tmp_path / f"buys/{today}.parquet")
        if today == 4:
            funnelrank.prepare(hourly)
    with pytest.raises(UserError, match="gaps"):
        funnelrank.prepare(hourly)
    result = funnelrank.cycle(JOB, hourly, ["cycle.period=day"], out=tmp_path / "out", since=day(4))
    assert statuses(result)[:3] == ["released"] * 3 and result["undecided"] == [day(8)]
    assert day(6) not in [period for made in result["decisions"] for period in made["learnt"].get("buy", ())]
    assert funnelrank.prepare(hourly, ["outcomes.buy.gaps=unknown"])["continued_from"] == day(8)
    funnelrank.prepare(recipe | {"out": str(tmp_path / "daily")}, ["outcomes.buy.gaps=unknown"])
    by_hour, by_day = (read_rows(tmp_path / name, "row", "click", "buy", "dt") for name in ("hourly", "daily"))
    assert by_hour == by_day and len(list(tmp_path.glob(f"hourly/*/dt={day(2)}/hour=*"))) == 24
