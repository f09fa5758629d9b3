"""NCCL's collectives, carried by Gloo. A group's collectives run in order, on a stream of the group's own."""

import inspect

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.gpu.standin.operators import on_host
from tests.gpu.standin.runtime import blocks_of, current_stream_id, start_cuda, state
from tests.gpu.standin.timeline import timeline

# The first argument of each is what it writes.
_COLLECTIVES = (
    *("all_reduce", "all_to_all_single", "broadcast"),
    *("all_gather", "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor"),
)
_nccl_groups = []


def _is_nccl(group):
    return any((group or dist.group.WORLD) is known for known in _nccl_groups)


class Pending(dist.Work):
    """Waiting for a collective holds up the current stream, and not the host."""

    def __init__(self, work):
        super().__init__()
        self._work = work

    def wait(self, timeout=None):
        timeline.stream_waits(current_stream_id(), self._work.clock)
        return True


def _collective(name, by_gloo):
    signature = inspect.signature(by_gloo)

    def collective(*positional, **keywords):
        arguments = dict(signature.bind(*positional, **keywords).arguments)
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        on_cpu = tree_map_only(torch.Tensor, lambda tensor: on_host(tensor.detach()), arguments)
        if not _is_nccl(arguments.get("group")):
            if any(tensor.is_cuda for tensor in tensors):  # Gloo takes them through the host
                timeline.host_waits(name, current_stream_id())
            return by_gloo(**on_cpu)

        if {tensor.device for tensor in tensors} != {torch.device("cuda", dist.get_rank())}:
            raise RuntimeError(f"{name}: NCCL takes only tensors that are on this worker's own card")
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError("Tensors must be contiguous")
        if state.capturing:
            raise RuntimeError(f"{name} was called during a capture")
        by_gloo(**on_cpu | {"async_op": False})

        stream = f"nccl {(arguments.get('group') or dist.group.WORLD).group_name}"
        timeline.stream_waits(stream, timeline.clock(current_stream_id()))
        read, written = blocks_of(tensors), blocks_of(tree_leaves(next(iter(arguments.values()))))
        for block in read:  # torch keeps them from being reused until the collective is over
            block.recorded_streams.add(stream)
        pending = Pending(timeline.enqueue("collective", f"{name} of {tensors[0].dtype}", stream, read, written))
        if arguments.get("async_op"):
            return pending
        pending.wait()
        return None

    return collective


def torch_distributed():
    """Returns the functions that replace those of `torch.distributed`."""
    init_process_group, new_group, get_backend = dist.init_process_group, dist.new_group, dist.get_backend

    def init_over_gloo(backend=None, **options):
        if backend == "nccl":
            start_cuda()
        init_process_group("gloo", **options)
        if backend == "nccl":
            _nccl_groups.append(dist.group.WORLD)

    def new_group_over_gloo(*arguments, backend=None, **options):
        group = new_group(*arguments, backend="gloo", **options)
        if backend == "nccl" or (backend is None and _is_nccl(None)):
            _nccl_groups.append(group)
        return group

    return {
        "init_process_group": init_over_gloo,
        "new_group": new_group_over_gloo,
        "get_backend": lambda group=None: "nccl" if _is_nccl(group) else get_backend(group),
        **{name: _collective(name, getattr(dist, name)) for name in _COLLECTIVES},
    }
