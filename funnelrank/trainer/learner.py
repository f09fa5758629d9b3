"""The copy of the dense model that the optimizer moves, and the ways in which it is made fast."""

import copy
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from funnelrank.errors import Error, UserError
from funnelrank.features.batch import collate
from funnelrank.features.encoding import Encoder
from funnelrank.inference.network import Network
from funnelrank.models.inputs import Inputs, Items
from funnelrank.models.layers import Linear
from funnelrank.models.products import goes_to_onednn
from funnelrank.models.ranker import Outputs

log = logging.getLogger(__name__)
# Compiling takes about a minute and saves a tenth of a step or more. On a CPU, a step's cost is its arithmetic:
# parameters times rows. On a GPU, what is saved is the launching of kernels, which is much the same for any step.
_ARITHMETIC_THAT_REPAYS = 1e13
_GPU_STEPS_THAT_REPAY = 50_000
_COMPILER_OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # or it draws other noise for dropout and SNR than an eager run does
    "cpp.enable_floating_point_contract_flag": "fast",  # a multiplication and an addition as one instruction
}


class _Passes(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.ranker = copy.deepcopy(network.ranker)
        self.compiled = self.ranker.forward
        self._device, self._in_bf16 = network.team.device.type, network.job.train.precision == "bf16"

    def forward(self, inputs: Inputs, plainly: bool) -> Outputs:
        with torch.autocast(self._device, torch.bfloat16, enabled=self._in_bf16):
            outputs = (self.ranker if plainly else self.compiled)(inputs)
        imputed = {task: each.float() for task, each in outputs.imputed.items()}
        return outputs._replace(logits=outputs.logits.float(), imputed=imputed)


class Learner:
    def __init__(self, network: Network, steps: int) -> None:
        """`steps` is the length of the whole run."""
        self._network, self._passes = network, _Passes(network)
        self.ranker = self._passes.ranker
        self._model: nn.Module = self._passes
        if self._should_compile(steps):
            self._compile()
        if network.team.size > 1:
            self._model = DistributedDataParallel(self._passes, gradient_as_bucket_view=True)
            # DDP regroups its buckets after its first step, which changes the order of the sums. A resumed
            # run would then differ from an unbroken one in its last bits. So that step is spent here.
            self._rehearse(self._blank_inputs(), plainly=True)

    def __call__(self, inputs: Inputs, by_row: bool) -> Outputs:
        """`by_row` asks for each row's own gradient at the seam, and for a graph that can be gone through again."""
        outputs: Outputs = self._model(inputs._replace(repeats=None) if by_row else inputs, by_row)
        return outputs

    def _should_compile(self, steps: int) -> bool:
        """A function of the job and the machine alone, so that a resumed run computes as an unbroken one does."""
        network, team = self._network, self._network.team
        if (asked := network.job.train.compile) != "auto":
            return asked
        arithmetic = sum(each.numel() for each in self.ranker.parameters()) * network.rows * steps
        if team.device.type == "cuda":
            repays = steps >= _GPU_STEPS_THAT_REPAY
        else:  # compiled products go to MKL, which would lose more than compiling saves
            repays = arithmetic >= _ARITHMETIC_THAT_REPAYS and not self._uses_onednn()
        return all(team.each(lambda: repays and shutil.which(os.environ.get("CXX", "g++"))))

    def _uses_onednn(self) -> bool:
        job, rows = self._network.job, self._network.rows
        if job.train.precision == "bf16" or job.data.negative_sampling:  # a sampled batch can be of any size
            return False
        return any(
            goes_to_onednn(rows, each.weight.shape) for each in self.ranker.modules() if isinstance(each, Linear)
        )

    def _compile(self) -> None:
        team, inputs = self._network.team, self._blank_inputs()

        def first_call() -> None:
            try:
                self._rehearse(inputs, plainly=False)
            except Exception as error:  # it may be the compiler's, or from a user's own module
                cause = str(error).strip().partition("\n")[0]
                raise UserError(f"train.compile: compiling failed ({cause}). Set train.compile=false.") from error

        if team.is_leader:
            log.info("Compiling the dense model. The first time, this can take minutes.")
        self._passes.compiled = torch.compile(self.ranker.forward, dynamic=True, options=_COMPILER_OPTIONS)
        try:
            team.alone(first_call)
        except Error as error:
            if self._network.job.train.compile != "auto":
                raise
            self._passes.compiled = self.ranker.forward
            if team.is_leader:
                log.warning("%s The run goes on without compiling.", error)

    def _blank_inputs(self) -> Inputs:
        """Shaped as a usual batch is."""
        network = self._network
        blank = collate([], Encoder(network.encoding)).padded(network.rows)
        inputs = network.lookup(network.tables.request(blank)).inputs
        features, pooled = network.job.features, network.tables.pooled_histories
        histories = {
            name: items if name in pooled else _lengthened(items, features[name].max_length or 1)
            for name, items in inputs.histories.items()
        }
        return inputs._replace(histories=histories)

    def _rehearse(self, inputs: Inputs, plainly: bool) -> None:
        outputs = self._model(inputs, plainly)
        ends = [outputs.logits, *outputs.imputed.values(), outputs.penalty]
        torch.stack([each.sum() for each in ends if each is not None]).sum().backward()
        self._model.zero_grad()


def _lengthened(items: Items, length: int) -> Items:
    return Items._make(None if each is None else each.repeat_interleave(length, 1) for each in items)


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """TF32 is a setting of the whole process, so it is put back."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee" if precision == "float32" else "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
