"""What keeps a job from going on with a stored run."""

from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from funnelrank.errors import listing
from funnelrank.job.schema import Job
from funnelrank.parquet.listing import partition_of

# These do not change what a step computes. The data is compared by its files, not by its paths.
_MAY_CHANGE = [
    key.split(".")
    for key in (
        "run.dir",
        "data.train",
        "data.valid",
        "features.*.sharding",
        "embeddings.sharding",
        "embeddings.placement",
        "train.epochs",
        "train.log_every_steps",
        "train.compile",
        "train.profile",
        "train.validate.patience",
        "checkpoint",
        "launch",
        "score",
        "monitor",
    )
]


def job_differences(stored: Job, new: Job) -> list[str]:
    return list(_walk([], stored.resolved(), new.resolved()))


def _walk(path: list[str], old: Any, new: Any) -> Iterator[str]:
    if old == new or any(len(free) == len(path) and all(map(fnmatchcase, path, free)) for free in _MAY_CHANGE):
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _walk([*path, key], old.get(key), new.get(key))
    else:
        yield f"{'.'.join(path)}: was {'absent' if old is None else old}, is now {'absent' if new is None else new}"


def data_differences(key: str, stored: list[dict[str, Any]], new: list[dict[str, Any]]) -> list[str]:
    """Compares two manifests. Data that has only moved is the same data."""

    def identity(file: dict[str, Any]) -> tuple[str, str]:
        return str(partition_of(file["path"].rpartition("/")[0])), file["fingerprint"]

    before, after = list(map(identity, stored)), list(map(identity, new))
    if before == after:
        return []
    lost, gained = Counter(before) - Counter(after), Counter(after) - Counter(before)
    gone = dict.fromkeys(file["path"] for file in stored if identity(file) in lost)
    come = dict.fromkeys(file["path"] for file in new if identity(file) in gained)
    changes = {
        "changed": [path for path in come if path in gone],
        "added": [path for path in come if path not in gone],
        "removed": [path for path in gone if path not in come],
    }
    found = [f"{key}: {change} {listing(paths)}" for change, paths in changes.items() if paths]
    return found or [f"{key}: the same files, in another order"]
