import json
import os
import pty
import re
import subprocess
import tomllib
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from tests.logs import columns, funnel, small_job, snapshot, write
from tests.programs import COMMAND, job_file, run


def test_from_a_simulated_log_to_predictions(tmp_path):
    assert run("simulate", "--rows", 3000, "--days", 3, "--out", "logs", cwd=tmp_path).returncode == 0
    assert ds.dataset(tmp_path / "logs").count_rows() == 3000
    (tmp_path / "job.yaml").write_text(
        "run: {dir: run}\n"
        "data:\n"
        "  train: {path: logs, where: {dt: [2026-01-01, 2026-01-02]}, require_success: true}\n"
        "  order: by_partition\n"
        "features: {item_id: {type: id}, dt: {type: category}}\n"
        "tasks: {'[b]click': {label: click}, buy: {label: conversion, given: '[b]click'}}\n"
    )
    trained = run("train", "job.yaml", "train.epochs=1", cwd=tmp_path)
    assert json.loads(trained.stdout)["rows"] == 2000
    lines = trained.stderr.splitlines()
    assert re.fullmatch(r"step 2/2: [\d,]+ rows/s, 0:00:00 left; loss: \[b]click [\d.]+, buy [\d.]+", lines[-2])
    assert re.fullmatch(r"Share of the steps' time: data \d+%, lookup \d+%, dense \d+%, exchange 0%\.", lines[-1])
    assert all(line.startswith(("step ", "data.train: ")) for line in lines[:-1]), "a library's noise reached the user"

    result = json.loads(run("evaluate", "run", "logs/dt=2026-01-03", "--json", cwd=tmp_path).stdout)
    table = run("evaluate", "run", "logs/dt=2026-01-03", cwd=tmp_path).stdout
    assert re.search(rf"^\[b]click +1,000 +{result['tasks']['[b]click']['auc']:.4f}", table, re.MULTILINE)
    run("predict", "run", "logs", "--out", "p.parquet", "--keep", "row_id", "--keep", "dt", cwd=tmp_path)
    assert columns(tmp_path / "p.parquet")["row_id"].tolist() == list(range(3000))


def test_a_terminal_gets_a_bar(tmp_path):
    write(funnel(640), tmp_path / "train" / "a.parquet")
    screen, terminal = pty.openpty()
    command, environment = (
        [*COMMAND, "train", job_file(small_job(tmp_path), tmp_path)],
        {"TERM": "xterm", "COLUMNS": "160"},
    )
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal, env=os.environ | environment):
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # which is how a terminal ends
            while chunk := os.read(screen, 4096):
                shown += chunk
    assert re.search(r"━.*10/10.*rows/s.*left; loss:\s+click", shown.decode(), re.DOTALL)


def cut_short(folder):
    file = folder / "train" / "a.parquet"
    file.write_bytes(file.read_bytes()[:-20])


def with_column(name, values):
    return lambda folder: write(
        funnel(2).drop_columns(name).append_column(name, pa.array(values)), folder / "train" / "b.parquet"
    )


BAD_INPUT = {
    "missing column": (
        lambda folder: write(funnel(2).rename_columns({"price": "prize"}), folder / "train" / "b.parquet"),
        r'b\.parquet: no column "price", which features\.price needs\. Did you mean "prize"\?',
    ),
    "label out of range": (with_column("click", [1, 2]), r'b\.parquet: label "click" holds 2.*equals: 2'),
    "text for a number": (with_column("price", ["1", "2"]), r'b\.parquet: column "price" holds string.*Cast it'),
    "no files": (
        lambda folder: (folder / "train" / "a.parquet").unlink(),
        r"data\.train: no files at \S+train\. Check",
    ),
    "no rows": (lambda folder: write(funnel(0), folder / "train" / "a.parquet"), r"data\.train: no rows in 1 file"),
    "truncated file": (cut_short, r"a\.parquet: the footer cannot be read.*write it again"),
    "a folder of other things": (
        lambda folder: write(funnel(1), folder / "run" / "mine.parquet"),
        r"run\.dir: .*mine\.parquet",
    ),
    "no job file": (lambda folder: (folder / "job.yaml").unlink(), r"job\.yaml: cannot read the job file"),
}


@pytest.mark.parametrize("fault", BAD_INPUT)
def test_bad_input_exits_2_with_one_message_and_writes_nothing(tmp_path, fault):
    write(funnel(100), tmp_path / "train" / "a.parquet")
    file, (spoil, message) = job_file(small_job(tmp_path), tmp_path), BAD_INPUT[fault]
    spoil(tmp_path)
    before = snapshot(tmp_path)
    done = run("train", file)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert re.search(message, done.stderr)
    assert snapshot(tmp_path) == before


def test_simulate_and_evaluate_refuse_a_folder_of_other_things(tmp_path):
    write(funnel(1), tmp_path / "a.parquet")
    for arguments, message in [
        (("simulate", "--rows", 5, "--out", tmp_path), "is not an empty folder"),
        (("evaluate", tmp_path, tmp_path), "is not a run folder"),
    ]:
        done = run(*arguments)
        assert done.returncode == 2 and message in done.stderr


def test_version_is_the_packages():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    done = run("--version")
    assert (done.returncode, done.stdout) == (0, f"funnelrank {project['version']}\n")
