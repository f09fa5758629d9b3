"""`describe`."""

import os
from typing import Any

from funnelrank.serving.bundle import describe_bundle
from funnelrank.storage import locate


def describe(bundle: str | os.PathLike[str]) -> dict[str, Any]:
    """A bundle's `Scorer.info`, under `bundle`, and its `Scorer.schema`. It does not read the tables."""
    bundle_id, described = describe_bundle(locate(bundle))
    return {"bundle": described.info(bundle_id), **described.columns()}
