"""Delta, Hudi and Iceberg tables, whose folders also hold the rows that were deleted or replaced."""

from collections.abc import Collection
from contextlib import suppress

from funnelrank.errors import Error, UserError
from funnelrank.storage import Location

_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}


def refuse_table(folder: Location, names: Collection[str]) -> None:
    """`names` are those of the folder's entries."""
    kinds = [kind for log, kind in _LOGS.items() if log in names]
    if "metadata" in names and any(".metadata.json" in each.base_name for each in (folder / "metadata").entries()):
        kinds.append("an Iceberg")
    if kinds:
        raise UserError(
            f"{folder}: this is {kinds[0]} table, whose folders also hold rows that were deleted or replaced. "
            "Export a snapshot of it as plain Parquet, or list the snapshot's files by name."
        )


def refuse_part_of_table(folder: Location) -> None:
    """Looks above a partition, or above Iceberg's `data`."""
    while "=" in folder.name or folder.name == "data":
        folder, names = folder.parent, []
        with suppress(Error):  # the right to read a folder need not reach its parent
            names = [name for name in (*_LOGS, "metadata") if (folder / name).is_folder()]
        refuse_table(folder, names)
