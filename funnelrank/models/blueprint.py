"""What a sharing structure is built from, and what it must be."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn

from funnelrank.job.model import Model
from funnelrank.job.schema import Job
from funnelrank.models.columns import Block, widths
from funnelrank.models.inputs import Features
from funnelrank.models.layers import Blocks, Mlp

Shared = TypeVar("Shared", Tensor, Features)


@dataclass(frozen=True)
class Blueprint:
    job: Job
    blocks: list[Block]
    """The columns of `Features.flat`."""
    history_widths: dict[str, int]

    @property
    def model(self) -> Model:
        return self.job.model

    @property
    def tasks(self) -> list[str]:
        return list(self.job.tasks)

    @property
    def columns(self) -> Blocks:
        return widths(self.blocks)

    @property
    def width(self) -> int:
        """The width of an expert's or a bottom's output."""
        assert self.model.expert_layers
        return self.model.expert_layers[-1]

    def mlp(self, inputs: Blocks | int) -> Mlp:
        """An expert or a bottom."""
        return Mlp(inputs, self.model.expert_layers or [], self.model.activation, self.model.dropout)


class Structure(nn.Module):
    """Maps `Features` to each task's tower input, whose columns are `outputs[task]`.

    A task's own parameters go in a `Named("task", ...)`, which is how `lr_scale` finds them. A task must get every
    shared tensor through `read`, which applies `stop_gradient`.
    """

    outputs: dict[str, Blocks]

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.tasks = blueprint.tasks
        self._stopped = {name for name, task in blueprint.job.tasks.items() if task.stop_gradient}

    def read(self, task: str, shared: Shared) -> Shared:
        return shared.detach() if task in self._stopped else shared

    def by_access(self) -> list[list[str]]:
        """The tasks, in groups to which `read` gives the same thing."""
        groups = (self._stopped, set(self.tasks) - self._stopped)
        return [sorted(group) for group in groups if group]

    def penalty(self) -> Tensor | None:
        """A term added to the loss."""
        return None
