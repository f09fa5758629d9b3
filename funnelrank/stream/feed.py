"""A worker's training batches: streamed, padded to one of a few shapes, and packed, all in the background."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from math import ceil, isqrt
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from funnelrank.features.batch import Batch
from funnelrank.features.encoder import Encoder
from funnelrank.features.encoding import Encoding
from funnelrank.features.labels import task_weights
from funnelrank.job.schema import Job
from funnelrank.parquet.manifest import Manifest
from funnelrank.stream.packing import Packed, Packer
from funnelrank.stream.pool import Pool, streaming
from funnelrank.stream.rows import logged_ids, sampled, training_rows
from funnelrank.stream.schedule import Schedule

_DEVIATIONS = 4


class FedBatch(NamedTuple):
    packed: Packed
    counts: np.ndarray
    """The batch's rows, each task's total row weight, and each task's orphans before sampling."""
    keys: dict[str, pa.Array]
    """In the first epoch, the hashes of the feed's `key_columns`, before sampling."""
    ids: dict[str, np.ndarray]
    """The ids of the feed's `noted_features`, before sampling and hiding."""


class Feed:
    def __init__(
        self,
        job: Job,
        encoding: Encoding,
        manifest: Manifest,
        schedule: Schedule,
        packer: Packer,
        world_size: int,
        key_columns: Sequence[str] = (),
        noted_features: Sequence[str] = (),
    ) -> None:
        self._job = job
        self._manifest = manifest
        self._schedule = schedule
        self._packer = packer
        self._world_size = world_size
        self._key_columns = key_columns
        self._noted_features = noted_features
        self._encoder = Encoder(encoding, job.graph, job.data.weight)
        self._encoder.warm_up()  # as a part of start-up, and not of the first step

        slots = ceil(schedule.order.span / world_size)
        self._most_rows = manifest.rows if schedule.order.request else min(slots, manifest.rows)
        mean_rows = ceil(job.train.batch_size / world_size)
        # The size of a sampled batch varies by about its square root. A batch of whole requests gets the same room.
        self._usual_rows = 16 * ceil((mean_rows + _DEVIATIONS * isqrt(mean_rows)) / 16)

    def batches(self, steps: range, rank: int, threads: int) -> AbstractContextManager[Iterator[FedBatch]]:
        """Returns a context that gives this worker's batch for each of the steps."""
        return streaming(partial(self._rows, steps, rank), threads, self.batch_of)

    def _rows(self, steps: range, rank: int, pool: Pool) -> Iterator[list[Batch]]:
        """Yields each step's runs of rows. Only the first epoch reads the key columns, since the others repeat it."""
        epoch_end = self._schedule.steps_per_epoch
        first_epoch = range(steps.start, min(steps.stop, epoch_end))
        later_epochs = range(max(steps.start, epoch_end), steps.stop)
        for part, key_columns in ((first_epoch, self._key_columns), (later_epochs, ())):
            if part:
                reader = replace(self._encoder, keys=key_columns).reader(self._manifest)
                sampling = self._job.negative_sampling
                keeps_hidden_ids = bool(self._noted_features)
                yield from training_rows(
                    reader, self._schedule, part, rank, self._world_size, sampling, pool, keeps_hidden_ids
                )

    def batch_of(self, runs: list[Batch]) -> FedBatch:
        """Samples and packs the runs of rows that the lanes gave for one step."""
        runs = runs or [self._encoder.join([])]
        orphans = sum(run.orphan.sum(axis=0) for run in runs)
        unsampled = None
        if self._job.negative_sampling:
            unsampled = Batch.join(runs)
            runs = [sampled(unsampled)]
        packed = self._packer.pack(runs, self._packer.padded_shape(runs, self._usual_rows, self._most_rows))
        counts = np.hstack([len(packed.batch), task_weights(self._job.graph, packed.batch), orphans])
        all_rows = unsampled or packed.batch
        extras = all_rows.extras
        keys = {column: extras[f"key/{column}"] for column in self._key_columns if f"key/{column}" in extras}
        ids = {name: logged_ids(all_rows, name) for name in self._noted_features}
        return FedBatch(packed, counts, keys, ids)
