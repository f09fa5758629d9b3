"""The plan: all that is decided before the first step, and that every worker is given."""

from dataclasses import dataclass, field

from funnelrank.features.encoding import Encoding
from funnelrank.job.schema import Job
from funnelrank.parquet.manifest import Manifest
from funnelrank.runs.checkpoints import SavedCheckpoint
from funnelrank.runs.folder import RunFolder
from funnelrank.stream.schedule import Order


@dataclass(frozen=True)
class KeyDecision:
    """How training treats the values of one id, large category or many-valued number."""

    counted: bool
    hidden: float
    """The share of training rows on which it looks up nothing, so that the model learns what a new value is worth."""
    reason: str


@dataclass(frozen=True)
class WarmStart:
    """The checkpoint that a new run takes its first weights from, and the encoding that they were learnt with."""

    checkpoint: SavedCheckpoint
    encoding: Encoding
    counts_kept: float
    """What the checkpoint's counts are multiplied by."""
    refitted: frozenset[str]
    """The features that were fitted again. All that the checkpoint has for them is dropped."""
    forget_after: int | None
    """The rows of a hashed table start afresh if the checkpoint has them idle for this many seconds."""


@dataclass(frozen=True)
class Plan:
    run: RunFolder
    job: Job
    train: Manifest
    valid: Manifest | None
    encoding: Encoding
    order: Order
    warm_start: WarmStart | None = None
    decisions: dict[str, KeyDecision] = field(default_factory=dict)
    """The reasons behind the counts and the hidden ids, which `check` prints. A stored plan has none."""
