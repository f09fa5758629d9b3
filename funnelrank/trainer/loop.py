"""The training loop."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from funnelrank.checkpoint import dcp
from funnelrank.checkpoint.warm_start import layout, take_over
from funnelrank.errors import Stopped
from funnelrank.features.batch import Batch
from funnelrank.features.encoding import Encoder
from funnelrank.inference.network import Network
from funnelrank.inference.validation import Validator
from funnelrank.runs.checkpoints import Progress
from funnelrank.runs.folder import Setup
from funnelrank.stream.rows import training_rows
from funnelrank.stream.schedule import Schedule
from funnelrank.trainer.learner import matmul_precision
from funnelrank.trainer.recorder import Recorder
from funnelrank.trainer.step import Stepper
from funnelrank.trainer.telemetry.diagnostics import cosines, gate_use
from funnelrank.trainer.telemetry.display import Display
from funnelrank.trainer.telemetry.monitor import Monitor, monitoring
from funnelrank.trainer.telemetry.tally import MOST_DROPPED_IN_A_ROW
from funnelrank.trainer.telemetry.tracing import Tracer
from funnelrank.workers.lockstep import Turn, batches_ahead, lockstep
from funnelrank.workers.team import Team

# The cosines cost a backward pass for each task, so most lines of the log go without.
_LINES_BETWEEN_COSINES = 10


def train(setup: Setup, team: Team) -> dict[str, Any]:
    """Trains from the run's last whole checkpoint to its end, and returns the summary."""
    gpus = [team.device] if team.device.type == "cuda" else []
    with (
        monitoring(setup, team) as monitor,
        Recorder(setup, team) as recorder,
        torch.random.fork_rng(gpus),
        matmul_precision(setup.job.train.precision),
        ExitStack() as reading,
    ):
        return _Loop(setup, team, recorder, monitor, reading).run()


