"""The counts through a run's epochs.

A row may read only the counts of earlier batches, or it would see its own label. So each epoch resets the counts: to
zero, or to those that a warm start carried over. The served counts are those of the last complete epoch, or during the
first epoch the counts so far. The model has been trained to read both.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from funnelrank.embeddings.shards import Shard


class Counting:
    """The copies that it keeps are in the host's memory."""

    def __init__(self, live: list[Shard], steps_per_epoch: int, is_warm_start: bool) -> None:
        self._live, self._steps_per_epoch = live, steps_per_epoch
        self._carried = self._empty("carried_") if is_warm_start else []

    @cached_property
    def _whole(self) -> list[Shard]:
        return self._empty("")

    def _empty(self, prefix: str) -> list[Shard]:
        return [each._replace(name=prefix + each.name, tensor=torch.zeros(each.tensor.shape)) for each in self._live]

    def before(self, step: int) -> None:
        """`step` counts from 1."""
        if step == 1 and self._carried:
            _copy(self._carried, self._live)
        elif step > 1 and (step - 1) % self._steps_per_epoch == 0:
            _copy(self._whole, self._live)
            for each in self._live:
                each.tensor.zero_()
            if self._carried:
                _copy(self._live, self._carried)

    def _is_counting_again(self, step: int) -> bool:
        return step > self._steps_per_epoch and step % self._steps_per_epoch > 0

    def state(self, step: int) -> list[Shard]:
        """What a checkpoint holds after this step. Those under `counts/` are served."""
        if not self._is_counting_again(step):
            return [*self._live, *self._carried]
        return [*self._whole, *(each._replace(name=f"running_{each.name}") for each in self._live), *self._carried]

    @contextmanager
    def served(self, step: int) -> Iterator[None]:
        """Inside, the tables hold what a checkpoint of this step would serve."""
        if not self._is_counting_again(step):
            yield
            return
        _copy(running := self._empty(""), self._live)
        _copy(self._live, self._whole)
        try:
            yield
        finally:
            _copy(self._live, running)


def _copy(targets: list[Shard], sources: list[Shard]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.tensor.copy_(source.tensor)
