"""The `data` section: where the rows are, and how they are read."""

import os
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from funnelrank.job.section import Count, Flag, Mistake, Name, OneOrMore, Section, Shorthand, short_for

MAX_LANES = 256


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _printable(path: str) -> str:
    if re.search("[\x00-\x1f\ud800-\udfff]", path):
        raise ValueError(f"{path!r} holds a control character. Write a path with /, or in single quotes.")
    return path


def _truth_as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value


def _condition(value: object) -> object:
    if isinstance(value, dict | Partitions):
        return value
    return {"between": value} if isinstance(value, list) else {"one_of": [value]}


PathText = Annotated[Name, BeforeValidator(_path_as_text), AfterValidator(_printable)]
PartitionValue = Annotated[Name, Shorthand(_truth_as_text, {"type": "boolean"})]


class Partitions(Section):
    """The values of one partition column to keep."""

    one_of: Annotated[list[PartitionValue], Field(min_length=1)] | None = None
    """Keeps the partitions with these values. A bare value stands for a list of one."""
    between: list[PartitionValue] | None = None
    """`[first, last]`, dates or numbers, with both ends kept. A bare list stands for this."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.one_of is None) == (self.between is None):
            raise ValueError("must be a value, a range [first, last], or {one_of: [...]}.")
        ends = self.between
        if ends is not None and (len(ends) != 2 or not all(end.lstrip("-")[:1].isdigit() for end in ends)):
            raise ValueError("a list is a range [first, last] of dates or numbers. For a set, use {one_of: [...]}.")
        return self


class Source(Section):
    path: Annotated[list[PathText], Field(min_length=1), OneOrMore]
    """Parquet files, folders or globs, on a disk or at `s3://`."""
    where: (
        dict[str, Annotated[Partitions, Shorthand(_condition, {"type": ["string", "integer", "boolean", "array"]})]]
        | None
    ) = None
    """The Hive partitions to keep, by column. A file must meet every condition."""
    require_success: bool = False
    """Refuses a folder that its writer has not marked with `_SUCCESS`."""
    allow_gaps: Flag = None
    """Reads what is there, though a partition is still being written, a file has no bytes, or a partition that `where`
    names is missing. Default: `false`."""


Sources = Annotated[list[Annotated[Source, short_for("path")]], Field(min_length=1), OneOrMore]
SourcesOrShare = Annotated[
    Annotated[Sources, Tag("[sources]")] | Annotated[float, Field(gt=0, le=0.5), Tag("[share]")],
    Discriminator(lambda value: "[share]" if isinstance(value, float) else "[sources]"),
]


class NegativeSampling(Section):
    task: Name
    """The binary task whose negative rows are thinned."""
    rate: Annotated[float, Field(ge=0.001, le=1)]
    """The share of them that is kept. Each kept one weighs `1 / rate`, so predictions stay calibrated."""


class Data(Section):
    train: Sources
    """The rows to train on."""
    valid: SourcesOrShare | None = None
    """Held-out rows, or a share of `data.train` to hold out, such as `0.1`. They pick the best checkpoint, and stop the
    run early. Default: unless `train.epochs` is set, 0.05, or a million rows if that is less."""
    group: Name | None = None
    """The column that GAUC and confidence intervals group rows by, such as the user."""
    request: Name | None = None
    """The column that names the request or session whose rows were ranked together. Ranking metrics and
    `listwise` losses work within it."""
    item: Name | None = None
    """The column that names what is ranked. Metrics are split by the items that training saw, and the popularity
    baseline averages by it. Default: a sequence's `query`, or else the first `id` feature that is not the user's."""
    weight: Name | None = None
    """A column of row weights, for losses and metrics. Each is finite and 0 or more."""
    order: Literal["shuffled", "by_partition", "as_written"] = "shuffled"
    """`shuffled` mixes all rows. `by_partition` takes the partitions in order, and shuffles within each. `as_written`
    shuffles nothing."""
    lanes: Annotated[int, Field(ge=1, le=MAX_LANES)] | None = None
    """How many places in the data are read at once. Workers beyond this number decode the same rows. Default: from the
    data and the batch size."""
    shuffle_rows: Count | None = None
    """How many rows all the lanes together hold for shuffling. Default: 262,144 or 16 batches, whichever is more;
    fewer if rows are wide."""
    shuffle_on_disk: bool | None = None
    """Whether each worker shuffles all its rows through a temporary file. Default: where a sample shows that the log
    is sorted, by a label or a feature."""
    threads: Annotated[int, Field(ge=1, le=MAX_LANES)] | None = None
    """How many threads decode and encode each worker's rows. It changes no batch. Default: its cores, up to 8."""
    negative_sampling: NegativeSampling | None = None
    """Trains on only a share of one task's negative rows."""

    @property
    def held_out_share(self) -> float | None:
        return self.valid if isinstance(self.valid, float) else None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("lanes", "shuffle_rows", "shuffle_on_disk"):
            if self.order == "as_written" and getattr(self, key):
                raise Mistake(key, "would be ignored: as_written reads one lane, unshuffled. Remove it.")
        return self
