"""Whether a job resumes a stored run: the settings that it inherits, and the differences that prevent that."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from funnelrank.errors import UserError, listing
from funnelrank.features.encoder import Encoder
from funnelrank.job.schema import Job
from funnelrank.job.section import Section
from funnelrank.parquet.files.partitions import partition_of
from funnelrank.parquet.manifest import File, Manifest
from funnelrank.planning.plan import Plan
from funnelrank.runs.checkpoints import SavedCheckpoint
from funnelrank.runs.folder import RunFolder
from funnelrank.storage.outputs import require_lasting, require_own_folder

S = TypeVar("S", bound=Section)
# These do not change what a step computes. The data is compared by its files, not by its paths.
_MAY_CHANGE = [
    key.split(".")
    for key in (
        "run.dir",
        "data.train",
        "data.valid",
        "data.threads",
        "features.*.sharding",
        "embeddings.sharding",
        "embeddings.placement",
        "train.epochs",
        "train.log_every_steps",
        "train.compile",
        "train.capture",
        "train.profile",
        "train.validate.patience",
        "checkpoint",
        "launch",
        "score",
        "monitor",
        "cycle",
    )
]


def checkpoint_to_resume(run: RunFolder, job: Job, train: Manifest, valid: Manifest | None) -> SavedCheckpoint | None:
    """Returns the checkpoint that a job resumes from. If there is none, no work can be lost, and the job starts over.

    It refuses a folder that holds another job's checkpoints, or anything other than a run.
    """
    if not run.has_manifest:
        require_own_folder(run.root, "a run", lambda name: name == "attempts", "run.dir")
        return None
    require_lasting(run.root, "run.dir")
    stored_train, stored_valid = run.files("train"), run.files("valid")
    saved = run.checkpoints.latest()
    if not saved:
        return None
    differences = [
        *job_differences(run.job(), job),
        *data_differences("data.train", stored_train, train.describe()),
        *data_differences("data.valid", stored_valid, valid.describe() if valid else []),
    ]
    if differences:
        lines = "".join(f"\n  {line}" for line in differences)
        raise UserError(
            f"run.dir: {run.root} holds another job, so this job cannot resume there. The differences "
            f"are:{lines}\nUse another run.dir, or undo the change."
        )
    return saved


def stored_plan(run: RunFolder, job: Job, train: Manifest, valid: Manifest | None) -> Plan | None:
    """Returns the plan of the run that this job resumes, or None if the job starts from the beginning."""
    if not checkpoint_to_resume(run, job, train, valid):
        return None
    encoding = run.encoding()
    Encoder(encoding, job.graph, job.data.weight).check(train)
    return Plan(run, job, train, valid, encoding, run.order())


def _may_change(path: list[str]) -> bool:
    return any(len(free) == len(path) and all(map(fnmatchcase, path, free)) for free in _MAY_CHANGE)


def inherited(path: list[str], stored: S, new: S) -> S:
    """Returns the section at `path`, with the stored value of each key that it leaves out and that may not change."""
    stated = new.model_fields_set
    choice = new.choice
    if choice and choice.key in stated and getattr(new, choice.key) != getattr(stored, choice.key):
        return new  # the stored options are another kind's
    taken = {}
    for name, field in type(new).model_fields.items():
        key = [*path, field.alias or name]
        value = getattr(stored, name)
        if isinstance(value, Section):
            taken[name] = inherited(key, value, getattr(new, name))
        elif name not in stated and not _may_change(key):
            taken[name] = value
    return new.model_copy(update=taken)


def job_differences(stored: Job, new: Job) -> list[str]:
    """Returns a line for each key whose change prevents a resume."""
    changed = list(changed_keys([], stored.resolved(), new.resolved()))
    old_share, new_share = stored.data.held_out_share, new.data.held_out_share
    if old_share != new_share:
        changed.append(("data.valid", old_share or "no share", new_share or "no share"))
    return [f"{key}: was {old}, is now {now}" for key, old, now in changed]


def changed_keys(path: list[str], old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yields each key that differs and may not, with its two values."""
    if old == new or _may_change(path):
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from changed_keys([*path, key], old.get(key), new.get(key))
    else:
        yield ".".join(path), "absent" if old is None else old, "absent" if new is None else new


def _identities(stored: list[dict[str, Any]], new: list[dict[str, Any]]) -> tuple[list[str], list[str]]:
    """Returns what identifies each described file wherever it is moved: its partition and its content.

    Only the label columns that both manifests have hashed are compared.
    """
    labels = sorted(_hashed_labels(stored) & _hashed_labels(new))

    def identity(file: dict[str, Any]) -> str:
        partition = file["partition"] if "partition" in file else partition_of(file["path"].rpartition("/")[0])
        hashes = [file.get("labels", {}).get(column) for column in labels]
        return str([partition, file["fingerprint"], file.get("deleted"), file.get("skip_tasks"), hashes])

    return [identity(file) for file in stored], [identity(file) for file in new]


def _hashed_labels(files: list[dict[str, Any]]) -> set[str]:
    return {column for file in files for column in file.get("labels", ())}


def in_stored_order(files: Sequence[File], stored: list[dict[str, Any]]) -> tuple[File, ...]:
    """Returns the files in the stored run's order, which fixes the batches. Those that it did not have come last."""
    before, after = _identities(stored, [file.describe() for file in files])
    positions: dict[str, list[int]] = {}
    for position, identity in enumerate(before):
        positions.setdefault(identity, []).append(position)

    def take_position(index: int) -> int:
        free = positions.get(after[index])
        return free.pop(0) if free else len(stored)

    return tuple(files[index] for index in sorted(range(len(files)), key=take_position))


def data_differences(key: str, stored: list[dict[str, Any]], new: list[dict[str, Any]]) -> list[str]:
    """Returns a line for each kind of difference between two manifests. Data that has only moved is the same data."""
    before, after = _identities(stored, new)
    lost = Counter(before) - Counter(after)
    gained = Counter(after) - Counter(before)
    lost_paths = dict.fromkeys(file["path"] for file, identity in zip(stored, before, strict=True) if identity in lost)
    gained_paths = dict.fromkeys(file["path"] for file, identity in zip(new, after, strict=True) if identity in gained)
    changes = {
        "changed": [path for path in gained_paths if path in lost_paths],
        "added": [path for path in gained_paths if path not in lost_paths],
        "removed": [path for path in lost_paths if path not in gained_paths],
    }
    return [f"{key}: {change} {listing(paths)}" for change, paths in changes.items() if paths]
