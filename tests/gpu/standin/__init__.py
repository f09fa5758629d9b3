"""A stand-in for CUDA cards and NCCL, on the CPU build of torch.

    python -m tests.gpu.standin CARDS COMMAND...

Tensors really are on `cuda:N`, in the host's memory (`device.cpp`), and every operator runs its CPU kernel at once
(`operators.py`). `runtime.py` has streams and graphs, and `nccl.py` has collectives. `timeline.py` works out in which
order a real card could have done all that, and reports races.

It shows nothing of speed, of CUDA's own kernels and their rounding, of Triton, or of the UVM cache's contents. It uses
torch's internals, so a new release of torch may need changes here.
"""