class _Loop:
    def __init__(self, setup: Setup, team: Team, recorder: Recorder, monitor: Monitor, reading: ExitStack) -> None:
        job, self._monitor = setup.job, monitor
        self._setup, self._job, self._team, self._recorder = setup, job, team, recorder
        self._schedule = Schedule(setup.train, setup.order)
        self._last_step = job.train.epochs * self._schedule.steps_per_epoch
        self._progress = replace(recorder.saved.progress) if recorder.saved else Progress()
        self._turns = self._start_reading(reading)  # the first window is read while the tables are filled
        self._network = Network(job, setup.encoding, team)
        self._stepper = Stepper(self._network, self._last_step)
        self._validator = Validator(self._network, setup.valid) if setup.valid else None
        if recorder.saved:
            dcp.load(self._stepper.state(), recorder.saved.folder, team)
        elif setup.warm_start:
            take_over(setup.warm_start, self._network.tables, self._network.ranker, self._stepper.state(), team)
        else:
            self._network.tables.initialise()
        self._stepper.average.hand_back(weights_too=not recorder.saved)
        self._display = Display(self._progress.step, self._last_step, team.is_leader)

    def run(self) -> dict[str, Any]:
        progress, display = self._progress, self._display
        self._recorder.begin(has_work=not self._is_done())
        if not self._is_done() or self._validation_is_due():
            self._monitor.begin(self._recorder.saved, self._last_step, self._stepper.tally.totals())
        if progress.step:
            display.say(f"Going on from step {progress.step} of {self._last_step}, on {self._team.size} worker(s).")
        with display:
            if self._validation_is_due():  # the run was stopped in the middle of it
                self._validate()
                self._save()
            if not self._is_done():
                self._train()
        if trouble := self._stepper.tally.check_health(progress.step, is_last=True):
            display.say(trouble, logging.WARNING)
        if progress.step < self._last_step:
            display.say(
                f"Stopped early: no gain since step {progress.best_step}. Raise train.validate.patience to go on."
            )
        summary: dict[str, Any] = (
            progress.summary() | self._stepper.tally.totals() | {"stopped_early": progress.step < self._last_step}
        )
        for task, count in summary["orphans"].items():
            display.say(
                f'task "{task}": {count:,} events seen whose parent did not happen were ignored (see `orphans`).'
            )
        display.spent(progress.phase_seconds)
        self._recorder.finish(summary)
        self._monitor.finished()
        return summary

    def _start_reading(self, reading: ExitStack) -> Iterator[Turn]:
        job, team, sampling = self._job, self._team, self._job.data.negative_sampling
        encoder = Encoder(self._setup.encoding, job.graph, job.data.weight, always_weighs=sampling is not None)
        steps = range(self._progress.step, self._last_step)
        reader = encoder.reader(self._setup.train)
        rows = training_rows(reader, self._schedule, steps, team.rank, team.size, sampling)
        return lockstep(team, reading.enter_context(batches_ahead(rows, encoder)), encoder, self._count)

    def _train(self) -> None:
        job, team, progress = self._job, self._team, self._progress
        with closing(Tracer(self._setup, team)) as tracer:
            team.clock.restart()
            for turn, following in pairwise(chain(self._turns, [None])):
                assert turn
                latest = following or turn  # a turn is taken a step ahead, so this has the news of signals and time
                progress.step += 1
                tracer.before(progress.step)
                progress.rows += turn.rows
                weights, orphans = turn.totals[1:].reshape(2, -1)
                wants_gram = self._every(job.train.log_every_steps * _LINES_BETWEEN_COSINES) and len(job.tasks) > 1
                upcoming = following.batch if following else None
                gram = self._stepper.step(progress.step, turn.batch, upcoming, weights, wants_gram)
                self._stepper.tally.add_orphans(orphans)
                if self._every(MOST_DROPPED_IN_A_ROW):
                    self._stepper.tally.check_health(progress.step, is_last=False)
                progress.add_time(team.clock.seconds)
                tracer.after(progress.step, is_last=latest.stop or not following)

                self._display.advance(progress.step)
                self._monitor.stepped(progress, self._epoch(), turn.batch)
                if self._every(job.train.log_every_steps) or self._validation_is_due():
                    self._log(turn, gram if wants_gram else None)
                if self._validation_is_due():
                    self._validate()
                by_steps = job.checkpoint.every_steps and progress.step % job.checkpoint.every_steps == 0
                if (
                    by_steps
                    or latest.totals[0]
                    or latest.stop
                    or self._is_done()
                    or progress.best_step == progress.step
                ):
                    self._save()
                if self._is_done():
                    return
                if latest.stop:
                    raise self._stopped()
                team.clock.restart()

    def _count(self, batch: Batch) -> np.ndarray:
        return np.r_[self._recorder.is_due(), self._network.objective.weights(batch), batch.orphan.sum(axis=0)]

    def _every(self, steps: int | None) -> bool:
        """True at each multiple of `steps`, and at the end of each epoch."""
        step = self._progress.step
        return bool(steps and step % steps == 0) or step % self._schedule.steps_per_epoch == 0

    def _epoch(self) -> int:
        return -(-self._progress.step // self._schedule.steps_per_epoch)

    def _is_done(self) -> bool:
        progress = self._progress
        return (
            progress.step >= self._last_step or progress.validations_since_best >= self._job.train.validation.patience
        )

    def _validation_is_due(self) -> bool:
        is_new = self._progress.validated_step < self._progress.step
        return self._validator is not None and is_new and self._every(self._job.train.validation.every_steps)

    def _log(self, turn: Turn, gram: torch.Tensor | None) -> None:
        progress, tally = self._progress, self._stepper.tally
        line = (
            tally.take_means()
            | tally.totals()
            | {"gates": gate_use(self._stepper.learner.ranker, turn.batch.rows, self._team)}
        )
        if gram is not None:
            line["cosines"] = cosines(gram, list(self._job.tasks))
        times = {key: getattr(progress, key) for key in ("seconds", "phase_seconds", "pause_seconds")}
        self._recorder.record(progress.step, epoch=self._epoch(), rows=progress.rows, **times, **line)
        self._monitor.logged(progress.step, line)
        self._display.trained(progress.step, progress.rows, progress.seconds, line["loss"])

    def _validate(self) -> None:
        assert self._validator
        try:
            with self._timed("validation"):
                result = self._validator.validate(self._progress)
        except Stopped:
            self._save()
            raise self._stopped() from None
        curves = result.pop("curves")
        self._recorder.record(
            self._progress.step, valid=result, curves=curves, pause_seconds=self._progress.pause_seconds
        )
        self._monitor.validated(self._progress.step, result)
        self._display.validated(self._progress.step, result, self._progress.best_step == self._progress.step)

    def _save(self) -> None:
        with self._timed("checkpoints"), self._monitor.saving():
            self._recorder.save(self._progress, self._stepper.state(), layout(self._network.ranker))

    @contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._progress.add_pause(activity, time.perf_counter() - began)

    def _stopped(self) -> Stopped:
        return Stopped(
            f"Stopped by a signal, with a checkpoint at step {self._progress.step}. The same command goes on."
        )
