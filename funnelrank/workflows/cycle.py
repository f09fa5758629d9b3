"""`cycle`: makes, judges and releases a model for each new period of a log."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

from funnelrank.errors import UserError, listing
from funnelrank.job.load import JobLike, load_document
from funnelrank.job.overrides import Overrides
from funnelrank.launch.sequence import between_launches, lead
from funnelrank.launch.signals import stopping_on_signal
from funnelrank.recipe.recipe import Recipe
from funnelrank.recipe.state.description import DESCRIPTION, STATE, StateDescription
from funnelrank.releases.folder import opening
from funnelrank.releases.jobs import CycleJob
from funnelrank.releases.ledger import Ledger
from funnelrank.releases.logs import open_log
from funnelrank.releases.periods import Unit, checked_period, unit_of
from funnelrank.releases.state import CycleState, Decision
from funnelrank.storage import Location, locate
from funnelrank.workflows.arguments import PathLike, as_names
from funnelrank.workflows.candidate import CandidateMaker
from funnelrank.workflows.deciding import Decider
from funnelrank.workflows.prepare import prepare
from funnelrank.workflows.verdict import Allowances

log = logging.getLogger(__name__)
_PERIODS_THAT_TRY_A_JOB = 3
_STOPPED = "Stopped by a signal. Run the same command to go on."


def cycle(
    job: JobLike,
    logs: JobLike,
    overrides: Overrides = (),
    *,
    out: PathLike,
    since: str | None = None,
    allow_column: Iterable[str] = (),
    allow_drop: Iterable[str] = (),
) -> dict[str, Any]:
    """Makes a model for each new day or hour of `logs`, and releases each that passes the gate to `out/current`.

    `logs` is a folder or a table with a partition for each period, or a recipe, which is prepared first. The job needs
    no `run.dir` or `data.train`. `since` names the first period to use. `allow_column` names input columns that the
    served bundle does not need and clients now send. `allow_drop` names output columns or tasks that may be dropped.

    It can be interrupted at any moment, and called again. Returns a dict with these keys:

    - `decisions`: the decisions that this call made, each as in its `decision.json`.
    - `served`: the period whose model is in `out/current`, or `None`.
    - `undecided`: the periods that are incomplete, or wait for later rows to be judged on. The newest always does.
    """
    loaded = CycleJob.load(job, overrides)
    first = "" if since is None else checked_period(since, "--since")
    allowed = Allowances(as_names(allow_column), as_names(allow_drop))
    recipe = load_document(Recipe, logs, ()) if _is_recipe(logs) else None
    return lead(loaded.job.launch, partial(_run_cycle, loaded, logs, recipe, locate(out), first, allowed))


def check_cycle(job: JobLike, logs: str, overrides: Overrides, since: str | None) -> None:
    """Raises `UserError` for a mistake in the job or the recipe, or a log with no periods. It reads no rows."""
    loaded = CycleJob.load(job, overrides)
    first = "" if since is None else checked_period(since, "--since")
    if _is_recipe(logs):
        load_document(Recipe, logs, ())
    else:
        open_log(locate(logs), loaded.settings.period, first)


def _is_recipe(logs: JobLike) -> bool:
    return isinstance(logs, Mapping) or os.fspath(logs).lower().endswith((".yaml", ".yml"))


def _run_cycle(
    job: CycleJob, logs: Any, recipe: Recipe | None, out: Location, since: str, allowed: Allowances
) -> dict[str, Any]:
    with stopping_on_signal(_STOPPED) as stop_if_signalled, opening(out, "--out") as (folder, state):
        state.since = max(since, state.since)
        with between_launches(job.job.launch):
            if recipe:
                prepare(logs, _tolerating_gaps(recipe))
            root = locate(recipe.out if recipe else logs)
            windows = job.windows(recipe or _stored_recipe(root))
            ledger = Ledger(open_log(root, _unit(job, state), state.since), job, state)
            _require_fitting_job(ledger)
        decider = Decider(folder, ledger, CandidateMaker(folder, job, stop_if_signalled), windows, allowed)
        decisions = [decision.document() for decision in _decide_all(decider)]
        served = state.served.period if state.served else None
        return {"decisions": decisions, "served": served, "undecided": ledger.undecided_periods()}


def _decide_all(decider: Decider) -> Iterator[Decision]:
    ledger = decider.ledger
    released = decider.reconsider()
    if released:
        yield released
    periods = ledger.undecided_periods()
    if len(periods) > _PERIODS_THAT_TRY_A_JOB:
        log.info(
            "%d periods have no decision, from %s on. To skip the older ones, pass --since.", len(periods), periods[0]
        )
    for period in periods:
        if not ledger.logs.stamp(period):
            log.info("%s is passed over until it is complete.", period)
            continue
        decision = decider.decide(period)
        if not decision:
            return
        yield decision


def _tolerating_gaps(recipe: Recipe) -> dict[str, str]:
    """Returns the overrides under which a day with no outcomes gets null labels, and does not stop `prepare`."""
    undecided = [name for name, outcome in recipe.outcomes.items() if outcome.table and not outcome.gaps]
    return {f"outcomes.{name}.gaps": "unknown" for name in undecided}


def _stored_recipe(root: Location) -> Recipe | None:
    """Returns the recipe of a log that `prepare` wrote, given its `out` or one of its parts."""
    for out in (root, root.parent) if root.name == "train" else (root,):
        if out.is_folder() and (out / STATE).is_folder() and (out / STATE / DESCRIPTION).is_file():
            return StateDescription.read(out / STATE).recipe
    return None


def _unit(job: CycleJob, state: CycleState) -> Unit | None:
    stated = job.settings.period
    so_far = unit_of(state.newest) if state.newest else None
    if stated and so_far and stated != so_far:
        raise UserError(f"cycle.period: is {stated}, but --out has a model for each {so_far}. Use another --out.")
    return stated or so_far


def _require_fitting_job(ledger: Ledger) -> None:
    """Tries a new or changed job on the newest periods, so that a mistake in it does not pass for a row of bad days."""
    if (ledger.state.proven_job or "").startswith(ledger.job.digest):
        return
    complete = (period for period in reversed(ledger.logs.periods) if ledger.logs.stamp(period))
    newest = sorted(islice(complete, _PERIODS_THAT_TRY_A_JOB))
    if newest:
        ledger.job.require_fit([ledger.record(period).summary for period in newest])
    else:
        log.warning("No period of LOGS is complete yet: %s.", listing(ledger.logs.periods))
