"""`init`."""

import os
from collections.abc import Iterable

from funnelrank.errors import UserError
from funnelrank.intake.draft import draft_job
from funnelrank.workflows.held_out import PathLike, scan_data


def init(data: PathLike, *, labels: Iterable[str]) -> str:
    """Drafts a job file from a sample of `data`, and returns its text.

    Each of the `labels` is a column's name, `COLUMN=VALUE` if one value marks the event, or `COLUMN>=NUMBER`.
    """
    if not (names := [labels] if isinstance(labels, str) else list(labels)):
        raise UserError("A job needs a label. Name the column of an outcome: --label COLUMN.")
    return draft_job(os.fspath(data), scan_data(data), names)
