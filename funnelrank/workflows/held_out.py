"""What the commands that apply a trained model to data have in common."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Protocol

from pydantic import TypeAdapter

from funnelrank.errors import UserError, listing
from funnelrank.features.encoder import Encoder
from funnelrank.features.encoding import Encoding
from funnelrank.job.load import checked, load_job
from funnelrank.job.metrics import DEFAULT_CUTOFF
from funnelrank.job.overrides import Overrides, as_strings
from funnelrank.job.schema import Job
from funnelrank.job.sources import Source, Sources
from funnelrank.parquet.manifest import Manifest
from funnelrank.parquet.scanning import scan
from funnelrank.runs.folder import RunFolder
from funnelrank.runs.plugins import require_allowed_plugins
from funnelrank.workflows.arguments import Frame, require_frames_in_reach

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]
DataLike = PathLike | Frame | Mapping[str, Any] | Sequence[PathLike | Frame | Mapping[str, Any]]
"""Whatever `data.train` can be."""
_PLACEMENT_KEYS = ("launch.", "embeddings.placement=", "embeddings.sharding=")
_SEVERAL_FILES = "For several files, give their folder, or a glob in quotes."


def job_for_scoring(run: RunFolder, overrides: Overrides) -> Job:
    """The run's job, on one worker unless the overrides say otherwise: the cluster may be long gone.

    Embeddings travel unrounded, so that a score does not depend on the number of workers.
    """
    overrides = as_strings(overrides)
    for override in overrides:
        if not override.startswith(_PLACEMENT_KEYS):
            raise UserError(
                f'"{override}": a trained run takes only launch.KEY=VALUE, embeddings.placement and '
                f"embeddings.sharding. {_SEVERAL_FILES}"
            )
    require_allowed_plugins(stored := run.job(), run.root)
    job = load_job(stored.resolved() | {"launch": {}}, [*overrides, "embeddings.exchange=float32"])
    require_frames_in_reach(job.launch)
    return job


def require_no_overrides(overrides: Overrides) -> None:
    if given := as_strings(overrides):
        raise UserError(f'"{given[0]}": a bundle takes no overrides. {_SEVERAL_FILES}')


def as_sources(data: DataLike) -> list[Source]:
    return checked(TypeAdapter(Sources), list(data) if isinstance(data, tuple) else data, "DATA")


def scan_data(data: DataLike, *, allow_empty: bool = False) -> Manifest:
    return scan(as_sources(data), "DATA", allow_empty=allow_empty)


def require_unseen(data: Manifest, fingerprints: Iterable[str], use: str) -> None:
    """Compares by content, so a copy of a file counts too. `use` is a phrase such as "RUN was trained on"."""
    if shared := [str(each.location) for each in data.files_among(fingerprints)]:
        raise UserError(
            f"DATA: {use} {listing(shared, most=2)}, or on a copy, so the results would be too optimistic. Use other "
            "rows, such as a later day's."
        )


def checked_cutoffs(at: Iterable[int]) -> list[int]:
    """The default K and the values in `at`, sorted."""
    at = [at] if isinstance(at, int) else list(at)
    for each in at:
        if not (isinstance(each, Integral) and 0 < each < 10**9):
            raise UserError(f"--at: is {each!r}, but must be a whole number from 1 up, such as 5 for ndcg@5.")
    return sorted({DEFAULT_CUTOFF, *map(int, at)})


class LoggedColumns(Protocol):
    """A job's `data`, or a bundle's description."""

    @property
    def weight(self) -> str | None: ...
    @property
    def group(self) -> str | None: ...
    @property
    def request(self) -> str | None: ...


def checked_encoder(job: Job, encoding: Encoding, data: Manifest, key: str, serving: bool = False) -> Encoder:
    return with_logged_columns(Encoder(encoding, job.graph, serving=serving), job.data, data, key)


def with_logged_columns(encoder: Encoder, named: LoggedColumns, data: Manifest, key: str) -> Encoder:
    """The encoder, checked against the data. It reads the weight, group and request columns that the data has."""
    encoder = replace(
        encoder,
        weight=if_present(named.weight, data, key, "(data.weight), so each of its rows counts once"),
        group=if_present(named.group, data, key, "(data.group), so GAUC is not measured"),
        request=if_present(named.request, data, key, "(data.request), so nothing is measured within requests"),
    )
    encoder.check(data)
    return encoder


def if_present(column: str | None, data: Manifest, key: str, otherwise: str) -> str | None:
    """The column; or None, with a warning, if the data lacks it."""
    if column and not data.has(column):
        log.warning('%s has no column "%s" %s.', key, column, otherwise)
        return None
    return column
