"""The tables, their sharding plan and their initial weights."""

import logging
import warnings

# Notices about TorchRec's own internals, which a user can do nothing about.
_NOTICES = ("The topology was constructed directly", "is_fx_tracing will return true")
for _name in ("torchrec.distributed.planner.types", "torch.fx._symbolic_trace"):
    logging.getLogger(_name).addFilter(lambda record: not str(record.msg).startswith(_NOTICES))
for _start in ("Please use DTensor instead", "`torch.distributed.(reduce_scatter|all_gather_into)_tensor`"):
    warnings.filterwarnings("ignore", _start, FutureWarning)
