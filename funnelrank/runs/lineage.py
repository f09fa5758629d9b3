"""What a model has learnt from, in its own run and in those that it was warm-started from."""

from collections.abc import Collection, Mapping
from typing import Self

from pydantic import Field, TypeAdapter

from funnelrank.features.sketch import HashSketch
from funnelrank.features.stored import Stored
from funnelrank.job.load import validate
from funnelrank.job.schema import Forgetting
from funnelrank.parquet.manifest import Manifest
from funnelrank.runs import upgrades
from funnelrank.runs.documents import Format
from funnelrank.runs.folder import RunFolder
from funnelrank.storage import Location

_FORMAT = Format(2, checksum_since=1)
# This bounds the document, however long the chain of warm starts. A file has up to two fingerprints.
_MAX_INHERITED_FINGERPRINTS = 2**19


class Lineage(Stored):
    rows: int | None
    """The number of rows in this run's training data, without the earlier runs', if it is known."""
    files: list[str]
    """The fingerprints of the files that it trained on and of their rows, the newest run's first."""
    tasks: list[str] = Field(default_factory=list)
    """The model's tasks, all of which have learnt from `files`. It is empty if they were not recorded."""
    files_by_task: dict[str, list[str]] = Field(default_factory=dict)
    """The fingerprints of the files that taught only some tasks, under each of those."""
    seen: dict[str, HashSketch] = Field(default_factory=dict)
    """The keys that it trained on, for the users' column and the items'."""

    def a_period_later(self, forgetting: Forgetting | None) -> Self:
        """Returns the lineage as a warm start takes it over: without the keys that the model forgets."""
        if not forgetting:
            return self
        seen = {column: keys.a_period_later(forgetting) for column, keys in self.seen.items()}
        return self.model_copy(update={"seen": seen})

    def merged_with_earlier(self, earlier: Self) -> Self:
        """Returns this run's lineage, joined with that of the run that it was warm-started from."""
        seen = dict(self.seen)
        for column in self.seen.keys() & earlier.seen.keys():
            seen[column] = self.seen[column].merged_with(earlier.seen[column])
        if earlier.tasks and not set(earlier.tasks).issuperset(self.tasks):  # a new task has not learnt those files
            by_task = _joined(dict.fromkeys(earlier.tasks, earlier.files), earlier.files_by_task)
            earlier = earlier.model_copy(update={"files": [], "files_by_task": by_task})
        files = list(dict.fromkeys(self.files + earlier.files[:_MAX_INHERITED_FINGERPRINTS]))
        files_by_task = _joined(self.files_by_task, earlier.files_by_task)
        return self.model_copy(update={"files": files, "files_by_task": files_by_task, "seen": seen})

    def learnt_from(self, data: Manifest, tasks: Collection[str] = ()) -> list[str]:
        """Returns the fingerprints of the data's files that the model has learnt from.

        A file that skips some tasks is among them only if it taught another of the `tasks`, by default the model's.
        """
        tasks = set(tasks or self.tasks)
        groups = [(self.tasks, self.files), *(([task], known) for task, known in self.files_by_task.items())]
        fingerprints = []
        for taught, known in groups:
            for file in data.files_among(known):
                if not (file.skip_tasks and taught) or tasks.intersection(taught).difference(file.skip_tasks):
                    fingerprints.append(file.fingerprint)
        return fingerprints


def _joined(newer: Mapping[str, list[str]], earlier: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Returns each task's fingerprints from both, within the limit on the earlier ones."""
    joined = dict(newer)
    for task, fingerprints in earlier.items():
        inherited = fingerprints[: _MAX_INHERITED_FINGERPRINTS // len(earlier)]
        joined[task] = list(dict.fromkeys(newer.get(task, []) + inherited))
    return joined


def lineage_of(train: Manifest, tasks: Collection[str]) -> Lineage:
    """Returns the lineage of a model that learns these tasks from these files, and from no others."""
    by_task: dict[str, list[str]] = {}
    for task in tasks:
        for file in train.files:
            if file.skip_tasks and task not in file.skip_tasks:
                days = [file.day_fingerprint] if file.day_fingerprint else []
                by_task.setdefault(task, []).extend([*days, *file.lasting_fingerprints])
    return Lineage(rows=train.rows, files=train.lasting_fingerprints, tasks=list(tasks), files_by_task=by_task)


def read_lineage(run: RunFolder) -> Lineage:
    file = _lineage_file(run)
    document = _FORMAT.read(file) if file.is_file() else upgrades.lineage_from_manifest(run.files("train"))
    return validate(TypeAdapter(Lineage), document, str(file))


def write_lineage(run: RunFolder, lineage: Lineage) -> None:
    """Stores the lineage, with the days of any tables that the run trained on, since their files may be rewritten."""
    for_all_tasks = [file for file in run.files("train") if "skip_tasks" not in file]
    days = [file["day_fingerprint"] for file in for_all_tasks if "day_fingerprint" in file]
    files = list(dict.fromkeys([*days, *lineage.files]))
    _FORMAT.write(_lineage_file(run), lineage.model_dump() | {"files": files}, indent=None)


def _lineage_file(run: RunFolder) -> Location:
    return run.root / "lineage.json"
