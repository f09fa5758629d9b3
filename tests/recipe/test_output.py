"""The log appears whole, and leads on to a job."""

import os
import re
import shlex
import subprocess
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import yaml
from typer.testing import CliRunner

import funnelrank
from funnelrank.cli.commands import app
from funnelrank.job import syntax
from funnelrank.job.load import load_document
from funnelrank.recipe.connection import scratch_database
from funnelrank.recipe.recipe import Recipe
from funnelrank.storage import locate
from funnelrank.workflows.data import scan_data
from tests.logs import funnel, small_job
from tests.programs import COMMAND, run, started, wait_for
from tests.recipe.recipes import CLICK, IMPRESSIONS, RECIPE, prepared, save, written

THREE_PARTS = {"split": {"valid": "2026-05-02", "test": "2026-05-03"}}


def test_a_new_log_replaces_all_of_the_earlier_one_and_no_other_folder():
    save()
    prepared(**THREE_PARTS)
    save(impressions=IMPRESSIONS.replace("2026-05", "2026-06"))
    assert [(row["part"], row["shown_at"].month) for row in prepared()] == [("train", 6)] * 3
    with pytest.raises(funnelrank.UserError, match=r"holds .*part-0\.parquet, which the recipe reads"):
        prepared(events="logs/train")
    Path("logs/_PREPARED").unlink()
    with pytest.raises(funnelrank.UserError, match="is not an earlier output of prepare, and holds state"):
        prepared()


@pytest.mark.parametrize("signal", ["terminate", "kill"])
def test_a_signal_while_it_writes_leaves_the_earlier_log(tmp_path, monkeypatch, signal):
    save()
    earlier = prepared(**THREE_PARTS)
    save(clicks="shown_at,x\n" + "".join(f"{10**9 + 86_400 * day},1\n" for day in range(5000)))
    Path("recipe.yaml").write_text(yaml.safe_dump(RECIPE | {"events": "clicks.csv"}))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    with started("prepare", "recipe.yaml", log=tmp_path / "log") as process:
        wait_for(lambda: any(Path("logs").glob(".draft/train/*")), process)
        getattr(process, signal)()
        code = process.wait(60)
    assert written() == earlier
    if signal == "terminate":
        assert code == 143 and not any(scratch.iterdir())
    else:
        assert any(scratch.glob("*/database/*"))
        monkeypatch.setattr("tempfile.tempdir", str(scratch))
        with scratch_database(None) as running:
            prepared()
            assert list(scratch.iterdir()) == [running.folder]  # the dead one's files are gone, and the live one's stay
    assert not Path("logs/.draft").exists()


