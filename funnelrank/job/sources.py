"""Defines the `data` section: where the rows are, and how they are read."""

import os
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from funnelrank.job.section import Count, Flag, Mistake, Name, OneOrMore, Section, Shorthand, short_for

MAX_LANES = 256


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _require_printable(path: str) -> str:
    if re.search("[\x00-\x1f\ud800-\udfff]", path):
        raise ValueError(f"{path!r} holds a control character. Write a path with /, or in single quotes.")
    return path


def _bool_as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value


def _expand_condition(value: object) -> object:
    """Expands a partition's shorthand: a list is a range, and a bare value is the only one to keep."""
    if isinstance(value, dict | Partitions):
        return value
    return {"between": value} if isinstance(value, list) else {"one_of": [value]}


PathText = Annotated[Name, BeforeValidator(_path_as_text), AfterValidator(_require_printable)]
PartitionValue = Annotated[Name, Shorthand(_bool_as_text, {"type": "boolean"})]


class Partitions(Section):
    """The values of one partition column to keep. Give one of these two keys."""

    one_of: Annotated[list[PartitionValue], Field(min_length=1)] | None = None
    """Keeps the partitions with these values. `country: de` is short for `country: {one_of: [de]}`."""
    between: list[PartitionValue] | None = None
    """Keeps the range `[first, last]` of dates or numbers, including both ends. A bare list is short for this key."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.one_of is None) == (self.between is None):
            raise ValueError("must be a value, a range [first, last], or {one_of: [...]}.")
        ends = self.between
        if ends is not None and (len(ends) != 2 or not all(end.lstrip("-")[:1].isdigit() for end in ends)):
            raise ValueError("a list is a range [first, last] of dates or numbers. For a set, use {one_of: [...]}.")
        return self


class Source(Section):
    """Names some files, of a job's log or of a recipe's table."""

    path: Annotated[list[PathText], Field(min_length=1), OneOrMore]
    """Parquet files, folders or globs, or Delta or Iceberg tables, on a disk or on S3. A folder is read to any
    depth."""
    snapshot: Annotated[int, Field(ge=0)] | Annotated[str, Field(min_length=1)] | None = None
    """The state of a table to read: a Delta version, or an Iceberg snapshot's id, branch or tag. Default: the current
    one, or the one that a resumed run started on."""
    catalog: Name | None = None
    """An Iceberg catalog that is set up in `.pyiceberg.yaml`. `path` is then a table's name, such as `shop.logs`."""
    where: (
        dict[
            str,
            Annotated[Partitions, Shorthand(_expand_condition, {"type": ["string", "integer", "boolean", "array"]})],
        ]
        | None
    ) = None
    """The partitions to read, by column, such as `{dt: [2026-05-01, 2026-05-07]}`. A file must meet every
    condition. This selects partitions, and does not filter rows."""
    require_success: bool = False
    """Rejects data that has no `_SUCCESS` marker, either in every partition or at the root of the table."""
    allow_gaps: Flag = None
    """Reads incomplete data instead of rejecting it. Data is incomplete if a partition is still being written, a
    Parquet file has no bytes, or a partition that `where` names is missing. Default: `false`."""


class LogSource(Source):
    """A source is written as a path, or as a mapping with these keys. Sources of `data.valid` are written in the same
    way."""

    skip_tasks: Annotated[list[Name], OneOrMore] | None = None
    """Tasks that neither learn from these files nor are measured on them, such as one whose outcomes are not known
    yet. A task is not skipped with its parent, whose label then only says which rows count for it."""
    may_lack: Annotated[list[Name], OneOrMore] | None = None
    """Columns that are read as null where these files lack them, such as one that was added to the log later. Unlike a
    feature's `optional`, this does not let requests leave the column out."""


Sources = Annotated[list[Annotated[LogSource, short_for("path")]], Field(min_length=1), OneOrMore]
SourcesOrShare = Annotated[
    Annotated[Sources, Tag("[sources]")] | Annotated[float, Field(gt=0, le=0.5), Tag("[share]")],
    Discriminator(lambda value: "[share]" if isinstance(value, float) else "[sources]"),
]


class NegativeSampling(Section):
    task: Name
    """The binary task whose negative rows are sampled."""
    rate: Annotated[float, Field(ge=0.001, le=1)]
    """The share of those rows that is kept, drawn again in each epoch. Each kept row is weighted by `1 / rate`, so
    predictions stay calibrated. Validation is never sampled."""


class Data(Section):
    train: Sources
    """The rows to train on."""
    valid: SourcesOrShare | None = None
    """The validation rows, or a share of `data.train` to hold out, such as `0.1`. Validation picks the best checkpoint
    and stops the run early. It may share no file with `data.train`. After a warm start, a share is taken only from
    files that the earlier runs did not train on. Default: 5% of `data.train`, up to a million rows; none if
    `train.epochs` is set."""
    group: Name | None = None
    """The column that groups rows for GAUC and for confidence intervals, usually the user's id."""
    request: Name | None = None
    """The column that identifies the request or session in which rows were ranked together. Ranking metrics and
    `listwise` losses are computed within each request. Without it, ranking metrics use `data.group`."""
    item: Name | None = None
    """The column that identifies the ranked item. Metrics are also reported for seen and unseen items, and the
    popularity baseline averages by this column. Default: a sequence's `query`, or else the first `id` feature that is
    not a list and does not look like a user, session or request."""
    weight: Name | None = None
    """A column of row weights, for losses and metrics. A null, negative or infinite weight is an error."""
    order: Literal["shuffled", "by_partition", "as_written"] = "shuffled"
    """The order of the training rows. `shuffled` mixes all rows again in each epoch. `by_partition` reads the
    partitions in order and shuffles within each, so training can end on the newest day. `as_written` does not
    shuffle."""
    lanes: Annotated[int, Field(ge=1, le=MAX_LANES)] | None = None
    """The number of positions in the data that are read in parallel. Every batch takes an equal share from each lane.
    With more workers than lanes, several workers decode the same rows. Default: a power of two, chosen from the number
    of row groups and the batch size."""
    shuffle_rows: Count | None = None
    """The size of the shuffle buffer in rows, for all lanes together. Default: 262,144 or 16 batches, whichever is
    more; fewer if a row has over 64 values."""
    shuffle_on_disk: bool | None = None
    """Whether each worker shuffles all its rows through a temporary file in `TMPDIR`, which a sorted log needs.
    Default: `true` if a sample shows that the log is sorted by a label or a feature."""
    threads: Annotated[int, Field(ge=1, le=MAX_LANES)] | None = None
    """The number of threads that decode and encode each worker's rows. It does not change the batches. Default: the
    worker's cores, up to 8."""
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
