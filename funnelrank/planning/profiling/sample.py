"""A bounded sample of rows, as they were logged, each with its place in the files."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from funnelrank.features.batch import Batch
from funnelrank.features.encoder import Encoder
from funnelrank.parquet.manifest import Manifest, Piece, error_context
from funnelrank.planning.profiling.reading import Collector, LoggedChunk

T = TypeVar("T")


@dataclass(frozen=True)
class SampledGroup:
    piece: Piece
    """All of the row group's rows that belong to the sampled manifest."""
    kept: LoggedChunk


@dataclass(frozen=True)
class Sample:
    """A random share of the rows of some row groups. It takes rows from all parts of a group, since logs are sorted."""

    manifest: Manifest
    groups: Sequence[SampledGroup]
    share_within: float
    """The chance that a row of a sampled group was kept."""
    population: int
    """The number of rows that the sample stands for."""

    def __len__(self) -> int:
        return sum(self.group_sizes)

    @property
    def group_sizes(self) -> list[int]:
        """The number of rows that were kept of each group."""
        return [len(group.kept.rows) for group in self.groups]

    @property
    def share_of_groups(self) -> float:
        """The share of the population that lies in the sampled row groups."""
        return sum(group.piece.rows for group in self.groups) / self.population

    @property
    def share(self) -> float:
        return self.share_of_groups * self.share_within

    def within(self, groups: Iterable[Piece], population: int) -> "Sample":
        """Returns the part of the sample that lies in these row groups, which stands for `population` rows."""
        wanted = {group.address for group in groups}
        kept = [group for group in self.groups if group.piece.address in wanted]
        return replace(self, groups=kept, population=population)

    def restricted_to(self, manifest: Manifest) -> "Sample":
        """Returns the sample without the rows that `manifest` lacks, which is a side of another split of its files."""
        pieces = {piece.address: piece for piece in manifest.pieces()}
        groups = []
        for group in self.groups:
            if group.piece.address in pieces:
                sizes = manifest.files[group.piece.file].groups
                is_own = manifest.own_mask(group.piece._replace(start=0, stop=sizes[group.piece.group]))
                places = group.kept.row_numbers - sum(sizes[: group.piece.group])
                groups.append(SampledGroup(pieces[group.piece.address], group.kept.filter(is_own[places])))
        kept_share = sum(len(group.kept.rows) for group in groups) / max(len(self), 1)
        return Sample(manifest, groups, self.share_within * kept_share, manifest.rows)

    def map_groups(self, function: Callable[[LoggedChunk], T]) -> list[T]:
        """Returns what `function` makes of each group's sampled rows. An error in a column names the group's file."""
        results = []
        for group in self.groups:
            with error_context(self.manifest.files[group.piece.file].location):
                results.append(function(group.kept))
        return results

    def encode(self, encoder: Encoder) -> Batch:
        """Returns the sampled rows encoded, in the files' order. It first checks every file's columns."""
        encoder.check(self.manifest)
        return encoder.join(self.map_groups(lambda chunk: encoder(chunk.rows)))

    def replay(self, collector: Collector) -> None:
        """Gives the sampled rows to a collector, as if it had read them from the files."""
        self.map_groups(lambda chunk: collector.add_group([collector.summarise(chunk)]))


class Sampler:
    """The collector of a `Sample`."""

    def __init__(self, manifest: Manifest, columns: list[str], share_within: float) -> None:
        self.manifest = manifest
        self.columns = columns
        self._share_within = share_within
        self._pieces = {piece.address: piece for piece in manifest.pieces()}
        self._groups: list[SampledGroup] = []

    def summarise(self, chunk: LoggedChunk) -> LoggedChunk:
        if self._share_within < 1:
            # The rows are drawn at random. At a fixed stride, a log that has a period would show only one phase.
            random = np.random.default_rng([chunk.file, int(chunk.row_numbers[0])])
            chunk = chunk.filter(random.random(len(chunk.rows)) < self._share_within)
        columns = {name: _without_dictionary(chunk.rows[name]) for name in self.columns}
        return chunk._replace(rows=pa.record_batch(columns, metadata=chunk.rows.schema.metadata))

    def add_group(self, summaries: list[LoggedChunk]) -> None:
        first = summaries[0]
        row_numbers = np.concatenate([chunk.row_numbers for chunk in summaries])
        rows = pa.concat_batches([chunk.rows for chunk in summaries])
        piece = self._pieces[first.file, first.group]
        self._groups.append(SampledGroup(piece, LoggedChunk(first.file, first.group, row_numbers, rows)))

    def sample(self) -> Sample:
        return Sample(self.manifest, self._groups, self._share_within, self.manifest.rows)


def _without_dictionary(column: pa.Array) -> pa.Array:
    """Decodes a dictionary column, since a few sampled rows would otherwise keep their whole dictionary alive."""
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
