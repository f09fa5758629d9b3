"""The scheduler: checks a command, has KubeRay run it, and exits with that attempt's exit code.

The scheduler's Kubernetes Job does the retrying: after exit code 1, but not after 2. KubeRay cannot be told what to
retry, so it would repeat a user's mistake on every GPU, and it gives up on a lost head node. A scheduler can be killed
at any point, and its Job's next pod takes over.
"""

import json
import logging
import os
import signal
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from funnelrank import cli
from funnelrank.cli.arguments import JobFile, Overrides
from funnelrank.errors import Error, Stopped, UserError
from funnelrank.job.load import load_job
from funnelrank.kubernetes.attempt import Attempt
from funnelrank.kubernetes.rayjob import RayJob
from funnelrank.storage import locate

log = logging.getLogger("funnelrank.kubernetes")
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
Template = Annotated[str, typer.Option(envvar="TEMPLATE", help="The suspended RayJob to copy.")]
JobUid = Annotated[str, typer.Option(envvar="JOB_UID", help="The uid of the Kubernetes Job that this pod belongs to.")]


@app.command()
def once(
    job: JobFile,
    template: Template,
    job_uid: JobUid,
    run: Annotated[str, typer.Option()],
    overrides: Overrides = None,
) -> None:
    """Runs `funnelrank train`, once the job and its data have passed its checks."""
    from funnelrank.workflows.train import plan_training  # slow to import, so it waits for the signal's handler

    all_overrides = [*(overrides or ()), f"run.dir={json.dumps(run)}"]
    attempt = Attempt(str(locate(run) / "attempts"), ["train", job, *all_overrides])
    _see_through(RayJob(template, job_uid), attempt, lambda: plan_training(load_job(job, all_overrides)))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def cycle(context: typer.Context, template: Template, job_uid: JobUid) -> None:
    """Runs `funnelrank cycle` with the same arguments, once the job has loaded and the log has been found."""
    from funnelrank.workflows.cycle import check_cycle

    command = typer.main.get_group(cli.app).commands["cycle"]
    given = command.make_context("funnelrank cycle", list(context.args)).params
    attempt = Attempt(str(locate(given["out"]) / ".attempts"), ["cycle", *context.args])
    check = partial(check_cycle, given["job"], given["logs"], given["overrides"] or (), given["since"])
    _see_through(RayJob(template, job_uid), attempt, check)


def _see_through(rayjob: RayJob, attempt: Attempt, check: Callable[[], object]) -> None:
    """Takes over this Job's attempt if it runs or has succeeded, and otherwise starts `attempt`. Raises if it fails.

    No GPU is requested until `check` has passed.
    """
    earlier, has_ended = rayjob.own_attempt()
    if earlier and (not has_ended or earlier.has_succeeded()):
        _await_success(rayjob, earlier)
        return
    try:
        check()
    except UserError as error:
        attempt.record_end(error.exit_code, str(error))
        raise
    rayjob.start(attempt)
    _await_success(rayjob, attempt)


def _await_success(rayjob: RayJob, attempt: Attempt) -> None:
    """Waits for the attempt to end. If it failed, raises an `Error` to have it retried, or else a `UserError`."""
    log.info("The RayJob %s keeps its log in %s.", rayjob.name, attempt.log)
    status = rayjob.wait()
    end = attempt.end()
    if not end:
        why = f"{status.get('reason', 'Stopped')}: {status.get('message', '')}" if status else "The RayJob was deleted."
        end = attempt.record_end(None, why)
    if end["exit_code"] == 0:
        return
    if not status or status.get("jobStatus") == "STOPPED":
        raise UserError(f"The RayJob {rayjob.name} was stopped or deleted, so it is not tried again.")
    if end["exit_code"] == UserError.exit_code or status["jobDeploymentStatus"] == "ValidationFailed":
        raise UserError(end["error"])
    raise Error(end["error"])


def _leave(*_: object) -> None:
    """Exits without waiting for any thread. As a container's first process, it would otherwise ignore SIGTERM."""
    os.write(2, b"Stopped by a signal. A RayJob that has started goes on.\n")
    os._exit(Stopped.exit_code)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _leave)
    cli.main(app)
