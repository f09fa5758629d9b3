"""The commands about many runs."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

import typer

import funnelrank
from funnelrank.cli.arguments import JobFile, Json
from funnelrank.cli.printing import as_json, as_line, as_table, cell
from funnelrank.errors import listing
from funnelrank.job.syntax import inline

app = typer.Typer()
_MOST_KEYS, _WIDEST_VALUE = 8, 40


@app.command()
def tune(
    job: JobFile,
    trials: Annotated[int, typer.Option(metavar="N", help="How many to try, besides the job as it is.")],
    choices: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=CHOICES]...", help="A,B,C or LOW..HIGH to search. One value is an override."),
    ] = None,
    seeds: Annotated[int, typer.Option(metavar="N", help="How many new seeds a winner must win with.")] = 3,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Default: run.dir, with -tune added.")] = None,
    json: Json = False,
) -> None:
    """Search a job's settings, and write the best job file. Run again, it goes on."""
    (as_json if json else _as_trials)(funnelrank.tune(job, choices or (), trials=trials, seeds=seeds, out=out))


@app.command()
def runs(folder: Annotated[str, typer.Argument(metavar="DIR", help="A folder of runs.")], json: Json = False) -> None:
    """List the runs under a folder: their state, their metrics, and the keys in which they differ."""
    (as_json if json else _as_runs)(funnelrank.list_runs(folder))


def _as_trials(result: Mapping[str, Any]) -> None:
    lines = [
        [
            *(str(trial["number"]), trial["state"], " ".join(trial["settings"]) or "the job as it is"),
            *(cell(trial["score"]), " ".join(map(cell, trial["repeats"]))),
        ]
        for trial in result["trials"]
    ]
    as_table(["trial", "state", "settings", result["metric"], "with new seeds"], lines, names=3)
    verdict = f"Trial {result['winner']} beat" if result["winner"] else "No trial beat"
    as_line(f"\n{verdict} the job with every seed. The best job file is {result['job']}")


def _as_runs(result: Mapping[str, Any]) -> None:
    runs = result["runs"]
    above = os.path.commonpath([os.path.dirname(run["path"]) for run in runs])
    keys = list(dict.fromkeys(key for run in runs for key in run["settings"]))
    metrics = list(map(_main_metrics, runs))
    names = list(dict.fromkeys(name for each in metrics for name in each))
    lines = [
        [
            *(os.path.relpath(run["path"], above), run["state"]),
            *(_setting(run["settings"].get(key)) for key in keys[:_MOST_KEYS]),
            *("" if each is None else cell(each) for each in (run["step"], *map(measured.get, names))),
        ]
        for run, measured in zip(runs, metrics, strict=True)
    ]
    as_table(["run", "state", *keys[:_MOST_KEYS], "step", *names], lines, names=2 + len(keys[:_MOST_KEYS]))
    if keys[_MOST_KEYS:]:
        as_line(f"\nThey also differ in {listing(keys[_MOST_KEYS:])}. --json has every key.")
    for run in runs:
        if "error" in run:
            as_line(f"\n{run['error']}")


def _main_metrics(run: Mapping[str, Any]) -> dict[str, float | None]:
    """What picked its best checkpoint, and one for each task."""
    if not run["valid"]:
        return {}
    main = {task: next(key for key in ("auc", "rmse") if key in each) for task, each in run["valid"]["tasks"].items()}
    return {run["metric"]: run["score"]} | {
        f"{task}.{key}": run["valid"]["tasks"][task][key] for task, key in main.items()
    }


def _setting(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return f"{len(value)} of them"
    text = "" if value is None else inline(value)
    return text if len(text) <= _WIDEST_VALUE else f"…{text[-_WIDEST_VALUE:]}"
