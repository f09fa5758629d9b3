"""No command looks up a name or opens a connection that the user did not ask for."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.main import get_group

from funnelrank.cli.commands import app
from tests.logs import funnel, small_job, write
from tests.programs import job_file
from tests.releases.cycles import add_days
from tests.servers.processes import LOOPBACK, tool

# They share one process, since each would spend most of its time importing torch.
COMMANDS = [
    "simulate --rows 1000 --out simulated",
    "prepare recipe.yaml",
    "state load prepared/state store.sqlite",
    "init train --label click",
    "check job.yaml --speed",
    "plan job.yaml --gpus 2",
    "train job.yaml",
    "train job.yaml run.dir=pair launch.workers=2",
    "tune job.yaml --trials 1 --seeds 1 --out search",
    "runs search",
    "evaluate run test",
    "fuse run",
    "baseline job.yaml",
    "compare run pair test",
    "report run --out report.html",
    "importance run test",
    "predict run test --out predictions.parquet",
    "export run --out bundle",
    "describe bundle",
    "cycle job.yaml days --out releases",
    "rollback releases",
]
PROGRAM = """
import os, sys
from pathlib import Path
from funnelrank.cli.commands import app
from tests.server.client import serving

for command in sys.argv[1:]:
    assert not app(command.split(), standalone_mode=False), command
with serving("bundle", Path.cwd()) as server:
    request = {"candidates": [{"user": 1, "colour": "red", "price": 0.5}]}
    server.until(lambda: server.call("/score", request)[0] == 200)
"""


@pytest.fixture
def run_watched(tmp_path):
    """Returns a function that runs Python as on a user's machine, and returns the hosts that it tried to reach.

    Nothing of this environment is passed on: ONNX Runtime, for one, sends nothing when it finds that it runs in CI.
    """
    source, library = Path(__file__).with_name("network_watch.cpp"), tmp_path / "network_watch.so"
    subprocess.run([tool("g++"), "-shared", "-fPIC", source, "-o", library], check=True)
    (tmp_path / "home").mkdir()
    (tmp_path / "hosts").touch()
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path / "home"),
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "LD_PRELOAD": str(library),
        "NETWORK_WATCH": str(tmp_path / "hosts"),
    }

    def run(program, *arguments):
        command = [sys.executable, "-c", program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return set((tmp_path / "hosts").read_text().split())

    return run


def test_no_command_reaches_beyond_loopback_or_stores_a_device_id(run_watched, tmp_path):
    assert {command.split()[0] for command in COMMANDS} | {"serve"} == get_group(app).commands.keys()
    for seed, part in enumerate(("train", "valid", "test")):
        write(funnel(2000, seed), tmp_path / part / "a.parquet")
    add_days(tmp_path / "days", 1, 3)
    job_file(small_job(tmp_path, data={"valid": str(tmp_path / "valid")}), tmp_path)
    (tmp_path / "events.csv").write_text("user,shown_at\n1,2026-05-01 10:00:00\n2,2026-05-02 10:00:00\n")
    recipe = {"events": "events.csv", "time": "shown_at", "split": {}, "out": "prepared"}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    assert run_watched(PROGRAM, *COMMANDS) == {LOOPBACK}
    # ONNX Runtime sends its events only after some seconds, but it stores them and a device id at once.
    assert [file for file in (tmp_path / "home").rglob("*") if "Microsoft" in file.parts] == []


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_unless_the_user_has_chosen(given, expected):
    program = "import funnelrank, os; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    environment = {"PYTHONPATH": str(Path(__file__).parents[2])} | given
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip() == expected
