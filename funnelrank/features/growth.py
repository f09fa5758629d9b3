"""Carries an earlier run's encoding on to new data, so that every row of its tables keeps its meaning."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from funnelrank.errors import UserError
from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import Table, Vocabulary
from funnelrank.features.types.base import FeatureColumn, FeatureType, require_same
from funnelrank.job.schema import Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Earlier:
    """The job and the encoding of the run that a warm start goes on from."""

    job: Job
    encoding: Encoding

    def keyed_tables(self, fitted: Mapping[str, Table], columns: list[FeatureColumn]) -> dict[str, Table]:
        """Each vocabulary's earlier values, and then the new ones. One with no stated size keeps the size it had."""
        sized, tables = {column.table for column in columns if column.feature.max_size}, dict(fitted)
        for name, new in fitted.items():
            old = self.encoding.tables.get(name)
            if isinstance(old, Vocabulary) and isinstance(new, Vocabulary) and old.keys == new.keys:
                rows = new.rows if name in sized else old.rows
                tables[name] = new.model_copy(update={"rows": rows, "values": _grown(old, new)})
        return tables

    def check_tables(self, tables: Mapping[str, Table]) -> None:
        for name in sorted(tables.keys() & self.encoding.tables.keys()):
            old, new = self.encoding.tables[name], tables[name]
            for key in ("kind", "keys", "rows", "dim"):
                require_same(f'table "{name}"', key, getattr(old, key, None), getattr(new, key, None))

    def feature(self, job: Job, fitted: FeatureType) -> FeatureType:
        """The feature with its earlier bins, scale or trees, and its earlier served value unless the job states one."""
        if not (old := next((each for each in self.encoding.features if each.name == fitted.name), None)):
            return fitted
        was, now, about = self.job.features[old.source], job.features[fitted.source], f'feature "{old.name}"'
        for key in ("type", *fitted.fixed):
            require_same(about, key, getattr(was, key), getattr(now, key))
        holds_on = now.role and now.serve_as is None and old.served is not None
        return fitted.grown_from(old).model_copy(update={"served": old.served if holds_on else fitted.served})

    def label_means(self, job: Job, fitted: dict[str, float]) -> dict[str, float]:
        """An amount's mean is the unit that its head has learnt to predict in."""
        kept = [name for name in fitted if name in self.job.tasks]
        for name in kept:
            if (was := self.job.tasks[name].kind) != (now := job.tasks[name].kind):
                raise UserError(
                    f'run.warm_start: task "{name}" was of kind {was}, and is now {now}. Rename it, so that it '
                    "gets a new head."
                )
        return fitted | {name: self.encoding.label_means[name] for name in kept}


def _grown(old: Vocabulary, new: Vocabulary) -> list[Any]:
    known = set(old.values)
    unseen, room = [value for value in new.values if value not in known], old.rows - 1 - len(known)
    if len(unseen) > room:
        log.warning(
            'table "%s" is full at %d rows, so %d new value(s) count as unknown. To make room, give it a '
            "larger max_size in a run without run.warm_start.",
            *(old.name, old.rows, len(unseen) - room),
        )
    return [*old.values, *unseen[:room]]
