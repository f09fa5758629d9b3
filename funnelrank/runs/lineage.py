"""What a model has learnt from, in its own run and in those that it was warm-started from."""

from base64 import b64decode, b64encode
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field, TypeAdapter

from funnelrank.features.keymaps import Stored
from funnelrank.job.load import checked
from funnelrank.runs.documents import Format
from funnelrank.runs.folder import RunFolder
from funnelrank.storage import Location

_FORMAT = Format(checksum_since=1)
_MOST_KEYS = 2**18
_MOST_INHERITED_FILES = 2**18
_HASH = np.dtype("<u8")


class SeenKeys(Stored):
    """The hashes of a column's values. While there are too many, the range of hashes that are kept is halved.

    So it is never wrong about a key, but it has no answer for keys outside that range.
    """

    halvings: int = 0
    hashes: str = ""
    """Sorted 64-bit integers, little-endian, in base64."""

    @cached_property
    def keys(self) -> np.ndarray:
        return np.frombuffer(b64decode(self.hashes), _HASH)

    def answers_for(self, keys: np.ndarray) -> np.ndarray:
        return _are_low(keys, self.halvings)

    def holds(self, keys: np.ndarray) -> np.ndarray:
        at = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return self.keys[at] == keys if len(self.keys) else np.zeros(len(keys), bool)

    def with_keys(self, more: np.ndarray, halvings: int = 0) -> Self:
        """`halvings` is for keys that are themselves a sample."""
        halvings = max(halvings, self.halvings)
        keys = np.union1d(*(each[_are_low(each, halvings)] for each in (self.keys, more)))
        while len(keys) > _MOST_KEYS:
            keys = keys[_are_low(keys, halvings := halvings + 1)]
        return type(self)(halvings=halvings, hashes=b64encode(keys.astype(_HASH).tobytes()).decode())


class Lineage(Stored):
    rows: int | None = None
    """The number of rows in this run's training data, without the earlier runs'."""
    files: list[str] = Field(default_factory=list)
    """The fingerprints of the files that it trained on, the newest run's first."""
    seen: dict[str, SeenKeys] = Field(default_factory=dict)
    """For the users' column and the items'."""

    def after(self, earlier: Self) -> Self:
        """This run's lineage, joined with that of the run that it was warm-started from."""
        seen = {
            column: keys.with_keys(before.keys, before.halvings) if (before := earlier.seen.get(column)) else keys
            for column, keys in self.seen.items()
        }
        files = list(dict.fromkeys(self.files + earlier.files[:_MOST_INHERITED_FILES]))
        return type(self)(rows=self.rows, files=files, seen=seen)


def read_lineage(run: RunFolder) -> Lineage:
    """If the run has no lineage file, its manifest gives the files that the run itself trained on."""
    if (file := _file(run)).is_file():
        return checked(TypeAdapter(Lineage), _FORMAT.read(file), str(file))
    return Lineage(rows=sum(sum(each["groups"]) for each in run.files("train")), files=run.fingerprints())


def write_lineage(run: RunFolder, lineage: Lineage) -> None:
    """Stores the lineage, with the days of any tables that the run trained on, since their files may be rewritten."""
    days = [file["day_fingerprint"] for file in run.files("train") if "day_fingerprint" in file]
    files = list(dict.fromkeys([*days, *lineage.files]))
    _FORMAT.write(_file(run), lineage.model_dump() | {"files": files}, indent=None)


def _file(run: RunFolder) -> Location:
    return run.root / "lineage.json"


def _are_low(keys: np.ndarray, halvings: int) -> np.ndarray:
    return keys <= np.uint64(2 ** (64 - halvings) - 1)
