"""Records what a run trains on: its files at the start, and its users and items as the first epoch meets them."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from funnelrank.distributed.workers import Workers
from funnelrank.evaluation.seen import item_column
from funnelrank.features.sketch import HashSketch
from funnelrank.planning.plan import Plan
from funnelrank.runs.folder import RunFolder
from funnelrank.runs.lineage import Lineage, lineage_of, read_lineage, write_lineage

_STEPS_IN_A_BLOCK = 64


class LineageRecorder:
    """Every worker has one, and calls `merged` and `store` at the same steps as the others."""

    def __init__(self, plan: Plan, workers: Workers, is_resumed: bool) -> None:
        self._run = plan.run
        self._workers = workers
        self._lineage = workers.on_rank0(lambda: read_lineage(plan.run) if is_resumed else _first_lineage(plan))
        self.columns = list(self._lineage.seen)
        """The users' column and the items', as far as the job has them."""
        # Sorting hashes on the main thread would keep a GPU waiting.
        self._sketcher = ThreadPoolExecutor(1, "lineage")
        self._own_keys: Future[dict[str, HashSketch]] = Future()
        self._own_keys.set_result(dict.fromkeys(self.columns, HashSketch()))
        self._block: list[Mapping[str, pa.Array]] = []
        self._is_merged = True
        self._is_stored = is_resumed

    def add(self, keys: Mapping[str, pa.Array]) -> None:
        """Notes the hashes of one step's rows. A worker whose slice of the batch is empty has none."""
        if not self.columns:
            return
        self._is_merged = self._is_stored = False
        if keys:
            self._block.append(keys)
        if len(self._block) == _STEPS_IN_A_BLOCK:
            self._add_block()

    def merged(self) -> Lineage:
        """Returns the lineage, with all that any worker has met so far."""
        if not self._is_merged:
            self._add_block()
            own_keys = self._own_keys.result()
            seen = _union(self._lineage.seen, own_keys)
            for other_keys in self._workers.gather_on_rank0(own_keys):
                seen = _union(seen, other_keys)
            self._lineage = self._workers.on_rank0(lambda: self._lineage.model_copy(update={"seen": seen}))
            self._is_merged = True
        return self._lineage

    def store(self) -> None:
        """Writes the lineage if it has changed. This comes before a checkpoint, so that a resumed run misses no key."""
        if not self._is_stored:
            lineage = self.merged()
            self._workers.on_rank0(lambda: write_lineage(self._run, lineage))
            self._is_stored = True

    def _add_block(self) -> None:
        """Starts adding the steps' hashes to this worker's sketches, once the block before has been added."""
        if self._block:
            self._own_keys = self._sketcher.submit(_with_block, self._own_keys.result(), self._block)
            self._block = []


def _with_block(sketches: Mapping[str, HashSketch], block: list[Mapping[str, pa.Array]]) -> dict[str, HashSketch]:
    updated = {}
    for column, sketch in sketches.items():
        hashes = pa.concat_arrays([keys[column] for keys in block]).drop_null()
        updated[column] = sketch.with_hashes(np.asarray(hashes))
    return updated


def _first_lineage(plan: Plan) -> Lineage:
    """Returns the lineage before the first step. It has the users and items of a warm start's source."""
    job, train = plan.job, plan.train
    columns = [column for column in (job.data.group, item_column(job, train)) if column and train.has(column)]
    lineage = lineage_of(train, job.tasks).model_copy(update={"seen": dict.fromkeys(columns, HashSketch())})
    if not plan.warm_start:
        return lineage
    source = RunFolder(plan.warm_start.checkpoint.folder.parent.parent)
    return lineage.merged_with_earlier(read_lineage(source).a_period_later(job.run.forgetting))


def _union(first: Mapping[str, HashSketch], second: Mapping[str, HashSketch]) -> dict[str, HashSketch]:
    return {column: keys.merged_with(second[column]) for column, keys in first.items()}
