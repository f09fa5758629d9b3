import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_each_of_200_faults_ends_in_the_right_model_or_a_clear_refusal(tmp_path):
    own_mounts = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    mount = shlex.join(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", str(tmp_path)])
    if subprocess.run([*own_mounts, "sh", "-c", mount]).returncode:
        pytest.skip("this user may not mount a small disk in a namespace of its own")
    soak = shlex.join([sys.executable, "-m", "tests.soak.trials", str(tmp_path), "0", "200"])
    done = subprocess.run(
        [*own_mounts, "sh", "-c", f"{mount} && {soak}"], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout.splitlines()[-1])
    assert len(counts["faults"]) == 6 and sum(counts["endings"].values()) == 200