@pytest.mark.parametrize(("events", "size"), [("a.csv", "8k"), ("a.csv", "1m"), ("a.csv", "5m"), ("a.parquet", "1m")])
def test_a_full_temporary_disk_is_a_clear_error_and_leaves_the_earlier_log(tmp_path, events, size):
    save()
    earlier = prepared()
    rows = pa.table({"shown_at": 10**9 + np.arange(130_000), "x": np.random.default_rng(0).random(130_000)})
    pyarrow.csv.write_csv(rows, "a.csv")
    pq.write_table(rows, "a.parquet")
    Path("recipe.yaml").write_text(yaml.safe_dump(RECIPE | {"events": events}))
    Path("disk").mkdir()
    own_mounts = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    mount = f"mount -t tmpfs -o size={size} tmpfs disk"
    if subprocess.run([*own_mounts, "sh", "-c", mount]).returncode:
        pytest.skip("this user may not mount a small disk in a namespace of its own")
    command = shlex.join(["env", f"TMPDIR={tmp_path}/disk", *COMMAND, "prepare", "recipe.yaml"])
    script = f"{mount} && {command}; status=$?; ls disk; exit $status"
    done = subprocess.run([*own_mounts, "sh", "-c", script], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr
    assert re.search(rf"No space left.*{tmp_path}/disk is full.*TMPDIR", done.stderr.splitlines()[-1])
    assert written() == earlier


def test_from_s3_to_s3(s3):
    root = f"s3://{s3.bucket}/prepare"
    save()
    pq.write_table(
        pyarrow.csv.read_csv(
            "clicks.csv", convert_options=pyarrow.csv.ConvertOptions(column_types={"user_id": "string"})
        ),
        f"{s3.bucket}/prepare/clicks/a.parquet",
        filesystem=s3.filesystem(),
    )
    locate(f"{root}/shown.csv").write_text(IMPRESSIONS)
    keys = {
        "events": f"{root}/*.csv",
        "outcomes": {"click": CLICK | {"table": f"{root}/clicks"}},
        "out": f"{root}/logs",
    }
    funnelrank.prepare(RECIPE | keys | THREE_PARTS)
    assert scan_data(f"{root}/logs/test").rows == 1
    funnelrank.prepare(RECIPE | keys)
    assert [each.base_name for each in locate(f"{root}/logs").entries()] == [".lock", "_PREPARED", "state", "train"]
    files = scan_data({"path": f"{root}/logs/train", "require_success": True}).files
    rows = [
        row
        for file in files
        for row in pq.read_table(file.location.path, filesystem=s3.filesystem(), partitioning=None).to_pylist()
    ]
    assert [row["click"] for row in rows] == [1, 0, None]


def test_duckdb_fetches_no_extension():
    with scratch_database(None) as db:
        settings = (
            "SELECT current_setting('autoinstall_known_extensions'), current_setting('autoload_known_extensions')"
        )
        assert db.first(settings) == (False, False)


def test_the_verb_is_still_a_function_once_it_has_run():
    save()
    prepared()
    assert all(callable(getattr(funnelrank, name)) for name in ("prepare", "list_runs", "tune"))


def test_a_csv_file_given_to_init_or_train_gets_a_recipe_that_leads_to_a_job(tmp_path):
    rows = funnel(600)
    rows = rows.append_column("Shown at", [[f"2026-05-{1 + at // 30:02d} 10:{at % 30:02d}" for at in range(600)]])
    pyarrow.csv.write_csv(rows, "my log.csv", pyarrow.csv.WriteOptions(delimiter=";"))
    with pytest.raises(funnelrank.UserError) as to_train:
        funnelrank.train(small_job(tmp_path, data={"train": "my log.csv"}))
    to_init = run("init", "my log.csv", "--label", "click")
    assert to_init.returncode == 2 and to_init.stderr == f"error: {to_train.value}\n"
    Path("recipe.yaml").write_text(to_init.stderr.partition("\n\n")[2])
    printed = CliRunner().invoke(app, ["prepare", "recipe.yaml"], catch_exceptions=False).stdout
    assert re.search(r"^valid +2026-05-17 10:00:00 +2026-05-18 10:29:00 +60$", printed, re.MULTILINE)
    command = shlex.split(printed.splitlines()[-1].replace("COLUMN", "click"))
    assert command[0] == "funnelrank" and command[-2:] == [">", "job.yaml"]
    job = yaml.safe_load(CliRunner().invoke(app, command[1:-2], catch_exceptions=False).stdout)
    assert (job["data"]["train"], job["data"]["valid"]) == ("logs/train", "logs/valid") and "weekday" in job["features"]


def test_it_prints_the_share_with_no_match_and_what_was_credited():
    save()
    recipe = RECIPE | {
        "join": {"table": "users.csv", "by": "user_id"},
        "outcomes": {"click": CLICK | {"sum": "amount"}},
    }
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    printed = (
        CliRunner().invoke(app, ["prepare", "recipe.yaml", "outcomes.click.within=1m"], catch_exceptions=False).stdout
    )
    assert "users.csv: 33.33% of the events have no match." in printed and "click: 1 of 2 are credited" in printed
    assert printed.endswith("funnelrank init logs/train --label click click_amount > job.yaml\n")


def test_the_manuals_recipe_loads():
    (recipe,) = re.findall(
        r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/reference/prepare.md").read_text(), re.DOTALL
    )
    assert load_document(Recipe, syntax.parse(recipe), []).outcomes["order"].within == timedelta(days=7)
