"""`check`."""

from collections.abc import Iterable
from typing import Any

from funnelrank.intake.report import check_job
from funnelrank.job.load import JobLike, load_job
from funnelrank.launch.allocator import keep_freed_memory


def check(job: JobLike, overrides: Iterable[str] = (), *, speed: bool = False) -> dict[str, Any]:
    """Finds what would spoil a run, from every footer and a bounded sample. It writes nothing.

    Returns `{"data": …, "funnel": …, "findings": [{"level", "kind", "message"}]}`, the worst finding first.
    With `speed` it also streams the data with no model: `"speed"` has one worker's `rows_per_second`, or is None
    after an error. Only a mistake in the job itself is raised.
    """
    if speed:
        keep_freed_memory()  # as a worker does
    return check_job(load_job(job, overrides), speed)
