"""The page of commands, from their `--help`."""

import inspect
from collections.abc import Iterator
from typing import Any

from typer.main import get_group

from funnelrank.cli.commands import app
from funnelrank.cli.usage import usage
from scripts.reference.markdown import link, split_default, table
from scripts.reference.python import EXCEPTIONS

_INTRODUCTION = """\
`funnelrank COMMAND --help` prints a command's section of this page, and `funnelrank --version` prints the version.
Results go to stdout, and progress, warnings and errors go to stderr. Job files and recipes must be on a local disk.
Data, runs, bundles and outputs can also be `s3://` URIs.
"""
_ENVIRONMENT_VARIABLES = {
    "`FUNNELRANK_TOKEN`": "The token that callers of `serve` must send. `--token-file` takes precedence.",
    "`FUNNELRANK_EVENTS_TOKEN`": "The token that callers of `/events` must send. `--events-token-file` takes "
    "precedence.",
    "`FUNNELRANK_STATE`": "The `--state` of `serve`, and the store of `state load`, unless the command gives one.",
    "`XDG_STATE_HOME`": "The folder in whose `funnelrank` an embedded store lies by default, in place of "
    "`~/.local/state`.",
    "`FUNNELRANK_PLUGINS`": "The custom modules that a stored run may import, as `package.module:Class`, separated by "
    "commas. See [Storage](storage.md).",
    "`AWS_ENDPOINT_URL_S3`, `AWS_ENDPOINT_URL`": "The address of an S3 store other than AWS. Credentials come from "
    "the usual AWS variables and files.",
    "`AWS_CA_BUNDLE`": "A PEM file of the certificate authorities to trust for the S3 store.",
    "`AWS_REGION`, `AWS_DEFAULT_REGION`": "The region of the S3 store.",
    "`RAY_ADDRESS`": "The Ray cluster to use with `launch.backend=ray`, outside `ray job submit`.",
    "`OMP_NUM_THREADS`": "The threads of a single worker, or of each worker under torchrun, unless "
    "`launch.cpus_per_worker` is set.",
    "`GLOO_SOCKET_IFNAME`": "The network interface that CPU workers talk over. Workers on one machine use loopback by "
    "default.",
    "`ORT_DISABLE_TELEMETRY`": "Stops ONNX Runtime from sending usage data to Microsoft. Importing funnelrank sets it "
    "to `1` unless it is set. A program that imports `onnxruntime` before funnelrank must set it itself.",
    "`NUMBA_CACHE_DIR`": "The folder for the compiled encoding passes. By default they are kept beside the package, or "
    "else in `~/.cache/numba`. If none is writable, each process compiles those that it needs.",
    "`CXX`": "The C++ compiler that `train.compile: auto` looks for. The default is `g++`.",
    "`TMPDIR`": "The folder for temporary files, such as `prepare`'s database, a shuffle on disk and a served bundle's "
    "copy.",
}


def commands_page() -> Iterator[str]:
    """Yields the page's blocks of Markdown."""
    commands = get_group(app).commands
    yield _INTRODUCTION
    summaries = ([link(f"`{name}`", name), command.get_short_help_str(100)] for name, command in commands.items())
    yield table(["Command", "What it does"], summaries)
    for name, command in commands.items():
        yield from _command_section(name, command)
    yield "## Exit codes"
    codes = ([str(exception.exit_code), inspect.getdoc(exception) or ""] for exception in EXCEPTIONS)
    yield table(["Code", "Meaning"], [["0", "The command succeeded."], *codes])
    yield "`compare --gate` also exits with 1 if it rejects the new model."
    yield "## Environment variables"
    yield table(["Variable", "Meaning"], _ENVIRONMENT_VARIABLES.items())


def _command_section(name: str, command: Any) -> Iterator[str]:
    yield f"## `{name}`"
    yield f"```text\nfunnelrank {name} {' '.join(usage(command))}\n```"
    yield command.help
    yield f"```sh\n{command.epilog.splitlines()[-1].strip()}\n```"
    parameters = sorted(command.params, key=lambda parameter: parameter.param_type_name)
    rows = [_parameter_row(parameter) for parameter in parameters if not parameter.hidden]
    yield table(["Argument or option", "Default", "Meaning"], rows)
    function = {"runs": "list_runs", "state": "load_state"}.get(name, name)
    function_link = link(f"`funnelrank.{function}`", function, "python.md")
    if any(parameter.name == "json" for parameter in parameters):
        yield f"The Python function is {function_link}, whose result is what `--json` prints."
    else:
        yield f"The Python function is {function_link}."


def _parameter_row(parameter: Any) -> list[str]:
    words = list(parameter.opts) if parameter.param_type_name == "option" else []
    if parameter.metavar:
        words.append(parameter.metavar)
    meaning, default = split_default(parameter.help)
    if parameter.required:
        default = "required"
    elif parameter.default is not None and parameter.default is not False:
        default = f"`{parameter.default}`"
    return [f"`{' '.join(words)}`", default, meaning]
