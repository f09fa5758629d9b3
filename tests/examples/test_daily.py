import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import funnelrank
from funnelrank.job.load import load_job
from tests.logs import funnel, small_job, snapshot, write
from tests.programs import job_file

EXAMPLE = Path(__file__).parents[2] / "examples" / "daily"


def add_day(folder, number, table):
    write(table, folder / "logs" / f"dt=2026-01-0{number}" / "a.parquet").with_name("_SUCCESS").touch()


def test_a_bad_day_never_replaces_the_bundle_and_a_second_run_changes_nothing(tmp_path, capsys):
    job = job_file(small_job(tmp_path, train={"batch_size": 128, "optimizer": {"lr": 0.01}}), tmp_path)
    main, out = runpy.run_path(EXAMPLE / "run.py")["main"], tmp_path / "out"

    def served_after_a_run():
        main(job, tmp_path / "logs", out)
        return (out / "current").resolve().parent.name

    bad = funnel(3000, 2)
    bad = bad.set_column(bad.column_names.index("user"), "user", [bad["user"].to_numpy() ^ 1])  # the ids are mixed up
    for number, table in enumerate([funnel(1000, 1), bad, funnel(12_000, 3)], 1):
        add_day(tmp_path, number, table)
    assert served_after_a_run() == "2026-01-01"
    printed = capsys.readouterr()
    assert printed.out.split() == ["2026-01-01", "passed", "2026-01-02", "refused"] and "click's auc" in printed.err
    before = snapshot(out)
    assert served_after_a_run() == "2026-01-01" and snapshot(out) == before

    add_day(tmp_path, 4, funnel(3000, 4).drop_columns("price"))
    with pytest.raises(funnelrank.UserError, match='no column "price"'):
        served_after_a_run()
    assert (out / "current").resolve().parent.name == "2026-01-01"
    add_day(tmp_path, 4, funnel(3000, 4))
    assert served_after_a_run() == "2026-01-03"
    last = load_job(out / "2026-01-03" / "run" / "job.yaml")
    assert last.run.warm_start == str(out / "2026-01-01" / "run")
    assert [Path(each.path[0]).name for each in last.data.train] == ["dt=2026-01-02", "dt=2026-01-03"]
    assert json.loads((out / "2026-01-03" / "metrics.json").read_text())["score"]["buy"]["joint_auc"] > 0.7
    assert np.isfinite(funnelrank.Scorer.load(out / "current").score(funnel(5))["score"]).all()


def test_the_job_loads():
    assert list(load_job(EXAMPLE / "job.yaml").tasks) == ["click", "like"]
