"""The activations, with a form of SiLU that compiles to faster code on a CPU.

The compiler calls a library for each exponential, and those calls are much of what a compiled SiLU costs.
A ratio of two polynomials needs no call.
"""

from typing import Any

import torch
from torch import Tensor, nn


class _Silu(nn.SiLU):
    def forward(self, inputs: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and inputs.is_cpu and inputs.dtype == torch.float32:
            return _RationalSilu.apply(inputs)
        return super().forward(inputs)


ACTIVATIONS = {"silu": _Silu, "gelu": nn.GELU, "relu": nn.ReLU}


class _RationalSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        return inputs * _sigmoid(inputs)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        sigmoid, bounded = _sigmoid(*ctx.saved_tensors)
        return gradient * sigmoid * (1 + bounded * (1 - sigmoid))


def _sigmoid(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The sigmoid, within 2e-7 in float32; and the inputs, cut to the range of this minimax fit.

    The numbers are literals, since the compiler would take a named float for an input of the graph.
    """
    bounded = inputs.clamp(-17, 17)
    sq = bounded * bounded
    above = (((1.37687596e-11 * sq + 8.25060075e-8) * sq + 5.509089e-5) * sq + 8.37887748e-3) * sq + 0.249999986
    below = (((3.15375103e-9 * sq + 5.21201059e-6) * sq + 1.6244454e-3) * sq + 0.116848788) * sq + 1
    return 0.5 + bounded * above / below, bounded
