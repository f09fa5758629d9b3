"""The commands that put a model to use."""

from collections.abc import Mapping
from json import dumps
from typing import Annotated, Any, Literal

import typer

import funnelrank
from funnelrank.cli.arguments import AllowColumn, Data, Json, Placement, Run, RunOrBundle
from funnelrank.cli.printing import format_number, print_line, print_result, print_table
from funnelrank.cli.usage import command

app = typer.Typer()
Bundle = Annotated[str, typer.Argument(metavar="BUNDLE", help="A bundle that `export` wrote, on a disk or on S3.")]


@command(app, "predict runs/shop logs/test --out predictions.parquet --keep user_id")
def predict(
    run: RunOrBundle,
    data: Data,
    out: Annotated[
        str, typer.Option(metavar="FILE", help="The Parquet file to write. It can replace only earlier predictions.")
    ],
    overrides: Placement = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="A column of DATA to copy to the output. Repeat it for several."),
    ] = None,
) -> None:
    """Write predictions for a data set to a Parquet file.

    The file has one row for each row of DATA, in the same order. DATA needs no labels. With a bundle, the command does
    not need PyTorch.
    """
    rows = funnelrank.predict(run, data, overrides or (), out=out, keep=keep or ())
    print_line(f"Wrote {rows:,} rows to {out}")


@command(app, "export runs/shop --out bundle")
def export(
    run: Run,
    out: Annotated[str, typer.Option(metavar="BUNDLE", help="A new or empty folder, or a bundle to replace.")],
    overrides: Placement = None,
    tables: Annotated[
        Literal["float32", "float16", "int8"],
        typer.Option(
            metavar="PRECISION",
            help="The precision of the embedding tables: `float32`, `float16` or `int8`. "
            "With the last two, the command prints the bundle's AUCs beside the run's.",
        ),
    ] = "float32",
    data: Annotated[
        str | None,
        typer.Option(
            "--data",
            metavar="DATA",
            help="Compare the bundle's AUCs with the run's on about 500,000 of these rows at most. "
            "Default: `data.valid`, or else `data.train`, unless the tables are `float32`.",
        ),
    ] = None,
    allow_column: AllowColumn = None,
    json: Json = False,
) -> None:
    """Export a run as a bundle for serving.

    The bundle holds the run's best checkpoint, its feature encoding and its score, and is served without PyTorch.
    Before the bundle is published, its predictions are checked against the run's. If they differ, nothing is written.
    """
    result = funnelrank.export(run, overrides or (), out=out, tables=tables, data=data, allow_column=allow_column or ())
    print_result(result, _print_export, as_json=json)


def _print_export(result: Mapping[str, Any]) -> None:
    print_line(
        f"Exported step {result['step']:,} as a bundle of {result['bytes'] / 2**20:,.1f} MiB, with {result['tables']} "
        f"tables. It returns {', '.join(result['columns'])}.\n"
        f"Its dense model's predictions differ from the run's by at most {result['largest_difference']:.1e}."
    )
    if result["auc"]:
        lines = []
        for name, aucs in result["auc"].items():
            change = "null" if aucs["run"] is None else f"{aucs['bundle'] - aucs['run']:+.6f}"
            lines.append([name, format_number(aucs["run"]), format_number(aucs["bundle"]), change])
        print_table(["", "run", "bundle", "change"], lines)


@command(app, "describe bundle")
def describe(bundle: Bundle, json: Json = False) -> None:
    """Show a bundle's origin, input columns and output columns."""
    print_result(funnelrank.describe(bundle), _print_description, as_json=json)


def _print_description(result: Mapping[str, Any]) -> None:
    for key, value in result["bundle"].items():
        if value is None:
            text = "not recorded"
        elif key == "data":
            text = dumps(value, ensure_ascii=False)
        else:
            text = value
        print_line(f"{key:<9}{text}")
    print_line("")
    lines = [
        [name, _format_type(column), "required" if column["required"] else "optional"]
        for name, column in result["inputs"].items()
    ]
    print_table(["reads", "type", ""], lines, name_columns=3)
    print_line(f"\nIt returns {', '.join(result['outputs'])}.")


