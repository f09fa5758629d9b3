"""Writes a benchmark's figures as JSON, with the hardware and the versions that gave them."""

import json
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
_PACKAGES = (
    "funnelrank",
    "torch",
    "torchrec",
    "fbgemm-gpu",
    "fbgemm-gpu-cpu",
    "pyarrow",
    "numpy",
    "onnxruntime",
    "xgboost-cpu",
    "duckdb",
    "torch-rechub",
)


def record(name: str, figures: dict[str, Any], folder: Path = RESULTS) -> None:
    """Prints the figures, and writes `folder/name.json`."""
    versions = {package: each.version for package in _PACKAGES for each in metadata.distributions(name=package)}
    document = {"version": 1, "hardware": _hardware(), "versions": versions, "figures": figures}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(document, indent=2) + "\n")
    print(json.dumps(figures, indent=2))


def _hardware() -> dict[str, Any]:
    import torch

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return {
        "cpu": next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "gpus": [torch.cuda.get_device_name(at) for at in range(torch.cuda.device_count())],
        "python": platform.python_version(),
    }
