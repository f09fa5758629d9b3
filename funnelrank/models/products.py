"""A layer's matrix product, by the library that is faster on this processor.

PyTorch gives products to MKL, which leaves half of an AMD processor's AVX-512 unused, and convolutions to oneDNN,
which uses all of it. A product is a convolution with a kernel of one pixel, where each row is a pixel.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight

_MKL_IS_SLOW = (
    torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
)
# With fewer images and one thread, PyTorch keeps a kernel of one pixel from oneDNN.
_IMAGES = 16
_FEWEST_ROWS, _NARROWEST = 512, 32


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`."""
    return (
        _as_convolution(inputs, weight, bias)
        if _suits(inputs, weight.shape)
        else functional.linear(inputs, weight, bias)
    )


def add_product(total: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """In place."""
    if _suits(inputs, weight.shape):
        return total.add_(_as_convolution(inputs, weight, None))
    return total.addmm_(inputs, weight.T)


def transposed_product(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, which is also the gradient of a kernel that turns `right` into `left`."""
    shape = (left.shape[1], right.shape[1])
    if not _suits(left, shape):
        return left.T @ right
    summed: Tensor = conv2d_weight(_as_images(right), (*shape, 1, 1), _as_images(left))
    return summed.flatten(1)


def goes_to_onednn(rows: int, shape: Sequence[int]) -> bool:
    """Whether a float32 batch's product with a matrix of this shape does, on the CPU."""
    return _MKL_IS_SLOW and rows >= _FEWEST_ROWS and rows % _IMAGES == 0 and min(shape) >= _NARROWEST


def _suits(inputs: Tensor, shape: Sequence[int]) -> bool:
    """oneDNN writes code for each new shape, so histories, whose length changes with the batch, are left to MKL."""
    if torch.jit.is_tracing() or torch.compiler.is_compiling():  # their graphs must take any number of rows
        return False
    is_plain = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_plain and inputs.dim() == 2 and goes_to_onednn(len(inputs), shape)


def _as_convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.conv2d(_as_images(inputs), weight[:, :, None, None], bias).permute(0, 2, 3, 1).flatten(0, 2)


def _as_images(rows: Tensor) -> Tensor:
    """Channels last is the rows' own order in memory, so nothing is copied."""
    return rows.contiguous().view(_IMAGES, -1, 1, rows.shape[1]).permute(0, 3, 1, 2)
