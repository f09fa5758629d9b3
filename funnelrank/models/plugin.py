"""A user's own module as an expert or a tower."""

import copy
import inspect
import pickle
import pkgutil
import random
from typing import Any

import numpy as np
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
        self.module.zero_grad()
        norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
        if any(isinstance(module, norms) for module in self.module.modules()):
            raise UserError(
                f"{self._about} uses BatchNorm, whose result depends on the number of workers. Use LayerNorm."
            )

    def why_dynamic(self) -> str | None:
        """Why the module cannot be traced once and replayed, or None if it can. It is tested on meta tensors."""
        try:
            module = copy.deepcopy(self.module).to("meta")
            before, _kept = _python_state(module), list(module.buffers())  # or a new buffer could take an old `id`
            module(torch.zeros(2, self._arguments[0], device="meta"))
        except Exception:
            return f"{self._about} depends on its tensors' values"
        return None if _python_state(module) == before else f"{self._about} changes Python's state in forward"

    def forward(self, inputs: Tensor) -> Tensor:
        # A copy, since the module may `view` it, or change it in place while others still read it.
        return self.module(inputs.clone(memory_format=torch.contiguous_format))


def _python_state(module: nn.Module) -> list[object]:
    usual = vars(nn.Module())
    own = [value for each in module.modules() for key, value in vars(each).items() if key not in usual]
    shown = [id(each) if isinstance(each, Tensor) else repr(each) for each in (*own, *module.buffers())]
    return [shown, random.getstate(), pickle.dumps(np.random.get_state())]
