"""The training loop."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain, pairwise
from math import ceil
from typing import Any

import torch

from funnelrank.checkpoint.warm_start import load_warm_start, named_axes
from funnelrank.distributed.lockstep import LocalBatch, lockstep
from funnelrank.distributed.workers import Workers
from funnelrank.embeddings.shards import Shard
from funnelrank.errors import Stopped
from funnelrank.evaluation.constant import no_better_warning
from funnelrank.network.lineage import LineageRecorder
from funnelrank.network.network import Network
from funnelrank.network.validation import Validator
from funnelrank.planning.plan import Plan
from funnelrank.runs.checkpoints import Progress
from funnelrank.stream.feed import FedBatch, Feed
from funnelrank.stream.schedule import Schedule
from funnelrank.trainer.health import MOST_DROPPED_IN_A_ROW
from funnelrank.trainer.idle_times import IdleTimes
from funnelrank.trainer.recorder import Recorder, recording
from funnelrank.trainer.step import Stepper, matmul_precision
from funnelrank.trainer.telemetry.diagnostics import cosines, gate_use
from funnelrank.trainer.telemetry.display import Display
from funnelrank.trainer.telemetry.monitor import Telemetry, monitoring
from funnelrank.trainer.telemetry.tracing import Tracer

# The cosines cost a backward pass for each task, so most lines of the log go without.
_LINES_BETWEEN_COSINES = 10


def train(plan: Plan, workers: Workers) -> dict[str, Any]:
    """Trains from the run's last complete checkpoint to its end, and returns the summary."""
    noise = torch.random.fork_rng([workers.device] if workers.device.type == "cuda" else [])
    precision = matmul_precision(plan.job.train.precision)
    with monitoring(plan, workers) as monitor, recording(plan, workers) as recorder, noise, precision:
        return _Loop(recorder.plan, workers, recorder, monitor).run()


