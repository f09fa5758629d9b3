"""Finds data that is incomplete, or is still being written."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor

from funnelrank.errors import UserError, listing
from funnelrank.storage import Location

SUCCESS = "_SUCCESS"
SCRATCH = "_temporary"


def refuse_gaps(key: str, gaps: Mapping[str, Collection[str]]) -> None:
    """`gaps` maps the description of each problem to the paths that have it."""
    if found := [f"{fault}: {listing(places)}." for fault, places in gaps.items() if places]:
        raise UserError(
            f"{key}: the data is incomplete. {' '.join(found)} Wait until the data is written, or leave these parts "
            f"out. To read it as it is, write the source as {{path: PATH, allow_gaps: true}}."
        )


def unmarked(folders: Iterable[str], marks: Mapping[str, bool]) -> Iterator[str]:
    """The partitions that lack the marker which others at their level of the same table have.

    `marks` says of each folder that was listed whether it has one.
    """
    levels: dict[tuple[str, int], dict[str, bool]] = {}
    for folder in folders:
        parts = folder.split("/")
        top = max(at for at, part in enumerate(["", *parts]) if "=" not in part)
        for depth in range(top + 1, len(parts) + 1):
            if (partition := "/".join(parts[:depth])) in marks:
                levels.setdefault(("/".join(parts[:top]), depth), {})[partition] = marks[partition]
    for level in levels.values():
        yield from (partition for partition, is_marked in level.items() if not is_marked and any(level.values()))


def require_success(folders: list[Location], key: str, pool: Executor) -> None:
    """Hive marks each partition, and Spark the table's root. The lowest marker found sets the rule."""
    levels = folders
    while True:
        distinct = list({level.path: level for level in levels}.values())
        marked = list(pool.map(lambda folder: (folder / SUCCESS).is_file(), distinct))
        if all(marked):
            return
        if any(marked) or not all("=" in level.name for level in distinct):
            unmarked = [level for level, mark in zip(distinct, marked, strict=True) if not mark]
            raise UserError(
                f"{key}: no {SUCCESS} in {listing(map(str, unmarked if any(marked) else folders))}, so the "
                "writer may not have finished. Wait for it, or leave that partition out with `where`."
            )
        levels = [level.parent for level in distinct]
