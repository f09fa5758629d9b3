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
    """The runs in and under a folder, by path.

    Returns `{"runs": [{"path", "state", "step", "metric", "score", "valid", "settings"}]}`. `valid` is the best
    checkpoint's validation, and `settings` has the keys in which the runs differ.
    """
    root = locate(folder)
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(_describe, _find(root, _DEEPEST) if root.is_folder() else ()))
    if not runs:
        raise UserError(f"{root}: holds no run. Name a folder above the run.dir of some jobs.")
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
    """Each deepest key that all the runs have a section for, and whose values are not all alike."""
    if all(each == values[0] for each in values):
        return
    if all(isinstance(each, list) and len(each) == len(values[0]) > 0 and isinstance(each[0], dict) for each in values):
        values = [dict(enumerate(each)) for each in values]
    if all(isinstance(each, dict) for each in values):
        for key in dict.fromkeys(key for each in values for key in each):
            yield from _differing([*path, str(key)], [each.get(key) for each in values])
    else:
        yield ".".join(path), values
