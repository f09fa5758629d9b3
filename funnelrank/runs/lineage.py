"""What a model has learnt from, in its own run and in those that it was warm-started from."""

from typing import Self

from pydantic import Field, TypeAdapter

from funnelrank.features.sketch import HashSketch
from funnelrank.features.stored import Stored
from funnelrank.job.load import validate
from funnelrank.job.schema import Forgetting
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
        files = list(dict.fromkeys(self.files + earlier.files[:_MAX_INHERITED_FINGERPRINTS]))
        return type(self)(rows=self.rows, files=files, seen=seen)


def read_lineage(run: RunFolder) -> Lineage:
    file = _lineage_file(run)
    document = _FORMAT.read(file) if file.is_file() else upgrades.lineage_from_manifest(run.files("train"))
    return validate(TypeAdapter(Lineage), document, str(file))


def write_lineage(run: RunFolder, lineage: Lineage) -> None:
    """Stores the lineage, with the days of any tables that the run trained on, since their files may be rewritten."""
    days = [file["day_fingerprint"] for file in run.files("train") if "day_fingerprint" in file]
    files = list(dict.fromkeys([*days, *lineage.files]))
    _FORMAT.write(_lineage_file(run), lineage.model_dump() | {"files": files}, indent=None)


def _lineage_file(run: RunFolder) -> Location:
    return run.root / "lineage.json"
