"""What `torch.cuda` offers: cards, streams and graphs.

A test describes other cards with these variables, which are read at each use:

    STANDIN_CAPABILITY   such as 7.5
    STANDIN_BYTES        a card's memory
    STANDIN_OLD_DRIVER   if it is set, the cards can be counted, but CUDA does not start
"""

import os
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

from tests.gpu.standin.timeline import timeline

# What PyPI's torch 2.13 was compiled for.
_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
_stream_ids = count(1)
state = SimpleNamespace(capturing=None, forbids_waits=False)


def current_stream_id():
    return torch.ops.standin.current_stream.default()


def blocks_of(tensors):
    """Returns the memory of those tensors that are on a card, and fails if the card cannot hold it."""
    home, before = None if state.capturing else current_stream_id(), timeline.bytes_in_use
    blocks = [timeline.block_of(tensor.untyped_storage(), home) for tensor in tensors if tensor.is_cuda]
    if timeline.bytes_in_use > before and timeline.bytes_in_use > card_bytes():
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return [block for block in blocks if block.bytes]


def card_bytes():
    return int(os.environ.get("STANDIN_BYTES", 80 * 2**30))


def host_waits(name, stream):
    if state.capturing:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({name})")
    if state.forbids_waits:
        raise RuntimeError(f"called a synchronizing CUDA operation ({name})")
    timeline.host_waits(name, stream)


class Stream:
    def __init__(self, device=None, stream_id=None):
        self.stream_id = next(_stream_ids) if stream_id is None else stream_id

    def wait_stream(self, other):
        timeline.stream_waits(self.stream_id, timeline.clock(other.stream_id))

    def synchronize(self):
        host_waits("Stream.synchronize", self.stream_id)


@contextmanager
def on_stream(stream):
    before = current_stream_id()
    torch.ops.standin.set_stream(stream.stream_id)
    try:
        yield
    finally:
        torch.ops.standin.set_stream(before)


def record_stream(tensor, stream):
    if not tensor.is_cuda:
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend.")
    for block in blocks_of([tensor]):
        block.recorded_streams.add(stream.stream_id)


class Graph:
    """A replay runs the same kernels on the same memory, and none of the caller's Python.

    All of that memory stays in use for as long as the graph lives, which is more than a real graph's pool takes.
    """

    def __init__(self):
        self._kernels, self._read, self._written = [], [], []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.stream = current_stream_id()
        if not self.stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        state.capturing = self

    def add(self, kernel, outputs, read, written):
        """`outputs` has what `kernel` returned, with None for each result that it did not allocate."""
        if current_stream_id() != self.stream:
            raise RuntimeError("CUDA error: a kernel was launched on another stream than the one that is capturing")
        self._kernels.append((kernel, outputs))
        self._read += read
        self._written += written

    def capture_end(self):
        state.capturing = None

    def replay(self):
        for kernel, outputs in self._kernels:
            for output, result in zip(outputs, tree_leaves(kernel()), strict=True):
                if output is not None:
                    output.copy_(result)
        timeline.enqueue("graph", "replay", current_stream_id(), self._read, self._written)


def card_properties(device=None):
    major, minor = map(int, os.environ.get("STANDIN_CAPABILITY", "9.0").split("."))
    return SimpleNamespace(name="stand-in card", major=major, minor=minor, total_memory=card_bytes())


def is_available():
    return "STANDIN_OLD_DRIVER" not in os.environ


def start_cuda():
    if not is_available():
        raise RuntimeError("The NVIDIA driver on your system is too old.")


def set_device(device):
    start_cuda()
    torch.ops.standin.set_card(device if isinstance(device, int) else torch.device(device).index)


def synchronize(device=None):
    if state.capturing:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing (synchronize)")
    timeline.host_waits("synchronize")


def do_nothing(*_):
    pass


TORCH_CUDA = {
    "_lazy_init": start_cuda,
    "is_available": is_available,
    "device_count": lambda: int(os.environ["STANDIN_CARDS"]),
    "set_device": set_device,
    "current_device": lambda: torch.ops.standin.current_card(),
    "get_device_properties": card_properties,
    "get_arch_list": lambda: _ARCHITECTURES,
    "is_bf16_supported": lambda including_emulation=True: True,
    "memory_reserved": lambda device=None: timeline.bytes_in_use,
    "empty_cache": do_nothing,
    "Stream": Stream,
    "stream": on_stream,
    "current_stream": lambda device=None: Stream(stream_id=current_stream_id()),
    "synchronize": synchronize,
    "set_sync_debug_mode": lambda mode: setattr(state, "forbids_waits", mode == "error"),
    "CUDAGraph": Graph,
    "graph_pool_handle": object,
    "is_current_stream_capturing": lambda: state.capturing is not None,
    # The kernels are the CPU's, so they draw from its generator.
    "manual_seed": torch.default_generator.manual_seed,
    "manual_seed_all": do_nothing,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda rng_state, device=None: torch.set_rng_state(rng_state),
}
