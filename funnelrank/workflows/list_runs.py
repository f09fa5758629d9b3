"""`runs`. Its function is `list_runs`, since `funnelrank.runs` is a package."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from pyarrow import fs

from funnelrank.errors import Error, UserError
from funnelrank.runs.folder import RunFolder
from funnelrank.runs.journal import read_journal
from funnelrank.runs.lock import is_locked
from funnelrank.storage import Location, locate
from funnelrank.workflows.held_out import PathLike

_DEEPEST = 8


def list_runs(folder: PathLike) -> dict[str, Any]:
    """Lists the runs in and under `folder`. The command is `funnelrank runs`.

    Returns `{"runs": [...]}`, sorted by path. Each run has these keys:

    - `path`, `step`: its folder, and the step of its last checkpoint.
    - `state`: `"training"` while a job has the folder locked; `"finished"` if it reached its last epoch or stopped
      early; `"unfinished"` if it was stopped or failed, in which case `train` resumes it; or `"unreadable"` if a file
      is damaged or from a later release, in which case `error` has the message.
    - `metric`, `score`: its `train.validate.metric`, and that metric's best value.
    - `valid`: the validation results of its best checkpoint.
    - `settings`: its value for each job key in which the runs differ.
    """
    root = locate(folder)
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(_describe, _find(root, _DEEPEST) if root.is_folder() else ()))
    if not runs:
        raise UserError(f"{root}: holds no run. Name a job's run.dir, or a folder above it.")
    readable = [run for run in runs if run["state"] != "unreadable"]
    differing = dict(_differing([], [run["settings"] for run in readable]))
    for at, run in enumerate(readable):
        run["settings"] = {key: values[at] for key, values in differing.items() if key != "run.dir"}
    return {"runs": runs}


def _find(folder: Location, depth: int) -> Iterator[Location]:
    entries = folder.entries()
    if {"manifest.json", "job.yaml"} <= {entry.base_name for entry in entries}:
        yield folder
        return
    for entry in entries if depth else ():
        if entry.type == fs.FileType.Directory and not entry.base_name.startswith("."):
            yield from _find(replace(folder, path=entry.path), depth - 1)


def _describe(folder: Location) -> dict[str, Any]:
    run = RunFolder(folder)
    try:
        job, saved, journal = run.job(), run.checkpoints.latest(), read_journal(run.metrics)
        state = "training" if is_locked(folder) else "finished" if run.summary.is_file() else "unfinished"
    except Error as error:
        blank = dict.fromkeys(("step", "metric", "score", "valid"))
        return {"path": str(folder), "state": "unreadable", "error": str(error), **blank, "settings": {}}
    best = saved.progress.best_step if saved else None
    return {
        "path": str(folder),
        "state": state,
        "step": saved.progress.step if saved else 0,
        "metric": job.train.validation.metric,
        "score": saved.progress.best_score if saved else None,
        "valid": next((line.get("valid") for line in journal if line["step"] == best), None),
        "settings": job.resolved(),
    }


def _differing(path: list[str], values: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    """Each key whose value differs between the runs, as deep as every run has the enclosing section."""
    if all(each == values[0] for each in values):
        return
    if all(isinstance(each, list) and len(each) == len(values[0]) > 0 and isinstance(each[0], dict) for each in values):
        values = [dict(enumerate(each)) for each in values]
    if all(isinstance(each, dict) for each in values):
        for key in dict.fromkeys(key for each in values for key in each):
            yield from _differing([*path, str(key)], [each.get(key) for each in values])
    else:
        yield ".".join(path), values
