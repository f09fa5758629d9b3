"""One training step. Nothing in it reads a tensor on the host."""

import numpy as np
import torch
from torch import Tensor

from funnelrank.embeddings.shards import Shard, whole
from funnelrank.embeddings.transfer import Request, to_device
from funnelrank.features.batch import Batch
from funnelrank.inference.network import Network
from funnelrank.seeds import derive_seed
from funnelrank.trainer.average import Average
from funnelrank.trainer.balancers import BALANCERS
from funnelrank.trainer.balancers.base import Signals
from funnelrank.trainer.dense_optimizer import DenseOptimizer
from funnelrank.trainer.learner import Learner
from funnelrank.trainer.telemetry.diagnostics import gram_matrix
from funnelrank.trainer.telemetry.tally import Tally


class Stepper:
    def __init__(self, network: Network, steps: int) -> None:
        job, team = network.job, network.team
        self._network, self._job, self._team = network, job, team
        self.learner = Learner(network, steps)
        self.average = Average(network.ranker, self.learner.ranker, job.train.average_steps)
        self._optimizer = DenseOptimizer(job, self.learner.ranker)
        self._requested: Request | None = None
        self._balancer = BALANCERS[job.train.balance.kind](job.train.balance)
        self._weights = torch.tensor([task.weight for task in job.tasks.values()], device=team.device)
        self._balance = {key: torch.full_like(self._weights, value) for key, value in self._balancer.initial.items()}
        # A task that cannot move the shared layers has no gradient there to be balanced by.
        self._balanced = np.array(
            [task.weight > 0 and not (task.stop_gradient and self._balancer.needs_gram) for task in job.tasks.values()]
        )
        self.tally = Tally(list(job.tasks), team.device)

    def step(
        self, number: int, batch: Batch, following: Batch | None, totals: np.ndarray, wants_gram: bool
    ) -> Tensor | None:
        """`number` counts from 1, `following` is the next call's batch, and `totals` each task's weight of rows."""
        network, team, settings = self._network, self._team, self._job.train.optimizer
        warmth = min(number / max(settings.warmup_steps, 1), 1.0)
        network.tables.set_learning_rate(self._job.embeddings.lr * warmth)
        _seed_noise(derive_seed(self._job.run.seed, "step", number), team.device)

        lookup = network.lookup(self._requested or network.tables.request(batch))
        self._requested = network.tables.request(following) if following else None
        team.clock.charge("lookup")
        wants_gram |= self._balancer.needs_gram
        outputs = self.learner(lookup.inputs, by_row=wants_gram)
        mine = network.objective.losses(outputs, batch, totals)
        if self._requested:
            self._requested.advance()
        shown = team.sum(mine.detach()) if self._balancer.needs_losses else mine.detach()
        gram = gram_matrix(mine, lookup.seam, team) if wants_gram else None

        flags = np.stack([totals > 0, (totals > 0) & self._balanced]).astype(np.float32)
        has_rows, active = to_device(flags, team.device)
        coefficients, balance = self._balancer.weigh(Signals(shown, active, gram), self._balance)
        coefficients = coefficients.where(active > 0, 1) * self._weights
        loss = (coefficients * mine).sum() * team.size  # TorchRec and DDP both average over the workers
        (loss if outputs.penalty is None else loss + outputs.penalty).backward()

        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in lookup.seam]
        # The seam is left out of the norm: how an id's gradient is spread over its rows depends on the workers.
        norm = self._optimizer.gradient_norm()
        sums = team.sum(torch.cat([mine.detach(), *(each.sum()[None] for each in gradients)]))
        losses, dropped = sums[: len(mine)], ~(norm + sums.sum()).isfinite()
        divisor = (norm / settings.clip_norm).clamp(min=1) if settings.clip_norm else torch.ones_like(norm)
        # A zero gradient leaves a table and its accumulators as they were.
        factor = (1 / divisor).where(~dropped, 0)
        team.clock.charge("dense")
        lookup.update([each.nan_to_num_(0, 0, 0).mul_(factor) for each in gradients])
        team.clock.charge("lookup")
        self._optimizer.step(warmth, divisor, dropped)
        self.average.follow(number, dropped)
        for key, value in self._balance.items():
            value.copy_(balance[key].where((active > 0) & ~dropped, value))
        self.tally.add(losses, coefficients, has_rows, norm, dropped)
        team.clock.charge("dense")
        return gram

    def state(self) -> list[Shard]:
        """All that a checkpoint holds, as live tensors."""
        by_task = {f"balancer/{key}": each for key, each in self._balance.items()}
        by_task |= {f"tally/{key}": each for key, each in self.tally.by_task.items()}
        return [
            *self._network.weights(),
            *self._network.tables.optimizer_state(),
            *self._optimizer.state(),
            *(
                whole(f"{key}/{task}", each[at])
                for key, each in by_task.items()
                for at, task in enumerate(self._job.tasks)
            ),
            *(whole(f"tally/{key}", each) for key, each in self.tally.overall.items()),
        ]


def _seed_noise(seed: int, device: torch.device) -> None:
    """Dropout and SNR's connections draw from here, so a resumed run draws as an unbroken one does."""
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