class _Loop:
    def __init__(self, plan: Plan, workers: Workers, recorder: Recorder, monitor: Telemetry) -> None:
        self._plan = plan
        self._job = job = plan.job
        self._workers = workers
        self._recorder = recorder
        self._monitor = monitor
        self._schedule = Schedule(plan.train, plan.order)
        self._last_step = job.train.epochs * self._schedule.steps_per_epoch

        rows = ceil(min(job.train.batch_size, plan.train.rows) / workers.size)
        self._network = network = Network(job, plan.encoding, workers, training_rows=rows)
        self._stepper = Stepper(network, self._last_step)
        self._tally = self._stepper.dense.tally
        self._validator = Validator(network, plan.valid) if plan.valid else None
        self._idle_times = IdleTimes(plan.encoding, job.run.forgetting, workers)
        self._progress = self._load_or_initialise()

        self._lineage = LineageRecorder(plan, workers, is_resumed=recorder.saved is not None)
        packer = network.tables.packer
        columns, features = self._lineage.columns, self._idle_times.features
        self._feed = Feed(job, plan.encoding, plan.train, self._schedule, packer, workers.size, columns, features)
        self._display = Display(self._progress.step, self._last_step, workers.is_rank0)

    def _load_or_initialise(self) -> Progress:
        """Sets the weights from the last checkpoint, a warm start or the seed. Returns the progress so far."""
        network, recorder = self._network, self._recorder
        if recorder.saved:
            recorder.restore(self._state)
        elif self._plan.warm_start:
            load_warm_start(self._plan.warm_start, network.tables, network.ranker, self._state(0), self._workers)
            self._idle_times.add_period()
        else:
            network.tables.initialise()
        progress = replace(recorder.saved.progress) if recorder.saved else Progress()
        self._stepper.dense.number.fill_(progress.step)
        self._stepper.dense.optimizer.copy_from_ranker(weights_too=not recorder.saved)
        return progress

    def _state(self, step: int) -> list[Shard]:
        """Returns all that a checkpoint of this step holds."""
        return [*self._stepper.state(step), *self._idle_times.shards]

    def run(self) -> dict[str, Any]:
        """Does the steps and the validation that are left, and returns the summary."""
        progress, display = self._progress, self._display
        self._recorder.begin(has_work=not self._is_done())
        self._lineage.store()
        if not self._is_done() or self._validation_is_due():
            self._monitor.begin(self._plan.run, self._recorder.saved, self._last_step, self._tally.totals())
        if progress.step:
            display.say(f"Resuming from step {progress.step} of {self._last_step}, on {self._workers.size} worker(s).")
        with display:
            if self._validation_is_due():  # the run was stopped in the middle of it
                self._validate()
                self._save()
            if not self._is_done():
                self._train()
        summary = self._summarise()
        self._recorder.finish(summary)
        self._monitor.finished()
        return summary

    def _train(self) -> None:
        """Takes the steps. After each, it logs, validates, saves and stops, as far as those are due."""
        job, clock, progress = self._job, self._workers.clock, self._progress
        steps = range(progress.step, self._last_step)
        feeding = self._feed.batches(steps, self._workers.rank, self._network.threads)
        with feeding as batches, closing(Tracer(self._plan, self._workers)) as tracer:
            clock.restart()
            for current, following in pairwise(chain(self._in_lockstep(batches), [None])):
                assert current
                progress.step += 1
                progress.rows += int(current.counts[0])
                tracer.before(progress.step)
                gram = self._step(current, following)

                flags = following or current  # batches are fetched a step ahead, so this has the newest flags
                logs = self._every(job.train.log_every_steps) or self._validation_is_due()
                save_is_due = job.checkpoint.every_steps and progress.step % job.checkpoint.every_steps == 0
                saves = save_is_due or flags.save or flags.stop
                if logs or saves or self._every(MOST_DROPPED_IN_A_ROW):
                    self._stepper.dense.health.check(progress.step, self._last_step)
                    clock.charge("dense")  # that waited for the GPU
                seconds = clock.take()
                progress.add_time(seconds)
                tracer.after(progress.step, is_last=flags.stop or not following)
                self._display.advance(progress.step)
                self._monitor.stepped(progress, self._epoch(), current.batch.packed, seconds)
                if logs:
                    self._log(len(current.batch.packed.batch), gram)
                clock.charge("dense")

                if self._validation_is_due():
                    self._validate()
                if saves or self._is_done() or progress.best_step == progress.step:
                    self._save()
                if self._is_done():
                    return
                if flags.stop:
                    raise self._stopped()

    def _step(self, current: LocalBatch[FedBatch], following: LocalBatch[FedBatch] | None) -> torch.Tensor | None:
        """Takes one optimizer step. Returns the Gram matrix of the tasks' gradients, if the log is due to show it."""
        tasks = len(self._job.tasks)
        wants_gram = self._every(self._job.train.log_every_steps * _LINES_BETWEEN_COSINES) and tasks > 1
        next_packed = following.batch.packed if following else None
        gram = self._stepper.step(self._progress.step, current.batch.packed, next_packed, wants_gram)
        self._idle_times.note(current.batch.ids)
        if self._epoch() == 1:  # later epochs read the same rows
            self._tally.add_orphans(current.counts[-tasks:])
            self._lineage.add(current.batch.keys)
        return gram

    def _in_lockstep(self, batches: Iterator[FedBatch]) -> Iterator[LocalBatch[FedBatch]]:
        """Gives each batch the shape that all the workers pad to, and the counts of the global batch."""

        def as_local(fed: FedBatch) -> LocalBatch[FedBatch]:
            return LocalBatch(fed, fed.packed.shape, fed.counts)

        blank = as_local(self._feed.batch_of([]))
        for agreed in lockstep(self._workers, map(as_local, batches), blank, self._recorder.is_due):
            packed = self._network.tables.packer.repacked(agreed.batch.packed, agreed.shape)
            packed.set_totals(agreed.counts[1 : 1 + packed.batch.tasks])
            yield agreed._replace(batch=agreed.batch._replace(packed=packed))

    def _summarise(self) -> dict[str, Any]:
        """Says how the run ended, and returns its summary."""
        progress, display = self._progress, self._display
        trouble = self._stepper.dense.health.check(progress.step, progress.step)
        if trouble:
            display.say(trouble, logging.WARNING)
        stopped_early = progress.step < self._last_step
        if stopped_early:
            display.say(
                f"Stopped early: validation has not improved since step {progress.best_step}. To train for longer, "
                "raise train.validate.patience."
            )
        summary: dict[str, Any] = progress.summary() | self._tally.totals() | {"stopped_early": stopped_early}
        for task, count in summary["orphans"].items():
            display.say(
                f'task "{task}": {count:,} events whose parent did not happen were ignored. See tasks.{task}.orphans.'
            )
        display.show_time_shares(progress.phase_seconds)
        return summary | {"no_better_than_constant": self._warn_if_no_better_than_constant()}

    def _warn_if_no_better_than_constant(self) -> list[str] | None:
        """Returns the tasks on which the checkpoint that will be served is no better, or None if it was not judged."""
        verdicts = self._recorder.recorded(self._progress.best_step or self._progress.step, "versus_constant")
        if verdicts is None:
            return None
        no_better = {task: verdict for task, verdict in verdicts.items() if not verdict["is_better"]}
        if no_better:
            self._display.say(no_better_warning(no_better), logging.WARNING)
        return list(no_better)

    def _every(self, steps: int | None) -> bool:
        """Returns true at each multiple of `steps`, and at the end of each epoch."""
        step = self._progress.step
        return bool(steps and step % steps == 0) or step % self._schedule.steps_per_epoch == 0

    def _epoch(self) -> int:
        return ceil(self._progress.step / self._schedule.steps_per_epoch)

    def _is_done(self) -> bool:
        progress = self._progress
        return (
            progress.step >= self._last_step or progress.validations_since_best >= self._job.train.validation.patience
        )

    def _validation_is_due(self) -> bool:
        is_new = self._progress.validated_step < self._progress.step
        return self._validator is not None and is_new and self._every(self._job.train.validation.every_steps)

    def _log(self, rows: int, gram: torch.Tensor | None) -> None:
        progress, stepper = self._progress, self._stepper
        gates = gate_use(stepper.dense.gates, stepper.gate_weights, rows, self._workers)
        line = self._tally.take_means() | self._tally.totals() | {"gates": gates}
        if gram is not None:
            line["cosines"] = cosines(gram, list(self._job.tasks))
        times = {key: getattr(progress, key) for key in ("seconds", "phase_seconds", "pause_seconds")}
        self._recorder.record(progress.step, epoch=self._epoch(), rows=progress.rows, **times, **line)
        self._monitor.logged(progress.step, line)
        self._display.show_training(progress.step, progress.rows, progress.seconds, line["loss"])

    def _validate(self) -> None:
        assert self._validator
        self._stepper.dense.optimizer.copy_to_ranker(with_average=True)
        try:
            with self._timed("validation"), self._stepper.counting.served(self._progress.step):
                result = self._validator.validate(self._progress, self._lineage.merged())
        except Stopped:
            self._save()
            raise self._stopped() from None
        details = {key: result.pop(key) for key in ("curves", "versus_constant")}
        self._recorder.record(self._progress.step, valid=result, **details, pause_seconds=self._progress.pause_seconds)
        self._monitor.validated(self._progress.step, result)
        self._display.show_validation(self._progress.step, result, self._progress.best_step == self._progress.step)

    def _save(self) -> None:
        with self._timed("checkpoints"), self._monitor.saving():
            self._lineage.store()
            self._idle_times.merge()
            self._recorder.save(self._progress, self._state(self._progress.step), named_axes(self._network.ranker))

    @contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        began = time.perf_counter()
        with self._workers.clock.paused():
            yield
        self._progress.add_pause(activity, time.perf_counter() - began)

    def _stopped(self) -> Stopped:
        return Stopped(
            f"Stopped by a signal, with a checkpoint at step {self._progress.step}. Run the same command to resume."
        )
