"""The arguments that several commands take."""

from typing import Annotated

import typer

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="The job file.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="The `run.dir` of a trained job.")]
RunOrBundle = Annotated[
    str, typer.Argument(metavar="RUN|BUNDLE", help="The `run.dir` of a trained job, or a bundle that `export` wrote.")
]
Data = Annotated[
    str, typer.Argument(metavar="DATA", help="A Parquet file, a folder, a glob in quotes, or a Delta or Iceberg table.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Overrides a key of the job, such as `train.epochs=3`."),
]
Placement = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="KEY=VALUE",
        help="Overrides `launch.*`, `embeddings.placement` or `embeddings.sharding` for a run. "
        "The command uses one worker unless you set `launch.workers`.",
    ),
]
By = Annotated[
    str | None,
    typer.Option(
        metavar="COLUMN", help="Repeat the results for each value of a column or partition key, up to 100 values."
    ),
]
AllowColumn = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN",
        help="An input column that the served bundle does not need, and that clients now send. Repeat it for several.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
