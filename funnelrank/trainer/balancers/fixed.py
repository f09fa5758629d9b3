"""No balancing: each loss is multiplied only by its task's `weight`."""

import torch
from torch import Tensor

from funnelrank.trainer.balancers.base import Balancer, Signals, State


class Fixed(Balancer):
    needs_losses = False

    def weigh(self, signals: Signals, state: State) -> tuple[Tensor, State]:
        return torch.ones_like(signals.losses), state
