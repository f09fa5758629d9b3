"""A run's `fusion.json`. It is valid for one checkpoint only."""

from typing import Any

from pydantic import TypeAdapter

from funnelrank.errors import UserError
from funnelrank.job.load import validate
from funnelrank.runs import upgrades
from funnelrank.runs.checkpoints import SavedCheckpoint
from funnelrank.runs.documents import Format
from funnelrank.runs.folder import RunFolder
from funnelrank.scorer.fusion import Fusion

FUSION = Format(2, checksum_since=2, upgrades=upgrades.FUSION)


class StaleFusion(UserError):
    """The run has trained further since it was fused."""


def write_fusion(run: RunFolder, checkpoint: SavedCheckpoint, fusion: Fusion, result: dict[str, Any]) -> None:
    """Stores a fusion, with the checkpoint that it was fitted on and the `result` of `fuse`."""
    document = {"checkpoint": _identity(checkpoint), **result, "fusion": fusion.model_dump()}
    FUSION.write(run.fusion, document, indent=None)


def carry_fusion(earlier: RunFolder, run: RunFolder) -> None:
    """Gives a run the fusion of an earlier run with the same tasks."""
    document = FUSION.read(earlier.fusion) | {"checkpoint": _identity(run.checkpoints.best())}
    FUSION.write(run.fusion, document, indent=None)


def read_fusion(run: RunFolder, checkpoint: SavedCheckpoint) -> Fusion | None:
    """Returns the run's fusion, if it has one. Raises `StaleFusion` if that was fitted on another checkpoint."""
    if not run.fusion.is_file():
        return None
    stored = FUSION.read(run.fusion)
    if stored.get("checkpoint") != _identity(checkpoint):
        raise StaleFusion(
            f"{run.fusion}: was fitted on another checkpoint. The run's best checkpoint is now at step "
            f"{checkpoint.progress.step}. Run `funnelrank fuse` again, or delete this file to continue without a score."
        )
    return validate(TypeAdapter(Fusion), stored.get("fusion"), str(run.fusion))


def confirm_fusion(run: RunFolder, checkpoint: SavedCheckpoint, fusion: Fusion | None) -> None:
    """Checks that a fusion which was read before the workers started belongs to the checkpoint that they loaded."""
    if fusion and read_fusion(run, checkpoint) != fusion:
        raise UserError(f"{run.fusion}: changed while it was being read. Run the command again.")


def _identity(checkpoint: SavedCheckpoint) -> dict[str, float]:
    """Returns what tells a checkpoint apart. The seconds differ at the same step of a run that was started again."""
    return {"step": checkpoint.progress.step, "seconds": checkpoint.progress.seconds}
