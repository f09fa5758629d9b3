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
