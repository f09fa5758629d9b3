"""A user's own module as an expert or a tower."""

import inspect
import pkgutil
from typing import Any

import torch
from torch import Tensor, nn

from funnelrank.errors import UserError
from funnelrank.models.layers import Seeded, initialise


class Plugin(Seeded):
    """Builds `Class(inputs, outputs, **options)`, which maps [batch, inputs] to [batch, outputs]."""

    def __init__(self, key: str, target: str, options: dict[str, Any] | None, inputs: int, outputs: int) -> None:
        super().__init__()
        self._about = f"{key}: {target}"
        self._arguments, self._options = (inputs, outputs), options or {}
        try:
            self._build = pkgutil.resolve_name(target)
        except Exception as error:  # importing runs the user's code, which can raise anything
            raise UserError(
                f"{self._about} cannot be imported ({error!r}). Install it, or add its folder to PYTHONPATH."
            ) from error
        if not (inspect.isclass(self._build) and issubclass(self._build, nn.Module)):
            raise UserError(f"{self._about} is not a subclass of torch.nn.Module.")

    def initialise(self, seed: int) -> None:
        inputs, outputs = self._arguments
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                self.module: nn.Module = self._build(inputs, outputs, **self._options)
                initialise(self.module, seed)  # it may be made of our own layers
                with torch.enable_grad():
                    output = self.module.eval()(torch.zeros(2, inputs, requires_grad=True))
                    output.sum().backward()
            except Exception as error:
                raise UserError(
                    f"{self._about} failed ({error!r}). It is built as Class({inputs}, {outputs}, **options), "
                    f"and called on a tensor of [batch, {inputs}]."
                ) from error
        self.module.train()
        if (shape := tuple(output.shape)) != (2, outputs):
            raise UserError(f"{self._about} must return [batch, {outputs}], but for two rows it gave {list(shape)}.")
        if idle := [name for name, each in self.module.named_parameters() if each.requires_grad and each.grad is None]:
            raise UserError(f"{self._about} never uses {idle[0]}, which DDP would wait for. Use it, or remove it.")
        self.module.zero_grad()
        norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
        if any(isinstance(module, norms) for module in self.module.modules()):
            raise UserError(f"{self._about} uses BatchNorm, which depends on the number of workers. Use LayerNorm.")

    def forward(self, inputs: Tensor) -> Tensor:
        # A copy, since the module may `view` it, or change it in place while others still read it.
        return self.module(inputs.clone(memory_format=torch.contiguous_format))
