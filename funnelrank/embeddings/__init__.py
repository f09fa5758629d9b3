"""The tables, their sharding plan and their initial weights."""

import logging
import warnings

from funnelrank.errors import UserError

# Notices about TorchRec's and FBGEMM's own internals, which a user can do nothing about.
_NOTICES = ("The topology was constructed directly", "is_fx_tracing will return true")
for _name in ("torchrec.distributed.planner.types", "torch.fx._symbolic_trace"):
    logging.getLogger(_name).addFilter(lambda record: not str(record.msg).startswith(_NOTICES))
for _start in ("Please use DTensor instead", "`torch.distributed.(reduce_scatter|all_gather_into)_tensor`"):
    warnings.filterwarnings("ignore", _start, FutureWarning)
warnings.filterwarnings("ignore", "TBE B200 optimization", UserWarning)  # FBGEMM's CUDA build says so on every card

# Checked here, not with the versions: a Ray head has no GPU, and runs its workers' image without loading FBGEMM.
try:
    import fbgemm_gpu  # noqa: F401
except OSError as _error:
    if "libnvidia-ml" not in str(_error.__cause__):
        raise
    raise UserError(
        "The CUDA build of FBGEMM is installed, but this machine has no NVIDIA driver. Install the driver, "
        "or install funnelrank with the `cpu` extra in a new environment. See docs/install.md."
    ) from _error
