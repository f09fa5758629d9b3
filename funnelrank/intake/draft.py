"""Drafts a whole job file, with its reasons as comments."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from funnelrank.errors import UserError, listing
from funnelrank.features.encoding import require_columns
from funnelrank.intake.draft_features import DraftFeatures, draft_features
from funnelrank.intake.draft_tasks import DraftTask, draft_task, parent_of
from funnelrank.intake.partitions import calendar
from funnelrank.intake.profile import Profile, profile_columns
from funnelrank.intake.signals import Leaks
from funnelrank.job.load import load_job, parse_job
from funnelrank.job.syntax import inline
from funnelrank.parquet.manifest import Manifest

_VALID_SHARE = 0.15
# Those that GAUC is usually measured within, the most usual first.
_GROUPS = ("user|uid", "member|customer|visitor|viewer|account", "session|request|query|search", "device")
_WIDEST_ALIGNED = 32


def draft_job(path: str, manifest: Manifest, labels: Sequence[str]) -> str:
    """Each label is `COLUMN`, or `COLUMN=VALUE`."""
    profiles, refused = profile_columns(manifest)
    sampled = len(next(iter(profiles.values())).lengths) if profiles else 0
    tasks, columns = _tasks(manifest, labels, profiles, refused)
    parents = {name: parent for name in tasks if (parent := parent_of(name, tasks))}
    days = list(calendar(manifest).values())
    refused |= dict.fromkeys(days[0] if days else (), "names the day's partition: its future values are all new")
    candidates = {name: each for name, each in profiles.items() if name not in columns and name not in refused}
    features = draft_features(candidates, _leaks(tasks, parents))
    features.left_out |= refused
    if not features.kept:
        reasons = listing(f"{name} ({reason})" for name, reason in features.left_out.items())
        raise UserError(
            f"{path}: no column can be a feature: {reasons or 'all are labels'}. Add what rows are ranked by."
        )
    lines = [
        f"# Drafted from {sampled:,} of {manifest.rows:,} rows. A sample cannot show when a value was known:",
        "# remove each feature that is logged only after the ranking was made.",
        *("run:", _line("dir", f"runs/{_run_name(path)}")),
        *("data:", *_data_lines(path, days, features)),
        *("features:", *_aligned({name: (spec, features.notes.get(name)) for name, spec in features.kept.items()})),
        *(["  # Left out:"] if features.left_out else []),
        *(f"  #   {inline(name)}: {_one_line(reason)}" for name, reason in features.left_out.items()),
        *("tasks:", *_aligned({name: _task_entry(task, parents.get(name)) for name, task in tasks.items()})),
    ]
    text = "\n".join(lines) + "\n"
    load_job(parse_job(text, "the draft"))  # more columns than a job may have, for one
    return text


def _tasks(
    manifest: Manifest, labels: Sequence[str], profiles: dict[str, Profile], refused: dict[str, str]
) -> tuple[dict[str, DraftTask], set[str]]:
    """The tasks, and the columns that they read."""
    tasks, columns = {}, set()
    for label in dict.fromkeys(labels):
        column, equals, value = (label, "", "") if manifest.has(label) else label.partition("=")
        require_columns(manifest, {column: "--label"}, [column])
        known = column if column in profiles or column in refused else column.lower()
        if known not in profiles:
            raise UserError(f'--label: "{column}": {refused.get(known, "it is a struct")}. Name a column of outcomes.')
        name = re.sub(r"\W+", "_", label).strip("_") or label
        if name in tasks:
            raise UserError(f'--label: two labels would both be called "{name}". Draft one, and add the other by hand.')
        tasks[name] = draft_task(column, profiles[known], value if equals else None)
        columns.add(known)
    return tasks, columns


def _leaks(tasks: dict[str, DraftTask], parents: dict[str, str]) -> Leaks:
    """Each label counts where its parent happened, as it will in `check`."""
    labels = {name: task.labels for name, task in tasks.items()}
    labels |= {name: np.where(labels[parent] == 1, labels[name], np.nan) for name, parent in parents.items()}
    return Leaks(labels, {name for name in parents if tasks[name].spec.get("kind") == "amount"})


def _task_entry(task: DraftTask, parent: str | None) -> tuple[dict[str, Any], str]:
    if not parent:
        return task.spec, task.note
    method = {"method": "esmm"} if task.is_binary else {}
    return {**task.spec, "given": parent, **method}, f"{task.note}; it follows {parent}"


def _run_name(path: str) -> str:
    """The last part of the path that says which data this is."""
    stems = (PurePosixPath(part).stem for part in reversed(path.split("/")))
    return next((stem for stem in stems if re.fullmatch(r"[\w-]+", stem) and stem != "train"), "job")


def _sources(path: str, days: list[dict[str, str]]) -> object:
    """One range of days, or one for each month where year and month are partitions of their own."""
    *outer, inner = days[0]
    months = [list(run) for _, run in groupby(days, lambda day: [day[key] for key in outer])]
    sources = [{"path": path, "where": {**run[0], inner: [run[0][inner], run[-1][inner]]}} for run in months]
    return sources if len(sources) > 1 else sources[0]


def _data_lines(path: str, days: list[dict[str, str]], features: DraftFeatures) -> Iterator[str]:
    if len(days) > 1:
        held = max(round(_VALID_SHARE * len(days)), 1)
        yield _line("train", _sources(path, days[:-held]))
        yield _line("valid", _sources(path, days[-held:]), f"the last {held} of {len(days)} days")
    else:
        yield _line("train", path)
        yield "  # valid: there are no daily partitions to hold out. Name other files, to stop at the best checkpoint."
    ids = [name for name, spec in features.kept.items() if spec["type"] == "id" and "optional" not in spec]
    named = (name for words in _GROUPS for name in ids if re.search(rf"(^|[._])({words})[._]?(id|key|hash)?$", name))
    if group := next(named, None):
        yield _line("group", group, "for GAUC and confidence intervals")


def _aligned(entries: dict[str, tuple[dict[str, Any], str | None]]) -> list[str]:
    width = min(max(len(inline(name)) for name in entries), _WIDEST_ALIGNED)
    return [_line(name, spec, note, width) for name, (spec, note) in entries.items()]


def _line(key: str, value: object, note: str | None = None, width: int = 0) -> str:
    return f"  {inline(key) + ':':<{width + 1}} {inline(value)}" + (f"  # {_one_line(note)}" if note else "")


def _one_line(comment: str) -> str:
    return "".join(each if each.isprintable() else " " for each in comment)
