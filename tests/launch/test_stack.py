import subprocess
import sys

import pytest

from funnelrank.launch.stack import stack_problem

NEEDS = dict.fromkeys(["tensordict", "torchmetrics", "tqdm", "pyre-extensions"], "1.0")
CPU = NEEDS | {"torch": "2.13.0+cpu", "torchrec": "1.8.0", "fbgemm-gpu-cpu": "1.8.0"}


@pytest.mark.parametrize(
    "installed",
    [
        CPU,
        NEEDS | {"torch": "2.14.1", "torchrec": "1.9.0", "fbgemm-gpu": "1.9.0"},
        NEEDS | {"torch": "2.11.0+cu130", "torchrec": "1.6.1", "fbgemm-gpu-cpu": "1.6.0"},
    ],
)
def test_versions_that_go_together_pass(installed):
    assert stack_problem(installed) is None


@pytest.mark.parametrize(
    ("installed", "cause", "command"),
    [
        ({}, "torch, torchrec", "pip install --no-deps 'torchrec==1.8.*' 'fbgemm-gpu-cpu==1.8.*'"),
        (CPU | {"fbgemm-gpu": "1.8.0"}, "both builds", "pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && "),
        (
            NEEDS | {"torch": "2.13.0+cpu", "torchrec": "1.8.0", "fbgemm-gpu": "1.8.0"},
            "CUDA build",
            "uninstall -y fbgemm-gpu &&",
        ),
        (CPU | {"torch": "2.14.1"}, "torch 2.14.1, torchrec 1.8.0", "'torchrec==1.9.*' 'fbgemm-gpu==1.9.*'"),
    ],
)
def test_a_broken_install_is_answered_with_the_command_that_fixes_it(installed, cause, command):
    problem = stack_problem(installed)
    assert cause in problem and command in problem


def test_the_cuda_build_without_a_driver_is_a_clear_error(tmp_path):
    """The stand-in fails as fbgemm-gpu 1.8 does, since that build cannot be installed beside the CPU build."""
    cause = "libnvidia-ml.so.1: cannot open shared object file: No such file or directory"
    (tmp_path / "fbgemm_gpu.py").write_text(f"raise OSError('Could not load this library') from OSError({cause!r})")
    command = [sys.executable, "-c", "import funnelrank.embeddings"]
    error = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr.splitlines()[-1]
    assert "UserError" in error and "no NVIDIA driver" in error
