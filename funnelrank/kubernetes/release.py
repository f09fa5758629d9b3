"""A day's attempt: trains, runs the gate, and exports the model if it passes. Each step is safe to repeat."""

import json
import logging
from typing import Annotated, Any

import typer

import funnelrank
from funnelrank.cli import main
from funnelrank.cli.arguments import JobFile, Overrides
from funnelrank.job.load import load_job
from funnelrank.kubernetes.days import DECISION, DECISION_FILE, is_released
from funnelrank.storage import locate

log = logging.getLogger("funnelrank.kubernetes")
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def release(
    job: JobFile,
    bundle: Annotated[str, typer.Option(help="The bundle that is served.")],
    gate: Annotated[str, typer.Option(help="The rows that the gate judges on, in JSON.")],
    overrides: Overrides = None,
    allow_drop: Annotated[list[str] | None, typer.Option()] = None,
) -> None:
    """The gate judges a bundle, not the run: that is what would be served, and its tables need not fit in memory."""
    keys, rows = overrides or [], json.loads(gate)
    run, placement = load_job(job, keys).run.dir, [each for each in keys if each.startswith("launch.")]
    candidate = locate(run) / "candidate"
    funnelrank.train(job, keys)
    funnelrank.fuse(run, overrides=placement)
    funnelrank.export(run, placement, out=str(candidate))
    decision: dict[str, Any] = {"passed": True, "reasons": []}
    if is_released(locate(bundle)):
        decision = funnelrank.compare(bundle, str(candidate), rows, allow_drop=allow_drop or ())
    decision["metrics"] = funnelrank.evaluate(str(candidate), rows)
    if decision["passed"]:
        funnelrank.export(run, placement, out=bundle)
        log.info("Released to %s.", bundle)
    for reason in decision["reasons"]:
        log.warning("Not released: %s", reason)
    candidate.delete()
    DECISION.write(locate(run) / DECISION_FILE, decision)  # written last, since it marks the day as done


if __name__ == "__main__":
    main(app)
