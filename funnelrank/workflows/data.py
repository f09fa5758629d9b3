"""The `DATA` argument: its files, and whether a model has already seen them."""

from collections.abc import Iterable

from pydantic import TypeAdapter

from funnelrank.errors import UserError, listing
from funnelrank.job.load import validate
from funnelrank.job.sources import LogSource, Sources
from funnelrank.parquet.manifest import Manifest
from funnelrank.parquet.scanning import scan
from funnelrank.workflows.arguments import DataLike


def as_sources(data: DataLike) -> list[LogSource]:
    """Returns the argument as a checked list of sources, like those of `data.train`."""
    return validate(TypeAdapter(Sources), list(data) if isinstance(data, tuple) else data, "DATA")


def scan_data(data: DataLike, *, allow_empty: bool = False) -> Manifest:
    """Lists the argument's files, and reads their footers."""
    return scan(as_sources(data), "DATA", allow_empty=allow_empty)


def require_held_out(data: Manifest, fingerprints: Iterable[str], use: str) -> None:
    """Raises UserError if the data has a file with one of these fingerprints.

    It compares by content, so a copy of a file counts too, even with corrected labels. `use` is a phrase such as
    "RUN was trained on".
    """
    shared = [str(file.location) for file in data.files_among(fingerprints)]
    if shared:
        raise UserError(
            f"DATA: {use} {listing(shared, most=2)}, or on a copy, perhaps with other labels, so the results would be "
            "too optimistic. Use other rows, such as a later day's."
        )
