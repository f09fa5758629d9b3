"""The commands about many runs."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

import typer

import funnelrank
from funnelrank.cli.arguments import JobFile, Json
from funnelrank.cli.printing import as_json, as_line, as_table, cell
from funnelrank.cli.usage import command
from funnelrank.errors import listing
from funnelrank.job.syntax import inline

app = typer.Typer()
_MOST_KEYS, _WIDEST_VALUE = 8, 40


@command(app, "tune job.yaml --trials 20 model.sharing=mmoe,ple embeddings.lr=0.01..0.3")
def tune(
    job: JobFile,
    trials: Annotated[
        int, typer.Option(metavar="N", help="The number of trials, besides trial 0, which is the unchanged job.")
    ],
    choices: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KEY=CHOICES",
            help="`KEY=A,B,C` tries each value, and a value may be a list such as `[128,64]`. "
            "`KEY=LOW..HIGH` searches a range: of integers if both ends are integers (except `0..1`), and on a log "
            "scale if HIGH is at least ten times a positive LOW. `KEY=VALUE` overrides a key in every trial.",
        ),
    ] = None,
    seeds: Annotated[
        int, typer.Option(metavar="N", help="To win, a trial must beat the unchanged job with each of N new seeds.")
    ] = 3,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The folder for the search. Default: `run.dir` with `-tune` appended."),
    ] = None,
    json: Json = False,
) -> None:
    """Search for better settings, and write the best job file.

    Trials are compared by `train.validate.metric` on `data.valid`, or on a tenth of `data.train` if the job has no
    `data.valid`. The best job is written to `best.yaml` in the search's folder. Running the command again resumes the
    search. It needs the `tune` extra.

    If you name no key to search, it searches `train.optimizer.lr=0.0003..0.03`, `embeddings.lr=0.005..0.3`,
    `model.embedding_dim=8,16,32` and `model.dropout=0.0,0.1,0.3`, except for those that you override.
    """
    (as_json if json else _as_trials)(funnelrank.tune(job, choices or (), trials=trials, seeds=seeds, out=out))


@command(app, "runs runs/")
def runs(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A folder that has runs under it.")], json: Json = False
) -> None:
    """List the runs under a folder.

    For each run it prints the state, the settings that differ from the other runs, the step of the last checkpoint, and
    the validation metrics of the best checkpoint.
    """
    (as_json if json else _as_runs)(funnelrank.list_runs(folder))


def _as_trials(result: Mapping[str, Any]) -> None:
    lines = [
        [
            *(str(trial["number"]), trial["state"], " ".join(trial["settings"]) or "the unchanged job"),
            *(cell(trial["score"]), " ".join(map(cell, trial["repeats"]))),
        ]
        for trial in result["trials"]
    ]
    as_table(["trial", "state", "settings", result["metric"], "with new seeds"], lines, names=3)
    verdict = f"Trial {result['winner']} beat" if result["winner"] else "No trial beat"
    as_line(f"\n{verdict} the unchanged job with every seed. The best job file is {result['job']}")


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
        as_line(f"\nThe runs also differ in {listing(keys[_MOST_KEYS:])}. --json has every key.")
    for run in runs:
        if "error" in run:
            as_line(f"\n{run['error']}")


def _main_metrics(run: Mapping[str, Any]) -> dict[str, float | None]:
    """The metric that picked the run's best checkpoint, and one metric for each task."""
    if not run["valid"]:
        return {}
    main = {task: next(key for key in ("auc", "rmse") if key in each) for task, each in run["valid"]["tasks"].items()}
    return {run["metric"]: run["score"]} | {
        f"{task}.{key}": run["valid"]["tasks"][task][key] for task, key in main.items()
    }


def _setting(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return f"{len(value)} items"
    text = "" if value is None else inline(value)
    return text if len(text) <= _WIDEST_VALUE else f"…{text[-_WIDEST_VALUE:]}"
