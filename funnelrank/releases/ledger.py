"""Keeps a cycle's records in step with its log, and turns periods into a job's sources."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from funnelrank.releases.jobs import CycleJob
from funnelrank.releases.lessons import PeriodsByTask
from funnelrank.releases.logs import PartitionedLog
from funnelrank.releases.state import CycleState, PeriodRecord
from funnelrank.releases.summary import PeriodSummary, summarise

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ledger:
    logs: PartitionedLog
    job: CycleJob
    state: CycleState

    def complete_periods(self) -> Iterator[str]:
        return (period for period in self.logs.periods if period >= self.state.since and self.logs.stamp(period))

    def undecided_periods(self) -> list[str]:
        decided = {period for period, record in self.state.records.items() if record.is_decided}
        return [period for period in self.logs.periods if period >= self.state.since and period not in decided]

    def record(self, period: str) -> PeriodRecord:
        """Returns a complete period's record, after reading its summary if its files or the job have changed."""
        stamp = f"{self.logs.stamp(period)}-{self.job.digest}"
        record = self.state.records.get(period)
        if not record or record.stamp != stamp:
            summary = summarise(self.job.job, self.logs.source(period))
            record = record or PeriodRecord(stamp=stamp, summary=summary)
            record.stamp = stamp
            record.summary = summary
            self.state.records[period] = record
        return record

    def forget_before(self, period: str) -> None:
        self.state.since = max(self.state.since, period)
        self.state.records = {name: record for name, record in self.state.records.items() if name >= period}

    def blame(self, message: str, periods: Collection[str]) -> bool:
        """Marks the newest of these periods that an error names as unusable. Returns whether the error names any."""
        named = [period for period in periods if any(path in message for path in self.logs.paths(period))]
        if named:
            log.warning("%s cannot be used. %s", max(named), message)
            self.state.records[max(named)].summary = PeriodSummary(error=message)
        return bool(named)

    def sources(self, periods_by_task: PeriodsByTask, tasks: Collection[str], columns: Collection[str]) -> list[Any]:
        """Returns a source for each period, the oldest first, which skips those of the `tasks` that do not list it.

        It may lack the job's columns, the `columns`, and those that a pattern finds in the other periods.
        """
        periods = sorted(set().union(*periods_by_task.values()))
        summaries = [self.state.records[period].summary for period in periods]
        features = set(columns).union(*(summary.features for summary in summaries))
        sources = []
        for period, summary in zip(periods, summaries, strict=True):
            skipped = [task for task in tasks if period not in periods_by_task.get(task, ())]
            lacked = sorted(features.difference(summary.features).union(summary.lacked))
            sources.append(self.logs.source(period) | {"skip_tasks": skipped or None, "may_lack": lacked or None})
        return sources
