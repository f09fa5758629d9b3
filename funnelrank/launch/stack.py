"""Checks that torch, TorchRec and FBGEMM are there and belong together, without importing them."""

from importlib import metadata

from funnelrank.errors import UserError

# Each release of torch, and the matching release of TorchRec and FBGEMM.
_RELEASES = {"2.11": "1.6", "2.12": "1.7", "2.13": "1.8", "2.14": "1.9"}
_LOCKED = "2.13"
_CUDA_BUILD, _CPU_BUILD = "fbgemm-gpu", "fbgemm-gpu-cpu"
_TORCHREC_NEEDS = {"tensordict": "", "torchmetrics": "==1.0.3", "tqdm": "", "pyre-extensions": ""}


def require_stack() -> None:
    installed: dict[str, str] = {}
    for name in ("torch", "torchrec", _CUDA_BUILD, _CPU_BUILD, *_TORCHREC_NEEDS):
        for distribution in metadata.distributions(name=name):
            installed.setdefault(name, distribution.version)
    if problem := stack_problem(installed):
        raise UserError(problem)


def stack_problem(installed: dict[str, str]) -> str | None:
    """What is wrong with these package versions, and the command that fixes it."""

    def release(name: str) -> str:
        return ".".join(installed.get(name, "").split(".")[:2])

    builds = [name for name in (_CUDA_BUILD, _CPU_BUILD) if name in installed]
    torch = release("torch") if release("torch") in _RELEASES else _LOCKED
    wanted, cpu_torch = _RELEASES[torch], installed.get("torch", "").endswith("+cpu")
    if missing := [name for name in ("torch", "torchrec", *_TORCHREC_NEEDS) if name not in installed]:
        cause = f"{', '.join(missing)} {'is' if len(missing) == 1 else 'are'} not installed"
    elif len(builds) != 1:
        cause = "both builds of FBGEMM are installed" if builds else "FBGEMM is not installed"
    elif cpu_torch and builds == [_CUDA_BUILD]:
        cause = "the CUDA build of FBGEMM is installed beside a CPU build of torch"
    elif (release("torch"), release("torchrec"), release(builds[0])) != (torch, wanted, wanted):
        cause = ", ".join(f"{name} {installed[name]}" for name in ("torch", "torchrec", builds[0])) + " do not match"
    else:
        return None
    clear = f"pip uninstall -y {' '.join(builds)} && " if builds else ""
    needs = " ".join(name + pin for name, pin in _TORCHREC_NEEDS.items())

    def command(build: str) -> str:
        pinned = f"'torchrec=={wanted}.*' '{build}=={wanted}.*'"
        return f"{clear}pip install 'torch=={torch}.*' {needs} && pip install --no-deps {pinned}"

    for_gpu = "" if cpu_torch else f"\nFor GPUs, run:\n  {command(_CUDA_BUILD)}"
    for_cpu = f"For CPUs, run:\n  {command(_CPU_BUILD)}"
    return f"This command needs torch, TorchRec and FBGEMM, but {cause}. {for_cpu}{for_gpu}"