def _format_type(column: Mapping[str, Any]) -> str:
    if column["length"]:
        return f"list of {column['length']} numbers"
    return f"list of {column['type']}" if column["list"] else str(column["type"])


@command(app, "serve bundle --workers 4")
def serve(
    bundle: Bundle,
    host: Annotated[
        str,
        typer.Option(
            "--host", metavar="HOST", help="The address to listen on. Any address except loopback needs a token."
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(
            "--port", metavar="PORT", help="The port to listen on. With 0, the server picks a free port and logs it."
        ),
    ] = 8080,
    workers: Annotated[
        int,
        typer.Option(
            metavar="N",
            help="The number of scoring processes. Each uses one core, and they share one copy of the tables.",
        ),
    ] = 1,
    token_file: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A file with the bearer token that callers must send. Default: the token in `FUNNELRANK_TOKEN`.",
        ),
    ] = None,
    no_token: Annotated[
        bool, typer.Option("--no-token", help="Accept requests without a token, on any address.")
    ] = False,
    poll: Annotated[float, typer.Option(metavar="SECONDS", help="How often to check for a new bundle.")] = 2.0,
    wait: Annotated[
        bool,
        typer.Option(
            "--wait", help="Start even if there is no valid bundle yet. `/readyz` returns 503 until there is."
        ),
    ] = False,
    state: Annotated[
        str | None,
        typer.Option(
            "--state",
            metavar="STATE",
            help="Serve from ids, with the folder `state` that `prepare` wrote, or with the URL of a store that "
            "`state load` has filled. Default: `FUNNELRANK_STATE`, if it is set.",
        ),
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="The file that keeps a state's folder and the posted rows. "
            "Default: the folder's own file in `~/.local/state/funnelrank`.",
        ),
    ] = None,
    events_token_file: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A file with the bearer token for `/events`. Default: the token in `FUNNELRANK_EVENTS_TOKEN`.",
        ),
    ] = None,
) -> None:
    """Serve a bundle over HTTP.

    Send requests to `POST /score`. When `export` replaces the bundle, the server loads the new one without a restart.
    With `--state`, a request needs only ids, and `POST /events` takes what has happened. On SIGTERM or Ctrl-C it
    finishes its requests and exits with 0. It needs the `serve` extra.
    """
    funnelrank.serve(
        bundle,
        host=host,
        port=port,
        workers=workers,
        token_file=token_file,
        no_token=no_token,
        poll=poll,
        wait=wait,
        state=state,
        store=store,
        events_token_file=events_token_file,
    )


@command(app, "state load logs/state redis://valkey:6379/0")
def state(
    action: Annotated[Literal["load"], typer.Argument(metavar="load", help="What to do. There is only `load`.")],
    folder: Annotated[str, typer.Argument(metavar="STATE", help="The folder `state` that `prepare` wrote.")],
    store: Annotated[
        str,
        typer.Argument(
            metavar="STORE",
            envvar="FUNNELRANK_STATE",
            help="The URL of a Valkey or Redis database, or an embedded store's file. If it is left out, "
            "`FUNNELRANK_STATE` has it, which keeps a password off the command line.",
        ),
    ],
    force: Annotated[
        bool,
        typer.Option("--force", help="Replace even the state of another folder or recipe, or lose posted rows."),
    ] = False,
    json: Json = False,
) -> None:
    """Load a prepared state into a store for many servers.

    Run it after each `prepare`. The store's servers go on meanwhile, and switch to the new state at once. Rows that
    were posted, and that the state lacks, are kept. It needs the `serve` extra.
    """
    print_result(funnelrank.load_state(folder, store, force=force), _print_loaded, as_json=json)


def _print_loaded(result: Mapping[str, Any]) -> None:
    print_line(f"{result['store']} has the state that ends at {result['end']}, and {result['kept']:,} posted rows.")
