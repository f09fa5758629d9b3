"""Brings one period to its decision: finds its lesson, makes its model, and asks the gate."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

from funnelrank.errors import UserError, listing
from funnelrank.job.schema import Job
from funnelrank.launch.sequence import between_launches
from funnelrank.releases.folder import COMPARISON, CycleFolder
from funnelrank.releases.ledger import Ledger
from funnelrank.releases.lessons import Lesson, PeriodsByTask, earliest_needed, lag_of, plan_lesson
from funnelrank.releases.state import CycleState, Decision, PeriodRecord
from funnelrank.releases.summary import digest_of
from funnelrank.runs.folder import RunFolder
from funnelrank.scorer.bundle import describe_bundle
from funnelrank.storage import locate
from funnelrank.workflows.candidate import CandidateMaker, Unlearnable
from funnelrank.workflows.verdict import Allowances, judge

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decider:
    folder: CycleFolder
    ledger: Ledger
    maker: CandidateMaker
    windows: Mapping[str, timedelta]
    allowed: Allowances

    @property
    def _state(self) -> CycleState:
        return self.ledger.state

    @property
    def _job(self) -> Job:
        return self.ledger.job.job

    def decide(self, period: str) -> Decision | None:
        """Makes and commits a complete period's decision. Returns None if the later rows are not enough for one yet."""
        began = time.monotonic()
        decision: Decision | None
        if self._state.newest and period < self._state.newest:
            self.ledger.record(period)
            reason = "It arrived after a later period, so its rows are left to the next model."
            decision = Decision(period=period, status="waiting", reasons=[reason])
        else:
            decision = self._decide_next(period)
        if decision:
            self._state.seconds = time.monotonic() - began
            served_tasks = [name for name, task in self._job.tasks.items() if not task.auxiliary]
            self._state.lag = min(lag_of(self.windows[name], period) for name in served_tasks)
            self._commit(decision)
        return decision

    def reconsider(self) -> Decision | None:
        """Releases the last model if only its columns held it back, and the user has since allowed those."""
        state = self._state
        if not state.base or state.held_despite in (None, self.allowed.names):
            return None
        held = [decision for decision in state.decisions if decision.period == state.base.period]
        complete = set(self.ledger.complete_periods())
        if not (held and complete.issuperset(_periods_of(held[0].judged_on))):
            return None
        decision = self._ask_gate(held[0])
        if decision.status != "released":
            return None
        self._commit(decision)
        return decision

    def _commit(self, decision: Decision) -> None:
        self.maker.stop_if_signalled()
        self._state.add(decision, self.ledger.job.settings.keep)
        self.folder.commit(self._state)
        log.info("%s: %s.", decision.period, decision.status.replace("_", " "))

    def _decide_next(self, period: str) -> Decision | None:
        while True:  # each round that fails rules out one more period
            base = self._base_run()
            base_job = base.job() if base else None
            with between_launches(self._job.launch):
                lesson = self._find_lesson(period, list(base_job.tasks) if base_job else [])
            if not lesson:
                return None
            if not lesson.teaches_its_period:
                return _without_a_model(lesson, "It has too few labelled events to learn from, so it waits for more.")
            try:
                return self._make_and_judge(lesson, base, base_job)
            except UserError as error:
                if self._state.proven_job != self._digest(lesson):
                    raise
                if self.ledger.blame(str(error), _periods_of(lesson.learn) | _periods_of(lesson.judge)):
                    continue
                if not isinstance(error, Unlearnable):
                    raise
                return self._draft(lesson).model_copy(update={"status": "refused", "reasons": [str(error)]})

    def _base_run(self) -> RunFolder | None:
        if self._state.base:
            return self.folder.run(self._state.base.period)
        return RunFolder(locate(self._job.run.warm_start)) if self._job.run.warm_start else None

    def _find_lesson(self, period: str, known_tasks: list[str]) -> Lesson | None:
        """Returns the lesson as of the first later period that allows a verdict, whatever the log has beyond that."""
        self.ledger.forget_before(earliest_needed(period, self.windows))
        records: dict[str, PeriodRecord] = {}
        lesson = None
        for name in self.ledger.complete_periods():
            records[name] = self.ledger.record(name)
            if name > period:
                lesson = plan_lesson(period, records, self._job.graph, self.windows, known_tasks)
                if lesson.has_later_rows:
                    return lesson
        if lesson:
            log.warning(
                "%s cannot be judged yet. The periods after it (%s) are faulty, or have too few final labels.",
                period,
                listing(name for name in records if name > period),
            )
        return None

    def _make_and_judge(self, lesson: Lesson, base: RunFolder | None, base_job: Job | None) -> Decision:
        period = lesson.period
        run = {"dir": str(self.folder.run(period).root)} | ({"warm_start": str(base.root)} if base else {})
        sources = self.ledger.sources(lesson.learn, lesson.tasks, ())
        decision = self._draft(lesson)
        try:
            job = self.ledger.job.for_lesson(lesson, run, sources, base_job)
        except UserError as error:
            if not decision.left_out:
                raise
            reason = f"Too few labels of {listing(decision.left_out)} are final, and the job needs them: {error}"
            return _without_a_model(lesson, reason)
        log.info("%s: learning %s.", period, _describe(lesson.learn))
        stamps = [self._state.records[name].stamp for name in sorted(_periods_of(lesson.learn))]
        attempt = [stamps, job.run, job.data, self.ledger.job.settings.tables]
        self.folder.begin_attempt(period, digest_of(attempt))
        learnt_columns = [column for name in _periods_of(lesson.learn) for column in self._features_of(name)]
        gate_sources = self.ledger.sources(lesson.judge, lesson.tasks, learnt_columns)
        self.maker.make(period, job, gate_sources, is_proven=self._state.proven_job == self._digest(lesson))
        decision = self._ask_gate(decision)
        self._state.proven_job = self._digest(lesson)
        return decision

    def _ask_gate(self, decision: Decision) -> Decision:
        """Returns the decision with the verdict on its bundle, and notes in the state what that allows or awaits."""
        state = self._state
        new = self.folder.bundle(decision.period)
        served = self.folder.bundle(state.served.period) if state.served else None
        with between_launches(self._job.launch):
            descriptions = [describe_bundle(bundle)[1] for bundle in (new, served) if bundle]
            columns = [column for description in descriptions for column in description.encoder().inputs]
            tasks = dict.fromkeys(task for description in descriptions for task in description.tasks)
            sources = self.ledger.sources(decision.judged_on, tasks, columns)
            verdict = judge(new, served, sources, list(decision.judged_on), self.allowed)
        if verdict.comparison:
            COMPARISON.write(self.folder.comparison(decision.period), verdict.comparison)
        if verdict.status == "released" and served:
            state.allow(self.allowed.columns(descriptions[-1]))
        if verdict.status != "refused":
            state.held_despite = self.allowed.names if verdict.incompatible and not verdict.unproven else None
        keys = ("status", "reasons", "metrics", "served_metrics")
        return decision.model_copy(update={key: getattr(verdict, key) for key in keys})

    def _draft(self, lesson: Lesson) -> Decision:
        """Returns the decision on a model, without its verdict."""
        state = self._state
        return Decision(
            period=lesson.period,
            status="waiting",
            set_aside=lesson.set_aside,
            learnt=lesson.learn,
            judged_on=lesson.judge,
            left_out=[task for task in self._job.tasks if task not in lesson.tasks],
            warm_start=state.base.period if state.base else None,
            compared_with=state.served.period if state.served else None,
        )

    def _features_of(self, period: str) -> list[str]:
        return self._state.records[period].summary.features

    def _digest(self, lesson: Lesson) -> str:
        return " ".join([self.ledger.job.digest, *lesson.tasks])


def _without_a_model(lesson: Lesson, reason_to_wait: str) -> Decision:
    """Returns the decision on a period that is set aside, or else waits."""
    faults = [str(entry) for entry in lesson.set_aside if entry.period == lesson.period]
    if faults and not lesson.teaches_its_period:
        return Decision(period=lesson.period, status="set_aside", reasons=faults, set_aside=lesson.set_aside)
    return Decision(period=lesson.period, status="waiting", reasons=[reason_to_wait], set_aside=lesson.set_aside)


def _periods_of(by_task: PeriodsByTask) -> set[str]:
    return {period for periods in by_task.values() for period in periods}


def _describe(by_task: PeriodsByTask) -> str:
    return "; ".join(f"{task} from {listing(periods, most=3)}" for task, periods in by_task.items())
