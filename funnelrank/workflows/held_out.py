"""What the verbs that read a run and some other data have in common."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter

from funnelrank.errors import UserError
from funnelrank.features.encoding import Encoder, Encoding, measuring_encoder
from funnelrank.job.load import checked, load_job
from funnelrank.job.schema import Job
from funnelrank.job.sources import Source, Sources
from funnelrank.parquet.manifest import Manifest, scan
from funnelrank.runs.folder import RunFolder

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]
DataLike = PathLike | Mapping[str, Any] | Sequence[PathLike | Mapping[str, Any]]
"""Whatever `data.train` can be."""
_PLACEMENT_KEYS = ("launch.", "embeddings.placement=", "embeddings.sharding=")


def job_for_scoring(run: RunFolder, overrides: Iterable[str]) -> Job:
    """The run's job, on one worker unless the overrides say otherwise: the cluster may be long gone.

    Embeddings travel unrounded, so that a score does not depend on the number of workers.
    """
    overrides = list(overrides)
    for override in overrides:
        if not override.startswith(_PLACEMENT_KEYS):
            raise UserError(
                f'"{override}": a trained run takes only launch.KEY=VALUE, embeddings.placement and '
                "embeddings.sharding. For several files, give their folder, or a glob in quotes."
            )
    return load_job(run.job().resolved() | {"launch": {}}, [*overrides, "embeddings.exchange=float32"])


def as_sources(data: DataLike) -> list[Source]:
    return checked(TypeAdapter(Sources), list(data) if isinstance(data, tuple) else data, "DATA")


def scan_data(data: DataLike, *, allow_empty: bool = False) -> Manifest:
    return scan(as_sources(data), "DATA", allow_empty=allow_empty)


def checked_encoder(job: Job, encoding: Encoding, data: Manifest, key: str, serving: bool = False) -> Encoder:
    encoder = measuring_encoder(job, encoding, data, serving)
    encoder.check(data)
    weight_if_present(job.data.weight, data, key)
    if_present(job.data.group, data, key, "(data.group), so it has no GAUC")
    return encoder


def weight_if_present(column: str | None, data: Manifest, key: str = "DATA") -> str | None:
    return if_present(column, data, key, "(data.weight), so each of its rows counts once")


def if_present(column: str | None, data: Manifest, key: str, otherwise: str) -> str | None:
    """The column; or None, with a warning, if the data lacks it."""
    if column and not data.has(column):
        log.warning('%s has no column "%s" %s.', key, column, otherwise)
        return None
    return column
