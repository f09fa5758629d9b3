"""Importing a plug-in runs its code, and a run folder may come from anyone. So the user must allow each plug-in."""

import os
from importlib.metadata import entry_points

from funnelrank.errors import UserError
from funnelrank.job.schema import Job
from funnelrank.storage import Location

_VARIABLE = "FUNNELRANK_PLUGINS"
_ENTRY_POINTS = "funnelrank.plugins"
_named_by_the_caller: set[str] = set()


def allow_plugins(own: Job) -> None:
    """For a job that the caller gave. This process may then open a run that names the same classes."""
    _named_by_the_caller.update(_plugins(own))


def require_allowed_plugins(stored: Job, run: Location) -> None:
    unknown = _plugins(stored) - _named_by_the_caller - {each.strip() for each in os.getenv(_VARIABLE, "").split(",")}
    if unknown and (unknown := unknown - {each.value for each in entry_points(group=_ENTRY_POINTS)}):
        raise UserError(
            f"{run}: its model uses the plug-in {', '.join(sorted(unknown))}, and importing a plug-in runs its code. "
            f"If you trust that code, set {_VARIABLE}={','.join(sorted(_plugins(stored)))}, or register it as an "
            f'entry point in the group "{_ENTRY_POINTS}".'
        )


def _plugins(job: Job) -> set[str]:
    experts = [expert for group in (job.model.experts or {}).values() for expert in group]
    return {each.kind for each in (job.model.tower, *experts) if each.is_plugin}
