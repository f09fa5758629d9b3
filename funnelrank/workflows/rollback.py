"""`rollback`: returns a cycle to its release before."""

from collections.abc import Iterable

from funnelrank.errors import UserError
from funnelrank.releases.folder import STATE, opening
from funnelrank.scorer.bundle import describe_bundle
from funnelrank.scorer.compatibility import incompatibilities
from funnelrank.storage import locate
from funnelrank.workflows.arguments import PathLike, as_names
from funnelrank.workflows.verdict import Allowances


def rollback(out: PathLike, *, allow_column: Iterable[str] = (), allow_drop: Iterable[str] = ()) -> dict[str, str]:
    """Puts a cycle's release before the served one back into `out/current`.

    The next period's model starts from that release, and does not learn the rows that the withdrawn one learnt, unless
    they are rewritten. `allow_column` and `allow_drop` are as for `cycle`.

    Returns a dict with the periods of the model that is now `served`, and of the one that was `withdrawn`.
    """
    root = locate(out)
    if not (root.is_folder() and (root / STATE).is_file()):
        raise UserError(f"DIR: {root} is not the folder of a cycle: it has no {STATE}. Give the cycle's --out.")
    allowed = Allowances(as_names(allow_column), as_names(allow_drop))
    with opening(root, "DIR") as (folder, state):
        if len(state.releases) < 2:
            raise UserError(f"DIR: {root} has no earlier release. To keep more of them in future, raise cycle.keep.")
        restored, withdrawn = (release.period for release in state.releases[-2:])
        _, served = describe_bundle(folder.bundle(withdrawn))
        _, earlier = describe_bundle(folder.bundle(restored))
        changes = incompatibilities(served.columns(), earlier.columns(), allowed.columns(served))
        if changes:
            raise UserError(
                f"DIR: the release of {restored} {'; and '.join(changes)}. If the clients are ready for that, name "
                "each input with --allow-column, and each output with --allow-drop."
            )
        state.allow(allowed.columns(served))
        state.roll_back()
        folder.commit(state)
    return {"served": restored, "withdrawn": withdrawn}
