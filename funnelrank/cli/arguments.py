"""The arguments that several commands take."""

from typing import Annotated

import typer

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="The job file.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A trained job's run.dir.")]
Data = Annotated[str, typer.Argument(metavar="DATA", help="A Parquet file, a folder, or a glob in quotes.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Keys of the job to override.")]
Placement = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Where to run, such as launch.workers=4.")
]
By = Annotated[str | None, typer.Option(metavar="COLUMN", help="Also give the same for each value of a column.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
