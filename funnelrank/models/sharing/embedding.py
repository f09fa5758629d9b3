"""Only the embeddings are shared: the ESMM paper's form (Ma et al., SIGIR 2018)."""

from torch import Tensor

from funnelrank.models.blueprint import Blueprint, Structure
from funnelrank.models.inputs import Features


class SharedEmbedding(Structure):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.outputs = dict.fromkeys(self.tasks, blueprint.columns)

    def forward(self, features: Features) -> dict[str, Tensor]:
        return {task: self.read(task, features.flat) for task in self.tasks}
