"""What a model has learnt from, in its own run and in those that it was warm-started from."""

from collections.abc import Iterable
from typing import Self

from pydantic import Field, TypeAdapter

from funnelrank.features.sketch import HashSketch
from funnelrank.features.stored import Stored
from funnelrank.job.load import validate
from funnelrank.parquet.manifest import Manifest
from funnelrank.runs import upgrades
from funnelrank.runs.documents import Format
from funnelrank.runs.folder import RunFolder
from funnelrank.storage import Location

_FORMAT = Format(checksum_since=1)
# This bounds the document, however long the chain of warm starts. A file has up to two fingerprints.
_MAX_INHERITED_FINGERPRINTS = 2**19


class Lineage(Stored):
    rows: int | None
    """The number of rows in this run's training data, without the earlier runs', if it is known."""
    files: list[str]
    """The fingerprints of the files that it trained on and of their rows, the newest run's first."""
    files_by_task: dict[str, list[str]] = Field(default_factory=dict)
    """The same for each task, of the files that skipped other tasks. Those are not among `files`."""
    seen: dict[str, HashSketch] = Field(default_factory=dict)
    """The keys that it trained on, for the users' column and the items'."""

    def merged_with_earlier(self, earlier: Self) -> Self:
        """Returns this run's lineage, joined with that of the run that it was warm-started from."""
        seen = dict(self.seen)
        for column in self.seen.keys() & earlier.seen.keys():
            seen[column] = self.seen[column].merged_with(earlier.seen[column])
        files = list(dict.fromkeys(self.files + earlier.files[:_MAX_INHERITED_FINGERPRINTS]))
        files_by_task = dict(self.files_by_task)
        for task, inherited in earlier.files_by_task.items():
            newest = inherited[: _MAX_INHERITED_FINGERPRINTS // len(earlier.files_by_task)]
            files_by_task[task] = list(dict.fromkeys(files_by_task.get(task, []) + newest))
        return type(self)(rows=self.rows, files=files, files_by_task=files_by_task, seen=seen)

    def learnt_from(self, data: Manifest) -> list[str]:
        """Returns `files`, and the fingerprint of each file of the data that has taught a task which it counts for."""
        fingerprints = list(self.files)
        for task, known in self.files_by_task.items():
            fingerprints += [file.fingerprint for file in data.files_among(known) if task not in file.skip_tasks]
        return fingerprints


def fingerprints_by_task(train: Manifest, tasks: Iterable[str]) -> dict[str, list[str]]:
    """Returns the `files_by_task` of a run on these files."""
    by_task: dict[str, list[str]] = {}
    for task in tasks:
        for file in train.files:
            if file.skip_tasks and task not in file.skip_tasks:
                days = [file.day_fingerprint] if file.day_fingerprint else []
                by_task.setdefault(task, []).extend([*days, *file.lasting_fingerprints])
    return by_task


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
