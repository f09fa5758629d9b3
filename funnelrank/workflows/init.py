"""`init`."""

import os
from collections.abc import Iterable

from funnelrank.errors import UserError
from funnelrank.intake.draft import draft_job
from funnelrank.workflows.held_out import PathLike, scan_data


def init(data: PathLike, *, labels: Iterable[str]) -> str:
    """The text of a job file, drafted from a bounded sample of `data`: a file, a folder or a glob.

    Each label is a column's name, `COLUMN=VALUE` where one value is the event, or `COLUMN>=NUMBER`.
    """
    if not (names := [labels] if isinstance(labels, str) else list(labels)):
        raise UserError("A job needs a label. Name the column of an outcome: --label COLUMN.")
    return draft_job(os.fspath(data), scan_data(data), names)
