"""One ranking model for many goals, from Parquet logs, on a laptop or a cluster.

The names in `__all__` are the public API. Every sub-package is private.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from funnelrank.cores import limit_thread_pools
from funnelrank.errors import Error, Stopped, UserError

if TYPE_CHECKING:
    from funnelrank.scorer.scorer import Scorer
    from funnelrank.workflows.baseline import baseline
    from funnelrank.workflows.check import check
    from funnelrank.workflows.compare import compare
    from funnelrank.workflows.cycle import cycle
    from funnelrank.workflows.describe import describe
    from funnelrank.workflows.evaluate import evaluate
    from funnelrank.workflows.export import export
    from funnelrank.workflows.fuse import fuse
    from funnelrank.workflows.importance import importance
    from funnelrank.workflows.init import init
    from funnelrank.workflows.list_runs import list_runs
    from funnelrank.workflows.load_state import load_state
    from funnelrank.workflows.plan import plan
    from funnelrank.workflows.predict import predict
    from funnelrank.workflows.prepare import prepare
    from funnelrank.workflows.report import report
    from funnelrank.workflows.rollback import rollback
    from funnelrank.workflows.serve import serve
    from funnelrank.workflows.simulate import simulate
    from funnelrank.workflows.train import train
    from funnelrank.workflows.tune import tune

# ONNX Runtime sends usage data to Microsoft unless this is set when it starts. It is set here, before any module of
# ours can import it, and the processes that funnelrank starts inherit it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
limit_thread_pools()

__all__ = [
    "Error",
    "Scorer",
    "Stopped",
    "UserError",
    "baseline",
    "check",
    "compare",
    "cycle",
    "describe",
    "evaluate",
    "export",
    "fuse",
    "importance",
    "init",
    "list_runs",
    "load_state",
    "plan",
    "predict",
    "prepare",
    "report",
    "rollback",
    "serve",
    "simulate",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    """Loads a verb when it is first used, so that `--help` and a job file's errors wait for nothing."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "scorer.scorer" if name == "Scorer" else f"workflows.{name}"
    return getattr(import_module(f"funnelrank.{module}"), name)


def __dir__() -> list[str]:
    return __all__
